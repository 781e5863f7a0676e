//! The key controller's decisions, with a given clock.

mod properties;
mod world;

use std::time::Duration;

use byway_keys::decisions::{rate_limit::*, *};

use crate::world::{INTERVAL, LIFETIME, World};

const SECOND: Duration = Duration::from_secs(1);

fn logged_in(names: &[&str]) -> World {
    let mut world = World::new(names);
    world.settle();
    names.iter().for_each(|name| world.boot(name));
    world.settle();
    world
}

fn causes(world: &World, name: &str) -> Vec<Cause> {
    world.deliveries(name).iter().map(|it| it.1).collect()
}

#[test]
fn a_node_that_fails_for_ever_gets_one_key_at_once_then_one_in_30_s_across_restarts() {
    // Healthy neighbours do not lend it their bursts.
    let mut world = logged_in(&["a", "b", "c"]);
    let start = world.now;
    world.fail("a");
    world.run_for(SECOND * 100, |world| {
        world.fail("a");
        world.controllers = Default::default();
    });
    let times = world.deliveries("a").into_iter().map(|it| it.0 - start);
    assert_eq!(
        times.collect::<Vec<_>>(),
        [0, 0, 30, 60, 90].map(Duration::from_secs)
    );
}

#[test]
fn the_limit_holds_to_the_millisecond() {
    let mut world = logged_in(&["a"]);
    for (wait, keys) in [(0, 2), (29_999, 2), (1, 3)] {
        world.fail("a");
        world.now += Duration::from_millis(wait);
        world.settle();
        assert_eq!(world.keys.len(), keys);
    }
}

#[test]
fn a_cluster_that_fails_gets_a_burst_of_one_per_node_then_one_in_30_s_in_turn() {
    let names = ["a", "b", "c", "d"];
    let mut world = logged_in(&names);
    let start = world.now;
    let fail = |world: &mut World| names.iter().for_each(|name| world.fail(name));
    fail(&mut world);
    world.run_for(SECOND * 121, fail);
    let times: Vec<u64> = world
        .reissues
        .iter()
        .map(|it| (*it - start).as_secs())
        .collect();
    assert_eq!(times, [0, 0, 0, 0, 30, 60, 90, 120]);
    assert_eq!(names.map(|name| world.deliveries(name).len()), [3; 4]);

    let new = (Presence::WithTailscaled, State::default());
    world.nodes.insert("e".to_owned(), new);
    world.settle();
    assert_eq!(causes(&world, "e"), [Cause::NewNode]);
}

#[test]
fn a_clock_that_is_set_back_does_not_block_a_node() {
    let mut world = logged_in(&["a"]);
    for keys in [2, 3] {
        world.fail("a");
        world.settle();
        assert_eq!(world.keys.len(), keys);
        world.now -= Duration::from_secs(86_400);
    }
}

#[test]
fn a_marker_for_another_key_or_for_none_changes_nothing() {
    for marker in ["", "no-authkey", "tskey-auth-old"] {
        let mut world = logged_in(&["a"]);
        world.fail("a");
        world.state("a").marker = Some(AuthKey::new(marker));
        world.run_for(INTERVAL * 3, |_| {});
        assert_eq!((world.keys.len(), world.devices.len()), (1, 1));
    }
}

#[test]
fn a_node_that_lost_its_entry_keeps_its_device_until_it_reports_having_no_key() {
    for marker in ["", "no-authkey"] {
        let mut world = logged_in(&["a"]);
        world.history.keys.clear();
        world.settle();
        assert_eq!(world.history.keys["a"].expose(), "");
        assert_eq!((world.keys.len(), world.devices.len()), (1, 1));
        world.fail("a");
        world.state("a").marker = Some(AuthKey::new(marker));
        world.settle();
        assert_eq!((world.keys.len(), world.devices.len()), (2, 0));
    }
}

#[test]
fn only_a_key_that_expires_unused_is_replaced() {
    let mut world = logged_in(&["used"]);
    for name in ["unused", "migrated"] {
        let node = (Presence::WithTailscaled, State::default());
        world.nodes.insert(name.to_owned(), node);
    }
    world.state("migrated").device = Some(world.add_device("migrated", "tag:k8s", SECOND));
    world.run_for(LIFETIME, |_| {});
    assert_eq!(world.keys.len(), 3);
    world.run_for(INTERVAL * 3, |_| {});
    assert_eq!(causes(&world, "unused"), [Cause::NewNode, Cause::Expired]);
    assert_eq!((world.keys.len(), world.look_ups), (4, 2));
}

#[test]
fn a_device_that_shows_up_after_its_key_was_replaced_is_bound_and_the_spare_key_revoked() {
    let mut world = World::new(&["a"]);
    world.settle();
    world.now += LIFETIME;
    let device = world.register("a");
    world.now += SECOND;
    world.settle();
    assert!(world.keys[1].is_usable);
    world.state("a").device = device;
    world.settle();
    assert!(!world.keys[1].is_usable);
    world.set_presence("a", Presence::Deleted);
    world.settle();
    assert!(world.devices.is_empty());
}

#[test]
fn a_connected_device_is_kept_and_its_marker_withdrawn() {
    let mut world = logged_in(&["a"]);
    world.state("a").marker = world.history.keys.get("a").cloned();
    world.run_for(INTERVAL * 4, |_| {});
    assert!(world.state("a").marker.is_some());
    world.settle();
    assert_eq!(world.state("a").marker, None);
    assert_eq!((world.keys.len(), world.devices.len()), (1, 1));
}

#[test]
fn somebody_elses_connected_device_does_not_keep_a_node_from_a_new_key() {
    let mut world = World::new(&["a"]);
    world.settle();
    world.state("a").device = Some(world.add_device("database", "tag:k8s", SECOND));
    world.fail("a");
    world.settle();
    assert_eq!((world.keys.len(), world.devices.len()), (2, 1));
}

#[test]
fn a_node_that_keeps_naming_new_devices_causes_few_look_ups() {
    let mut world = World::new(&["a"]);
    world.run_for(SECOND * 60, |world| {
        let id = format!("n{}", world.now.as_secs());
        world.state("a").device = id.try_into().ok();
    });
    assert_eq!(world.look_ups, 12);
}

#[test]
fn a_device_id_is_never_a_path_or_a_key() {
    for text in [
        "",
        "..",
        "n1/../../keys",
        "n1?x",
        "tskey-auth-k1-x",
        &"n".repeat(65),
    ] {
        assert!(DeviceId::try_from(text.to_owned()).is_err(), "{text}");
    }
}

#[test]
fn the_stored_format_is_read() {
    let stored = r#"{"nodes": {"a": {"device": "n1", "claimed_ms": 5, "later": 1, "key":
        {"id": "k1", "tags": ["tag:k8s"], "created": 1, "expires": 9, "due": 9}}}}"#;
    let node = Node {
        name: "a".to_owned(),
        presence: Presence::Deleted,
        key: None,
        state: State::default(),
    };
    let (rules, history) = (World::new(&[]).rules, serde_json::from_str(stored).unwrap());
    let removal = Plan::Remove {
        revoke: Some("k1".to_owned()),
        delete: "n1".to_owned().try_into().ok(),
    };
    assert_eq!(decide(&rules, &history, &node, None, SECOND), Some(removal));
}

#[test]
fn retries_slow_down_to_their_limit_and_heed_the_server_within_reason() {
    let wait = |retry: &Retry| (0..).find(|it| retry.is_due(SECOND * *it)).unwrap();
    let mut retry = Retry::default();
    let mut after = |asked: Option<u32>| {
        retry.fail(SECOND * 60, asked.map(|it| SECOND * it), Duration::ZERO);
        wait(&retry)
    };
    assert_eq!([None; 9].map(&mut after), [1, 1, 2, 4, 8, 16, 32, 60, 60]);
    assert_eq!(
        [Some(1), Some(90), Some(u32::MAX)].map(after),
        [60, 90, 600]
    );
}

#[test]
fn a_repeat_is_told_once_in_ten_minutes_with_its_count() {
    let mut throttle = Throttle::default();
    let reported: Vec<(u32, u32)> = (0..1300)
        .step_by(30)
        .filter_map(|at| Some((at, throttle.admit("a".to_owned(), SECOND * at)?)))
        .collect();
    assert_eq!(reported, [(0, 0), (600, 19), (1200, 19)]);
    assert_eq!(throttle.admit("b".to_owned(), SECOND * 1300), Some(0));
}

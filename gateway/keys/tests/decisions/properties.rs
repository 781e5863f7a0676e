//! Two controllers that crash and stall anywhere, and nodes that fail and lie.

use std::time::Duration;

use byway_keys::decisions::*;
use proptest::prelude::*;

use crate::world::{Controller, INTERVAL, World};

const NAMES: [&str; 3] = ["a", "b", "c.example"];

#[derive(Clone, Debug)]
enum Event {
    Step {
        controller: usize,
        times: usize,
    },
    Crash(usize),
    Wait(u64),
    Boot,
    Fail,
    Become(Presence),
    LoseKey,
    /// Names any device in the state Secret.
    Lie(usize),
    /// Somebody else adds a device that is like the node's in all ways but one.
    Lookalike(usize),
    StaleMarker(usize),
}

fn events() -> impl Strategy<Value = Vec<(usize, Event)>> {
    let presences = [
        Presence::Deleted,
        Presence::WithoutTailscaled,
        Presence::WithTailscaled,
        Presence::WithTailscaled,
    ];
    let event = prop_oneof![
        16 => (0..2_usize, 1..7_usize).prop_map(|(controller, times)| Event::Step { controller, times }),
        1 => (0..2_usize).prop_map(Event::Crash),
        4 => (0..40_000_u64).prop_map(Event::Wait),
        1 => (0..700_000_u64).prop_map(Event::Wait),
        4 => Just(Event::Boot),
        4 => Just(Event::Fail),
        1 => prop::sample::select(presences.to_vec()).prop_map(Event::Become),
        1 => Just(Event::LoseKey),
        1 => (0..50_usize).prop_map(Event::Lie),
        1 => (0..3_usize).prop_map(Event::Lookalike),
        1 => (0..10_usize).prop_map(Event::StaleMarker),
    ];
    prop::collection::vec((0..NAMES.len(), event), 0..200)
}

fn play(world: &mut World, name: &str, event: Event) {
    match event {
        Event::Step { controller, times } => {
            for _ in 0..times {
                world.step(controller, name);
            }
        }
        Event::Crash(controller) => world.controllers[controller] = Controller::default(),
        Event::Wait(millis) => world.now += Duration::from_millis(millis),
        Event::Boot => world.boot(name),
        Event::Fail => world.fail(name),
        Event::Become(presence) => world.set_presence(name, presence),
        Event::LoseKey => drop(world.history.keys.remove(name)),
        Event::Lie(which) => {
            let any = world.devices.keys().cycle().nth(which).cloned();
            world.state(name).device = any;
        }
        Event::Lookalike(flaw) => {
            let (hostname, tag, created) = [
                ("database", "tag:k8s", world.now),
                (name, "tag:database", world.now),
                (name, "tag:k8s", Duration::from_secs(1)),
            ][flaw];
            world.state(name).device = Some(world.add_device(hostname, tag, created));
        }
        Event::StaleMarker(key) => world.state(name).marker = Some(AuthKey::new(&key.to_string())),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::with_cases(256) })]

    /// The world itself checks that only a node's own device is deleted, and only a failed key replaced.
    #[test]
    fn the_limits_hold_and_every_node_logs_in_at_last(events in events()) {
        let mut world = World::new(&NAMES);
        for (node, event) in events {
            play(&mut world, NAMES[node], event);
            for name in NAMES {
                let is_live = |key: &&crate::world::Key| {
                    key.node == name && key.is_usable && key.delivery.is_some()
                        && world.now.as_secs() <= key.grant.expires
                };
                prop_assert!(world.keys.iter().filter(is_live).count() <= 1, "{name} has two keys");
            }
        }

        for name in NAMES {
            for pair in world.deliveries(name).windows(2) {
                let is_first = pair.iter().any(|(_, cause)| *cause == Cause::NewNode);
                prop_assert!(is_first || pair[1].0 - pair[0].0 >= INTERVAL, "{pair:?}");
            }
        }
        for (index, first) in world.reissues.iter().enumerate() {
            for (between, last) in world.reissues[index..].iter().enumerate() {
                let refills = (*last - *first).as_secs() / INTERVAL.as_secs();
                prop_assert!(between < NAMES.len() + refills as usize, "{:?}", world.reissues);
            }
        }

        world.controllers = Default::default();
        let running: Vec<&str> = (NAMES.into_iter())
            .filter(|name| world.nodes[*name].0 == Presence::WithTailscaled)
            .collect();
        world.run_for(INTERVAL * 12, |world| running.iter().for_each(|name| world.boot(name)));
        for (name, (presence, state)) in &world.nodes {
            match presence {
                Presence::WithTailscaled => {
                    prop_assert_eq!(&state.marker, &None);
                    prop_assert!(state.device.is_some() && state.device == world.own_device(name));
                }
                Presence::Deleted => {
                    prop_assert!(world.history.record(name).is_none());
                    prop_assert!(!world.history.keys.contains_key(name));
                }
                Presence::WithoutTailscaled => {}
            }
        }
    }

    #[test]
    fn a_crash_after_any_step_leaves_no_device_behind(steps in 0..8_usize, is_deleted: bool) {
        let mut world = World::new(&["a"]);
        world.settle();
        world.boot("a");
        let old = world.own_device("a").unwrap();
        match is_deleted {
            true => world.set_presence("a", Presence::Deleted),
            false => world.fail("a"),
        }
        for _ in 0..steps {
            world.step(1, "a");
        }
        world.run_for(INTERVAL * 2, |_| {});
        prop_assert!(!world.devices.contains_key(&old));
        prop_assert_eq!(world.deliveries("a").len(), if is_deleted { 1 } else { 2 });
    }
}

//! DNS while the agent is dead, frozen or failing.

use std::fs;

use crate::scene::*;

const KNOWN: &str = "known.corp.example.com";
const UNKNOWN: &str = "unknown.corp.example.com";

/// With [`KNOWN`] learned. Any other name under the wildcard would resolve if it were let pass.
fn running() -> Scene {
    let scene = Scene::new();
    scene.lab.dns.set(KNOWN, &OTHER.both());
    scene.lab.dns.set("*.corp.example.com", &PUBLIC.both());
    let scene = scene.start(&[&corp_route()]);
    scene.assert_routed(KNOWN, OTHER, &scene.exit);
    scene
}

#[test]
fn known_names_resolve_and_unknown_ones_fail_with_the_agent_frozen() {
    let mut scene = running();
    scene.byway.process().freeze();
    assert_carries_on(&scene);
    // Nothing tells a frozen agent from a slow one at first, so a query may go unanswered.
    let frozen = insist(&scene.pod, "frozen.corp.example.com", A);
    assert_eq!(frozen.metadata.response_code, NXDomain);
    assert_eq!(scene.lab.dns.queries_for("frozen.corp.example.com"), 0);
    // By now the known names' TTL has run out.
    assert_carries_on(&scene);
    scene.byway.process().thaw();
    wait_until("new names resolve again", || {
        scene.stub().code("thawed.corp.example.com") == NoError
    });
    scene.assert_no_leak();
}

#[test]
fn known_names_resolve_and_unknown_ones_fail_with_the_agent_killed() {
    let mut scene = running();
    let many: Vec<_> = (1..=200).map(|host| [100, 64, 9, host].into()).collect();
    scene.lab.dns.set("many.corp.example.com", &many);
    scene.stub().ask("many.corp.example.com", A);

    scene.byway.kill();
    // One try: a query left for the dead agent would never be answered.
    assert_eq!(scene.stub().code(UNKNOWN), NXDomain);
    assert_carries_on(&scene);
    for client in Client::ALL {
        assert_eq!(client.lookup(&scene.pod, UNKNOWN), [].into(), "{client:?}");
    }
    assert_eq!(scene.lab.dns.queries_for(UNKNOWN), 0);
    let some = Client::Glibc.lookup(&scene.pod, "many.corp.example.com");
    assert!(!some.is_empty() && some.iter().all(|it| many.contains(it)));
    assert_refused(&scene.pod, &some, PORT);

    scene.byway.start();
    scene.assert_routed(UNKNOWN, PUBLIC, &scene.exit);
    scene.assert_no_leak();
}

#[test]
fn the_kernel_answers_by_itself_while_a_step_of_the_agent_keeps_failing() {
    const STUCK: &str = "stuck.corp.example.com";
    let scene = running();
    // No file can take a folder's place, so the next name that is learned cannot be stored.
    let stored = scene.byway.state_dir.join("names.json");
    wait_until("a folder is in the way", || {
        let _ = fs::remove_file(&stored);
        fs::create_dir(&stored).is_ok()
    });
    // An address that the next agent would not know of is never told.
    assert_eq!(
        insist(&scene.pod, STUCK, A).metadata.response_code,
        NXDomain
    );
    let blockers = scene.byway.status().blockers.join("; ");
    assert!(blockers.contains("names.json"), "{blockers}");
    assert_carries_on(&scene);

    fs::remove_dir(&stored).unwrap();
    wait_until("new names resolve again", || {
        scene.stub().code(STUCK) == NoError
    });
    scene.assert_routed(STUCK, PUBLIC, &scene.exit);
    scene.assert_no_leak();
}

#[test]
fn no_lookup_fails_while_the_agent_is_killed_and_restarted() {
    let mut scene = running();
    let stub = scene.stub();
    let look_up = move || {
        for (name, server) in [(GIT, PRIVATE), (KNOWN, OTHER), (UNROUTED, PUBLIC)] {
            assert_eq!(stub.resolve(name), set(server), "{name}");
        }
        std::thread::sleep(std::time::Duration::from_millis(2));
    };
    let lookups = Worker::repeat(look_up);
    scene.byway.kill();
    scene.byway.start();
    scene.byway.stop();
    scene.byway.start();
    drop(lookups);
    scene.assert_routed(KNOWN, OTHER, &scene.exit);
}

#[track_caller]
fn assert_carries_on(scene: &Scene) {
    for client in Client::ALL {
        for (name, server) in [
            (GIT, PRIVATE),
            (KNOWN, OTHER),
            (UNROUTED, PUBLIC),
            ("web", WEB_ADDRESS),
        ] {
            assert_eq!(client.lookup(&scene.pod, name), set(server), "{client:?}");
        }
    }
    scene.assert_routed(GIT, PRIVATE, &scene.exit);
    scene.assert_routed(KNOWN, OTHER, &scene.exit);
    scene.assert_passes(UNROUTED);
}

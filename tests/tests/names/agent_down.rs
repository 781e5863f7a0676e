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
    scene.listed(KNOWN);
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
    assert_eq!(scene.stub().code(UNKNOWN), NXDomain);
    assert_eq!(scene.lab.dns.queries_for(UNKNOWN), 0);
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
    scene.listed("many.corp.example.com");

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
fn names_resolve_while_the_state_directory_is_full() {
    const NEW: &str = "new.corp.example.com";
    let mut scene = running();
    let directory = scene.byway.state_dir.display().to_string();
    scene.byway.stop();
    // The agent's files are the node's, so the mount must be too.
    let node = scene.lab.node.clone();
    node.run(&format!("mount -t tmpfs -o size=1m tmpfs {directory}"));
    scene.byway.start();
    scene.assert_routed(KNOWN, OTHER, &scene.exit);
    let filler = scene.byway.state_dir.join("filler");
    node.enter(|| fs::write(&filler, vec![0; 1 << 20]))
        .unwrap_err();

    scene.assert_routed(NEW, PUBLIC, &scene.exit);
    let is_reported = |scene: &Scene| {
        let status = scene.byway.status();
        status.ready
            && status
                .problems
                .iter()
                .any(|it| it.code == "state_unwritable")
    };
    wait_until("status tells of it", || is_reported(&scene));
    scene.byway.kill();
    scene.byway.start();
    // What was learned meanwhile fitted the room that its file had reserved.
    assert!(scene.byway.names().iter().any(|it| it.name == NEW));
    assert_carries_on(&scene);

    node.enter(|| fs::remove_file(&filler)).unwrap();
    wait_until("the problem has gone", || !is_reported(&scene));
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

//! An agent that finds only its data directory, on a node whose pods started before it.

use std::fs;

use crate::support::*;

fn wait_until_stored(scene: &Scene, words: &str) {
    wait_until("the routes are on the disk", || {
        let stored = fs::read_to_string(scene.byway.data_dir.join("last-good.json"));
        stored.is_ok_and(|it| it.contains(words))
    });
}

#[test]
fn the_last_good_routes_outlast_a_broken_file() {
    let mut scene = Scene::running(Ethernet);
    wait_until_stored(&scene, "tunnel");
    scene.byway.lose_memory();
    scene.byway.write_config("routes: [");
    scene.byway.start();
    scene.assert_carries(&scene.pod);
}

#[test]
fn connections_that_went_direct_are_ended_and_others_are_not() {
    let scene = Scene::new(Routed, Ethernet);
    let (routed, other) = (PUBLIC.sibling(8), PUBLIC.sibling(9));
    let _servers = [routed, other].map(|it| Server::start(&scene.lab.internet, it, PORT));
    let route = format!("match: {}, via: tunnel", list(routed));
    let mut scene = scene.start(&config(&[&route]));
    wait_until_stored(&scene, "tunnel");
    scene.byway.lose_memory();
    let open = |to: Dual| {
        Family::BOTH.map(|family| {
            wait_for("the hooks are gone", || {
                scene.pod.connect(Tcp, to.at(family, PORT)).ok()
            })
        })
    };
    let (early, unrouted) = (open(routed), open(other));

    scene.byway.start();
    let leaks = arrivals(&scene.lab.internet, routed, "");
    for connection in &early {
        assert_refused(connection.echo(100));
    }
    assert_eq!(leaks.packets(), 0);
    for connection in &unrouted {
        connection.echo(100).unwrap();
    }
}

#[test]
fn a_data_directory_that_cannot_be_written_is_reported_and_stops_nothing() {
    let mut scene = Scene::new(Routed, Ethernet);
    scene.byway.data_dir = "/proc/byway".into();
    let scene = scene.start(&private_route("via: tunnel"));
    wait_until("status says so", || {
        scene
            .byway
            .status()
            .problems
            .iter()
            .any(|it| it.code == "data_dir_unwritable")
    });
    scene.assert_carries(&scene.pod);
}

#[test]
fn cleanup_leaves_nothing_to_restore() {
    let mut scene = Scene::running(Ethernet);
    wait_until_stored(&scene, "tunnel");
    scene.byway.stop();
    scene.byway.cleanup();
    assert!(!scene.byway.data_dir.exists());
}

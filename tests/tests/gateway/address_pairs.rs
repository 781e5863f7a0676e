//! The programs look for a flow only between addresses that have had one. None may be overlooked.

use crate::support::*;

/// With no traffic meanwhile, so that no cache knows the flows.
fn replace_agent(scene: &mut Scene) {
    scene.byway.kill();
    scene.byway.start();
    wait_until("the new programs skip lookups", || {
        scene.byway.was_sole_owner()
    });
}

fn assert_carried(scene: &Scene, connections: [Connection; 4]) {
    for connection in connections {
        connection.echo(1000).unwrap();
    }
    scene.assert_no_leak();
}

#[test]
fn an_earlier_agents_idle_flows_are_found() {
    let mut scene = Scene::running(Ethernet);
    let connections = scene.connect_all();
    replace_agent(&mut scene);
    assert_carried(&scene, connections);
}

/// Flows that were hidden from an agent stand for ones that its successor's programs make.
#[test]
fn a_dead_agents_programs_find_a_later_agents_flows() {
    let mut scene = Scene::running(Ethernet);
    let connections = scene.connect_all();
    let index = scene.byway.kernel_map("flows/FLOW_INDEX");
    let hidden = index.take_all();
    replace_agent(&mut scene);
    scene.byway.kill();
    assert!(!scene.byway.status().running);
    hidden.iter().for_each(|(key, slot)| index.set(key, slot));
    assert_carried(&scene, connections);
}

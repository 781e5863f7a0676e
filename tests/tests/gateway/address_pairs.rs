//! The programs look for a flow only between addresses that have had one. None may be overlooked.

use crate::support::*;

/// Which programs skip such lookups, or zero.
fn sole_programs(scene: &Scene) -> u64 {
    let map = scene.kernel_map("kept-1/SOLE_PROGRAMS");
    bytemuck::pod_read_unaligned(&map.get(&[0; 4]))
}

/// With no traffic meanwhile, so that no cache knows the flows.
fn replace_agent(scene: &mut Scene) {
    let earlier = sole_programs(scene);
    assert_ne!(earlier, 0);
    scene.byway.kill();
    scene.byway.start();
    assert_ne!(sole_programs(scene), earlier);
    wait_until("the new programs skip lookups", || {
        sole_programs(scene) != 0
    });
}

#[test]
fn an_earlier_agents_idle_flows_are_found() {
    let mut scene = Scene::running(Ethernet);
    let connections = scene.connect_all();
    replace_agent(&mut scene);
    for connection in &connections {
        connection.echo(1000).unwrap();
    }
    scene.assert_no_leak();
}

#[test]
fn an_agent_that_stops_leaves_programs_that_skip_no_lookup() {
    let mut scene = Scene::running(Ethernet);
    assert_ne!(sole_programs(&scene), 0);
    scene.byway.stop();
    assert_eq!(sole_programs(&scene), 0);
    scene.assert_carries(&scene.pod);
}

//! What is particular to Calico.

use super::*;

#[test]
fn a_pod_and_its_connections_outlast_a_gap_in_its_routes() {
    let Node {
        mut scene,
        selected,
        ..
    } = Node::new(Calico);
    let open = scene.assert_routed(&selected, PRIVATE);
    let node = scene.lab.node.clone();
    let routes = |verb: &str| {
        for own in selected.address.both() {
            node.ip(&format!("route {verb} {own} dev {}", selected.interface));
        }
    };
    routes("delete");
    // Once it knows a later pod, the agent has seen the gap.
    started(&scene, scene.lab.unplugged_pod(), "web");
    scene.byway.kill();
    scene.byway.start();
    routes("add");
    for connection in &open {
        connection.echo(1000).unwrap();
    }
    scene.assert_routed(&selected, PRIVATE);
    scene.assert_no_leak();
}

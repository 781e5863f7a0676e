//! A device that only a gateway has.

use crate::scene::*;

#[test]
fn pods_on_other_nodes_use_the_gateways_interface() {
    let mut scene = Scene::new(Routed);
    let tunnel = scene.lab.exit(ExitKind::WireGuard, "tailscale0");
    let _server = Server::start(&tunnel.servers, PRIVATE, PORT);
    scene
        .cluster
        .kubectl("label --overwrite node node1 role=tunnel");
    let Dual { v4, v6 } = PRIVATE;
    scene.apply(&format!("exits: {{partner: {{gateway: role=tunnel, interface: tailscale0}}}}\nroutes: {{match: [{v4}, '{v6}'], via: partner}}"));
    let far = scene.lab.pod_on(&scene.nodes[1].host);
    for node in &mut scene.nodes[..2] {
        node.byway.start();
    }
    for node in &scene.nodes[..2] {
        wait_until("the exit is up", || {
            node.exit().up && node.exit().mtu == Some(1280)
        });
        wait_until("no problem is left", || {
            node.byway.status().problems.is_empty()
        });
    }
    for (pod, family) in [&far, &scene.pod]
        .into_iter()
        .flat_map(|pod| Family::BOTH.map(|it| (pod, it)))
    {
        for transport in Transport::BOTH {
            let connection = pod.connect(transport, PRIVATE.at(family, PORT)).unwrap();
            assert_eq!(connection.seen.from.ip(), tunnel.address.of(family));
            connection
                .echo(if transport == Tcp { 50_000 } else { 1000 })
                .unwrap();
        }
        pod.ping(PRIVATE.of(family)).unwrap();
    }

    scene.lab.node.ip("link set tailscale0 down");
    scene.nodes[1].byway.wait_for_code("gateway_unready");
    wait_until("the exit is down", || !scene.nodes[1].exit().up);
    assert!(is_refused(far.connect(Tcp, PRIVATE.at(V4, PORT))));
    scene.lab.assert_no_leak();
}

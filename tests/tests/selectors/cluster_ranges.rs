//! A cluster that lives in 100.64.0.0/10, as a tailnet does, and has no `cluster` line.

use std::net::SocketAddr;

use crate::support::*;

const NODES_PODS: &str = "100.73.1.0/24";

/// Only the IPv4 address matters here.
const fn address(v4: [u8; 4]) -> Dual {
    Dual::new(v4, [0xfd00, 0x100, v4[1] as u16])
}

#[test]
fn a_route_for_the_whole_range_captures_no_part_of_the_cluster() {
    let mut scene = Scene::new(Routed);
    scene.patch_node(json!({"spec": {"podCIDR": NODES_PODS, "podCIDRs": [NODES_PODS]}}));
    let mut pod = scene.lab.unplugged_pod();
    let mut neighbour = scene.lab.unplugged_pod();
    // In none of the ranges that the API server knows, as with a CNI that has its own.
    (pod.address, neighbour.address) = (address([100, 74, 1, 2]), address([100, 74, 1, 3]));
    for each in [&pod, &neighbour] {
        each.plug();
    }
    let internet = scene.lab.internet.clone();
    internet.ip(&format!("route add 100.74.1.0/24 via {}", NODE.v4));
    for range in [SHARED_SPACE_SERVICES, SHARED_SPACE_PODS, NODES_PODS] {
        internet.ip(&format!("route add local {range} dev lo"));
    }
    let elsewhere = [
        [100, 71, 0, 10],
        [100, 72, 5, 2],
        [100, 73, 1, 9],
        API_SERVER.octets(),
    ];
    let _servers = elsewhere.map(|each| Server::start(&internet, address(each), PORT));
    let _neighbours = Server::start(&neighbour, neighbour.address, PORT);

    scene.start(&config(&[
        "match: 100.64.0.0/10, from: {host: true}, via: tunnel",
    ]));
    let into_exit = Counter::new(&scene.exit.router, "meta l4proto { tcp, udp }");
    for transport in Transport::BOTH {
        for sender in [&pod, &scene.lab.node] {
            for to in elsewhere.map(|each| SocketAddr::from((each, PORT))) {
                assert_eq!(connected(sender, transport, to).seen.host, "internet");
            }
        }
        let seen = connected(&pod, transport, neighbour.address.at(V4, PORT)).seen;
        assert_eq!(seen.from.ip(), pod.address.v4);
    }
    assert_eq!((into_exit.packets(), scene.byway.flows().len()), (0, 0));

    for sender in [&pod, &scene.lab.node] {
        through(&scene.exit, sender, Tcp, PRIVATE.at(V4, PORT));
    }
    // The agent still hears from the API server.
    scene.wait_for_configmaps();
    scene.assert_no_leak();
}

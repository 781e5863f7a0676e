//! Pods' TCP, UDP and ping cross every kind of exit, intact.

use crate::support::{
    packet::{Capture, Checksums},
    *,
};

fn carries_on_the_fast_path(network: PodNetwork, kind: ExitKind, attach: &str) {
    let scene = Scene::new(network, kind).flags(&["--attach", attach]);
    let scene = scene.start(&private_route("via: tunnel"));
    scene.assert_carries(&scene.pod);

    let connections = scene.connect_all();
    let node = &scene.lab.node;
    let out_by_the_stack = arrivals(node, PRIVATE, "meta l4proto { tcp, udp }");
    let back_by_the_stack = Counter::new(node, "iifname exit0 meta l4proto { tcp, udp }");
    for (connection, (_, transport)) in connections.iter().zip(families_and_transports()) {
        connection
            .echo(if transport == Tcp { 2_000_000 } else { 1200 })
            .unwrap();
        let flow = scene.flow_of(connection);
        assert_eq!(flow.path, "fast");
        assert_eq!(flow.destination, connection.seen.to);
        assert_eq!(flow.translated_source, connection.seen.from);
    }
    assert_eq!(
        (out_by_the_stack.packets(), back_by_the_stack.packets()),
        (0, 0)
    );
    scene.assert_internet_works();
    scene.assert_no_leak();
}

#[test]
fn routed_pods_through_wireguard() {
    carries_on_the_fast_path(Routed, WireGuard, "auto");
}

#[test]
fn bridged_pods_through_wireguard() {
    carries_on_the_fast_path(Bridged, WireGuard, "auto");
}

#[test]
fn routed_pods_through_wireguard_with_classic_tc() {
    carries_on_the_fast_path(Routed, WireGuard, "tc");
}

#[test]
fn routed_pods_through_a_gateway() {
    carries_on_the_fast_path(Routed, Ethernet, "auto");
}

#[test]
fn bridged_pods_through_a_gateway_with_classic_tc() {
    carries_on_the_fast_path(Bridged, Ethernet, "tc");
}

#[test]
fn bridged_pods_to_a_server_on_the_exits_link() {
    carries_on_the_fast_path(Bridged, OnLink, "auto");
}

#[test]
fn bridged_pods_with_and_without_br_netfilter() {
    let scene = Scene::new(Bridged, Ethernet).start(&private_route("via: tunnel"));
    for calls_netfilter in ["0", "1"] {
        for tables in ["iptables", "ip6tables"] {
            scene
                .lab
                .node
                .sysctl(&format!("bridge/bridge-nf-call-{tables}"), calls_netfilter);
        }
        let pod = scene.another_pod();
        scene.assert_carries(&pod);
    }
    assert!(scene.byway.flows().iter().all(|flow| flow.path == "fast"));
    scene.assert_no_leak();
}

/// A veth trusts offloaded checksums, so the test checks each packet itself.
fn checksums_are_right(kind: ExitKind, offloads: bool) {
    let scene = Scene::new(Routed, kind);
    let (pod, exit) = (&scene.pod, &scene.exit);
    if !offloads {
        pod.disable_offloads("eth0");
        scene.lab.node.disable_offloads(&pod.interface);
        scene.lab.node.disable_offloads(&exit.interface);
        exit.router.disable_offloads(exit.far_device());
        exit.servers.disable_offloads("eth0");
    }
    // With `to`, both addresses and both ports change.
    let dialled = PRIVATE.sibling(99);
    let routes = Family::BOTH.map(|family| {
        let (from, to) = (dialled.of(family), PRIVATE.at(family, PORT));
        format!(r#"match: "{from}", to: "{to}", via: tunnel"#)
    });
    let scene = scene.start(&config(&[&routes[0], &routes[1]]));

    for family in Family::BOTH {
        let outward = Capture::new(&scene.exit.servers, family);
        let inward = Capture::new(&scene.pod, family);
        for (transport, length) in [(Tcp, 100_001), (Udp, 1001), (Udp, 0)] {
            let connection = through(&scene.exit, &scene.pod, transport, dialled.at(family, 8080));
            connection.echo(length).unwrap();
        }
        scene.pod.ping(dialled.of(family)).unwrap();
        for (capture, direction) in [(outward, "outward"), (inward, "inward")] {
            let found: Vec<_> = capture.arrived().map(|packet| packet.checksums()).collect();
            let has = |state| found.contains(&state);
            assert!(
                has(Checksums::Complete) && !has(Checksums::Wrong),
                "{family:?} {direction}: {found:?}"
            );
            if !offloads || kind == Ethernet {
                assert_eq!(
                    has(Checksums::LeftToTheDevice),
                    offloads,
                    "{family:?} {direction}"
                );
            }
        }
    }
}

#[test]
fn checksums_are_right_through_wireguard_with_offloads() {
    checksums_are_right(WireGuard, true);
}

#[test]
fn checksums_are_right_through_wireguard_without_offloads() {
    checksums_are_right(WireGuard, false);
}

#[test]
fn checksums_are_right_over_ethernet_with_offloads() {
    checksums_are_right(Ethernet, true);
}

#[test]
fn checksums_are_right_over_ethernet_without_offloads() {
    checksums_are_right(Ethernet, false);
}

#[test]
fn a_datagram_without_a_checksum_gets_no_wrong_one() {
    let scene = Scene::running(WireGuard);
    let mut socket = bind(&scene.pod, Type::DGRAM, scene.pod.address.at(V4, 5000));
    let mut datagram = packet::Packet::udp(local_address(&socket), PRIVATE.at(V4, PORT), b"bare");
    datagram.0[26..28].fill(0);
    // The first opens the flow, and the second takes the fast path.
    for _ in 0..2 {
        datagram.send_from(&scene.pod);
        let mut echo = [0; 4];
        std::io::Read::read_exact(&mut socket, &mut echo).unwrap();
        assert_eq!(&echo, b"bare");
    }
}

#[test]
fn the_node_counts_as_one_hop_each_way() {
    const SENT_WITH: u8 = 64;
    let scene = Scene::running(OnLink);
    for (family, transport) in families_and_transports() {
        let captures = [&scene.exit.servers, &*scene.pod].map(|host| Capture::new(host, family));
        let connection = scene.connect(family, transport);
        connection.echo(100).unwrap();
        let ends = [connection.seen.from, connection.local()];
        for (capture, end) in captures.iter().zip(ends) {
            let ours = capture
                .arrived()
                .filter(|it| it.ends().is_some_and(|(from, to)| from == end || to == end));
            let ttls: Vec<_> = ours.map(|packet| packet.ttl()).collect();
            assert!(ttls.len() >= 2, "the first packet and a later one");
            assert!(
                ttls.iter().all(|ttl| *ttl == SENT_WITH - 1),
                "{family:?} {transport:?} {end}: {ttls:?}"
            );
        }
    }
}

#[test]
fn flows_and_routes_count_packets_and_bytes() {
    let scene = Scene::running(WireGuard);
    let connection = scene.connect(V4, Udp);
    for _ in 0..9 {
        connection.echo(1000).unwrap();
    }
    let (flow, route) = (scene.flow_of(&connection), &scene.byway.routes()[0]);
    assert_eq!(
        (route.name.as_str(), route.flows, route.refused),
        ("private", 1, 0)
    );
    assert!([&route.id, &route.name].contains(&&flow.route), "{flow:?}");
    assert_eq!(flow.exit, "tunnel");
    for traffic in [flow.traffic, route.traffic] {
        assert_eq!((traffic.packets_out, traffic.packets_in), (10, 10));
        for bytes in [traffic.bytes_out, traffic.bytes_in] {
            assert!((9000..10_000).contains(&bytes), "{traffic:?}");
        }
    }
}

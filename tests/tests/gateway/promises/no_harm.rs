//! What no route matches behaves as if byway were absent, and older connections keep their path.

use crate::support::{
    packet::{Capture, Packet},
    *,
};

fn public_route() -> String {
    config(&[&format!(
        "match: {}, from: {{host: true}}, via: tunnel",
        list(PUBLIC)
    )])
}

#[test]
fn unmatched_traffic_is_the_same_before_with_and_after_the_agent() {
    let scene = Scene::new(Routed, WireGuard);
    scene.lab.dns.set("www.example.com", &PUBLIC.both());
    let tunnelled = arrivals(&scene.exit.router, PUBLIC, "");
    let observe = |scene: &Scene| {
        for (family, transport) in families_and_transports() {
            direct(&scene.pod, transport, PUBLIC.at(family, PORT))
                .echo(4000)
                .unwrap();
            assert_refused(scene.pod.connect(transport, PUBLIC.at(family, 81)));
            scene.pod.ping(PUBLIC.of(family)).unwrap();
        }
        // The masquerade keeps a known flow's port, so the same bytes must arrive each time.
        let arrived = Family::BOTH.map(|family| {
            let (capture, to) = (
                Capture::new(&scene.lab.internet, family),
                PUBLIC.at(family, 9),
            );
            let mut datagram = Packet::udp(scene.pod.address.at(family, 5000), to, b"as it was");
            if family == V4 {
                // The kernel would pick an identification in place of zero.
                datagram.0[5] = 1;
            }
            datagram.send_from(&scene.pod);
            capture
                .first("the datagram", |it| {
                    it.ends().is_some_and(|ends| ends.1 == to)
                })
                .0
        });
        (arrived, scene.pod.run("getent ahostsv4 www.example.com"))
    };
    let before = observe(&scene);
    let mut scene = scene.start(&config(&[
        &format!("match: {PRIVATE_RANGES}, via: tunnel"),
        &format!("match: {}, ports: 443, via: tunnel", list(PUBLIC)),
    ]));
    assert_eq!(observe(&scene), before);
    assert_eq!(scene.byway.status().drops.values().sum::<u64>(), 0);
    scene.byway.kill();
    assert_eq!(observe(&scene), before);
    assert_eq!((tunnelled.packets(), scene.byway.flows().len()), (0, 0));
}

#[test]
fn tcp_connections_older_than_a_route_keep_their_path() {
    let scene = Scene::new(Routed, WireGuard);
    let _server = Server::start(&scene.exit.servers, PUBLIC, PORT);
    let open = |scene: &Scene| {
        [&scene.pod, &scene.lab.node]
            .map(|sender| Family::BOTH.map(|family| direct(sender, Tcp, PUBLIC.at(family, PORT))))
    };
    let older_than_the_agent = open(&scene);
    let scene = scene.start(&private_route("via: tunnel"));
    let older_than_the_edit = open(&scene);
    scene.byway.apply(&public_route());

    for family in Family::BOTH {
        through(&scene.exit, &scene.pod, Tcp, PUBLIC.at(family, PORT));
    }
    for connection in older_than_the_agent
        .iter()
        .chain(&older_than_the_edit)
        .flatten()
    {
        connection.echo(100_000).unwrap();
    }
}

#[test]
fn replies_to_inbound_connections_keep_their_path() {
    for network in [Routed, Bridged] {
        let scene = Scene::new(network, WireGuard);
        let Lab { internet, node, .. } = &scene.lab;
        let pod = scene.pod.address;
        internet.ip(&format!(
            "route add {} via {}\nroute add {} via {}",
            POD_NET.v4, NODE.v4, POD_NET.v6, NODE.v6
        ));
        node.nft(&format!(
            "table inet node_ports {{
                chain prerouting {{
                    type nat hook prerouting priority dstnat
                    meta nfproto ipv4 th dport 30080 meta l4proto {{ tcp, udp }} dnat ip to {}:{PORT}
                    meta nfproto ipv6 th dport 30080 meta l4proto {{ tcp, udp }} dnat ip6 to [{}]:{PORT}
                }}
            }}",
            pod.v4, pod.v6
        ));
        let _servers = [
            Server::start(&scene.pod, pod, PORT),
            Server::start(node, NODE, PORT),
        ];
        let scene = scene.start(&public_route());
        let tunnelled = arrivals(&scene.exit.router, PUBLIC, "");

        for (family, transport) in families_and_transports() {
            for to in [
                pod.at(family, PORT),
                NODE.at(family, 30080),
                NODE.at(family, PORT),
            ] {
                let socket = bind(
                    &scene.lab.internet,
                    transport.socket_type(),
                    PUBLIC.at(family, 0),
                );
                let connection = Connection::open(socket, to);
                let connection =
                    connection.unwrap_or_else(|error| panic!("{transport:?} to {to}: {error}"));
                assert_eq!(connection.seen.from.ip(), PUBLIC.of(family));
                connection.echo(4000).unwrap();
            }
        }
        for family in Family::BOTH {
            let (from, to) = (PUBLIC.of(family), pod.of(family));
            scene
                .lab
                .internet
                .run(&format!("ping -c1 -W30 -I {from} {to}"));
        }
        assert_eq!((tunnelled.packets(), scene.byway.flows().len()), (0, 0));
    }
}

#[test]
fn the_node_still_serves_peers_that_come_in_by_the_exit() {
    let scene = Scene::new(Routed, OnLink);
    let _server = Server::start(&scene.lab.node, scene.exit.address, PORT);
    let scene = scene.start(&private_route("via: tunnel, from: {host: true}"));
    for (family, transport) in families_and_transports() {
        let to = scene.exit.address.at(family, PORT);
        connected(&scene.exit.servers, transport, to)
            .echo(4000)
            .unwrap();
        scene.exit.servers.ping(to.ip()).unwrap();
    }
    assert_eq!(scene.byway.flows().len(), 0);
}

#[test]
fn replies_through_a_masqueraded_node_port_keep_their_path() {
    let scene = Scene::new(Bridged, Ethernet);
    let pod = scene.pod.address.v4;
    scene.lab.node.nft(&format!(
        "table ip node_ports {{
            chain prerouting {{ type nat hook prerouting priority dstnat; udp dport 30053 dnat to {pod}:{PORT}; }}
            chain postrouting {{ type nat hook postrouting priority srcnat; ct status dnat masquerade; }}
        }}"
    ));
    let _server = Server::start(&scene.pod, scene.pod.address, PORT);
    let routes = config(&[
        &format!("match: {}, via: tunnel", list(PUBLIC)),
        "match: 100.64.9.9, from: {cidrs: 10.244.9.0/24}, via: tunnel",
    ]);
    let scene = scene.start(&format!("cluster: {}\n{routes}", POD_NET.v4));

    let socket = bind(&scene.lab.internet, Type::DGRAM, PUBLIC.at(V4, 0));
    let connection = Connection::open(socket, NODE.at(V4, 30053)).unwrap();
    assert_ne!(connection.seen.from.ip(), PUBLIC.of(V4));
    connection.echo(100).unwrap();
    assert_eq!(scene.byway.flows().len(), 0);
}

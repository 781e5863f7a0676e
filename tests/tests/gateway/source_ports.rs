//! Source ports on the exit collide neither between pods nor with the node's sockets.

use std::{collections::BTreeSet, net::UdpSocket, ops::RangeInclusive};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use socket2::Domain;

use crate::support::*;

const EPHEMERAL: &str = "ipv4/ip_local_port_range";
/// The fewest ports with which byway still keeps out of the ephemeral range.
const LEFT_OVER: RangeInclusive<u16> = 57_344..=65_535;

#[test]
fn pods_that_use_the_same_port_get_different_ones() {
    let scene = Scene::running(WireGuard);
    let pods = [scene.pod.clone(), scene.another_pod(), scene.another_pod()];
    for (family, transport) in families_and_transports() {
        let connections = pods.each_ref().map(|pod| {
            let socket = bind(pod, transport.socket_type(), pod.address.at(family, 5000));
            Connection::open(socket, PRIVATE.at(family, PORT)).unwrap()
        });
        let ports = BTreeSet::from_iter(connections.iter().map(|it| it.seen.from.port()));
        assert_eq!(ports.len(), pods.len());
        for (length, connection) in (100..).zip(&connections) {
            connection.echo(length).unwrap();
        }
    }
}

#[test]
fn pods_that_ping_with_the_same_identifier_get_their_own_replies() {
    let scene = Scene::running(Ethernet);
    let pods = [scene.pod.clone(), scene.another_pod()];
    for family in Family::BOTH {
        let pings = pods.each_ref().map(|pod| {
            let ping = Ping::new(pod, PRIVATE.of(family));
            let identifier = pod.address.at(family, 77).into();
            socket2::SockRef::from(&ping.socket)
                .bind(&identifier)
                .unwrap();
            ping
        });
        for (length, ping) in (10..14).zip(pings.iter().cycle()) {
            ping.exchange(length).unwrap();
        }
    }
}

/// A node whose own sockets pick any port but the `LEFT_OVER`.
fn scene_with_few_ports() -> Scene {
    let scene = Scene::new(Routed, Ethernet);
    scene
        .lab
        .node
        .sysctl(EPHEMERAL, &format!("1024 {}", LEFT_OVER.start() - 1));
    scene.start(&private_route("via: tunnel"))
}

#[test]
fn ports_avoid_the_ephemeral_range_and_the_nodes_sockets() {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files).unwrap();
    let scene = scene_with_few_ports();
    // One in eight, so that a hundred flows cannot miss them all by luck.
    let taken: Vec<u16> = LEFT_OVER.step_by(8).collect();

    for (family, transport) in families_and_transports() {
        let occupy = |port: &u16| {
            let address = scene.exit.address.at(family, *port);
            let socket =
                Socket::new(Domain::for_address(address), transport.socket_type(), None).unwrap();
            socket.bind(&address.into()).unwrap();
            if transport == Tcp {
                socket.listen(1).unwrap();
            }
            socket
        };
        let _node_sockets: Vec<_> = scene.lab.node.enter(|| taken.iter().map(occupy).collect());
        for _ in 0..100 {
            let port = scene.connect(family, transport).seen.from.port();
            assert!(
                LEFT_OVER.contains(&port) && !taken.contains(&port),
                "{port}"
            );
        }
    }
}

#[test]
fn a_pod_with_no_port_left_is_refused_and_others_are_not() {
    let scene = scene_with_few_ports();
    let open = scene.connect(V4, Udp);
    let server = open.seen.to;
    firewall(&scene.exit.servers, "input", PRIVATE, "udp length 8 drop");
    scene.pod.enter(|| {
        for port in (2000..).take(LEFT_OVER.len() + 100) {
            let socket = UdpSocket::bind(ANY.at(V4, port)).unwrap();
            socket.send_to(&[], server).unwrap();
        }
    });
    assert!(scene.byway.drops("no_free_port") > 100);
    let flows = scene.byway.flows();
    let ports = BTreeSet::from_iter(flows.iter().map(|flow| flow.translated_source.port()));
    assert_eq!(ports.len(), flows.len());
    assert!(
        ports.len() > LEFT_OVER.len() / 8 * 7 * 99 / 100,
        "only {} ports were used",
        ports.len()
    );

    let refusal = wait_for("a refusal", || scene.pod.connect(Udp, server).err());
    assert!(is_refusal(&refusal), "{refusal}");
    open.echo(100).unwrap();
    scene.connect(V4, Tcp);
    let other = scene.another_pod();
    for _ in 0..100 {
        through(&scene.exit, &other, Udp, server);
    }

    // Long before those flows expire, their ports go to new ones.
    wait_until("the first pod has ports again", || {
        (0..20).all(|_| scene.pod.connect(Udp, server).is_ok())
    });
    assert!(scene.byway.flows().len() > LEFT_OVER.len() / 2);
    scene.assert_no_leak();
}

#[test]
fn an_ephemeral_range_that_leaves_nothing_over_is_shared() {
    let scene = Scene::new(Routed, Ethernet);
    scene.lab.node.sysctl(EPHEMERAL, "1024 65535");
    let scene = scene.start(&private_route("via: tunnel"));
    scene.assert_carries(&scene.pod);
}

#[test]
fn a_node_socket_that_later_takes_a_flows_port_works() {
    let scene = Scene::running(OnLink);
    for (family, transport) in families_and_transports() {
        let pods = scene.connect(family, transport);
        let socket = bind(&scene.lab.node, transport.socket_type(), pods.seen.from);
        let nodes = Connection::open(socket, PRIVATE.at(family, PORT));
        let nodes = nodes.unwrap_or_else(|error| panic!("{family:?} {transport:?}: {error}"));
        nodes.echo(200).unwrap();
        pods.echo(100).unwrap();
    }
}

//! Source ports on the exit collide neither between pods nor with the node's sockets.

use std::collections::BTreeSet;

use crate::support::*;

const EPHEMERAL: &str = "ipv4/ip_local_port_range";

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

#[test]
fn ports_avoid_the_ephemeral_range_and_the_nodes_sockets_until_none_is_left() {
    const LAST_EPHEMERAL: u16 = 65_471;
    let scene = Scene::new(Routed, Ethernet);
    let node = scene.lab.node.clone();
    node.sysctl(EPHEMERAL, &format!("1024 {LAST_EPHEMERAL}"));
    let scene = scene.start(&private_route("via: tunnel"));
    let taken: Vec<u16> = (LAST_EPHEMERAL + 1..=u16::MAX).step_by(2).collect();

    for (family, transport) in families_and_transports() {
        let occupy = |port: &u16| {
            let socket = bind(
                &node,
                transport.socket_type(),
                scene.exit.address.at(family, *port),
            );
            if transport == Tcp {
                socket.listen(1).unwrap();
            }
            socket
        };
        let _node_sockets: Vec<_> = taken.iter().map(occupy).collect();
        let refusals = scene.byway.drops("no_free_port");
        let mut open = Vec::new();
        let refusal = loop {
            match scene.pod.connect(transport, PRIVATE.at(family, PORT)) {
                Ok(connection) => {
                    let port = connection.seen.from.port();
                    assert!(port > LAST_EPHEMERAL && !taken.contains(&port), "{port}");
                    assert!(
                        open.iter()
                            .all(|other: &Connection| other.seen.from.port() != port)
                    );
                    open.push(connection);
                }
                refusal => break refusal,
            }
        };
        assert_refused(refusal);
        assert!(scene.byway.drops("no_free_port") > refusals);
        assert!(
            open.len() >= 8,
            "only {} of 32 free ports were used",
            open.len()
        );
        for connection in open {
            connection.echo(100).unwrap();
        }
    }
    scene.assert_no_leak();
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

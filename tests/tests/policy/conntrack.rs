//! A firewall that keeps its verdict in the conntrack mark.

use std::{
    io::{self, Read},
    net::{ToSocketAddrs, UdpSocket},
    time::Duration,
};

use socket2::SockRef;

use crate::support::*;

const SOURCE_PORT: u16 = 40001;

/// The pod's flows are allowed until [`deny`].
fn scene() -> Scene {
    let scene = Scene::new(Routed, Ethernet);
    scene.lab.node.nft(
        "table inet remembering {
            chain verdict { ct mark set 1 accept; }
            chain forward {
                type filter hook forward priority filter
                ct mark 1 accept
                jump verdict
                reject with icmpx admin-prohibited
            }
        }",
    );
    scene.start(&private_route("via: tunnel"))
}

fn deny(scene: &Scene) {
    scene.lab.node.nft("flush chain inet remembering verdict");
}

/// TCP, UDP and ping in both families, each always from the same port or id.
fn attempts(pod: &Pod) -> Vec<io::Result<()>> {
    let mut outcomes = Vec::new();
    for (family, transport) in families_and_transports() {
        let source = pod.address.at(family, SOURCE_PORT);
        let socket = bind(pod, transport.socket_type(), source);
        // A reset frees the port at once, and goes round conntrack.
        socket.set_linger(Some(Duration::ZERO)).unwrap();
        outcomes.push(Connection::open(socket, PRIVATE.at(family, PORT)).map(drop));
    }
    for family in Family::BOTH {
        let ping = Ping::new(pod, PRIVATE.of(family));
        let id = pod.address.at(family, SOURCE_PORT).into();
        SockRef::from(&ping.socket).bind(&id).unwrap();
        outcomes.push(ping.exchange(56));
    }
    outcomes
}

/// The entries from the pod's addresses to `destination`.
fn entries(scene: &Scene, pod: &Pod, destination: Dual) -> Vec<String> {
    let list = |family| {
        let (from, to) = (pod.address.of(family), destination.of(family));
        let listing = scene
            .lab
            .node
            .run(&format!("conntrack -L -s {from} -d {to}"));
        listing.lines().map(str::to_owned).collect::<Vec<_>>()
    };
    Family::BOTH.map(list).concat()
}

/// Leaves an entry with the mark for each attempt.
fn use_and_deny(scene: &Scene) {
    attempts(&scene.pod).into_iter().for_each(Result::unwrap);
    deny(scene);
    assert_eq!(entries(scene, &scene.pod, PRIVATE).len(), 6);
}

fn assert_next_holder_is_denied(scene: &Scene) {
    scene.byway.wait_for_pod(&scene.pod);
    attempts(&scene.pod).into_iter().for_each(assert_refused);
    scene.assert_no_leak();
}

#[test]
fn the_entries_of_a_pod_that_has_gone_are_deleted_and_no_others() {
    let scene = scene();
    let neighbour = scene.another_pod();
    attempts(&neighbour).into_iter().for_each(Result::unwrap);
    for family in Family::BOTH {
        // It is not answered, and no route matches it.
        knock(&scene.pod, Udp, PUBLIC.sibling(8).at(family, PORT));
    }
    use_and_deny(&scene);

    scene.pod.unplug();
    wait_until("its entries have gone", || {
        entries(&scene, &scene.pod, PRIVATE).is_empty()
    });
    assert_eq!(entries(&scene, &neighbour, PRIVATE).len(), 6);
    assert_eq!(entries(&scene, &scene.pod, PUBLIC.sibling(8)).len(), 2);
    scene.pod.plug();
    assert_next_holder_is_denied(&scene);
}

#[test]
fn the_entries_of_a_virtual_ip_that_went_direct_are_deleted_too() {
    const NAME: &str = "git.example.com";
    let scene = scene();
    scene.lab.dns.set(NAME, &PUBLIC.both());
    let route = format!("match: {NAME}, address: virtual, ports: 443, via: tunnel");
    scene.byway.apply(&config(&[&route]));
    let virtual_ips = scene.pod.enter(|| (NAME, PORT).to_socket_addrs()).unwrap();
    let _open: Vec<_> = virtual_ips.map(|to| direct(&scene.pod, Udp, to)).collect();
    assert_eq!(entries(&scene, &scene.pod, PUBLIC).len(), 2);
    scene.pod.unplug();
    wait_until("its entries have gone", || {
        entries(&scene, &scene.pod, PUBLIC).is_empty()
    });
}

#[test]
fn an_address_that_changed_hands_with_no_agent_is_cleared_by_the_next() {
    let mut scene = scene();
    use_and_deny(&scene);
    scene.byway.kill();
    scene.pod.unplug();
    scene.pod.plug();
    scene.byway.start();
    assert_next_holder_is_denied(&scene);
}

#[test]
fn a_new_pods_own_connections_keep_their_entries() {
    const SLOW_PORT: u16 = 81;
    let mut scene = scene();
    scene.byway.kill();
    // With no hook, its replies come through the stack, which needs the entries to undo the masquerade.
    let pod = scene.lab.pod();
    let open = families_and_transports()
        .map(|(family, transport)| through(&scene.exit, &pod, transport, PRIVATE.at(family, PORT)));
    let unanswered = Family::BOTH.map(|family| {
        let to = PRIVATE.at(family, SLOW_PORT);
        let server = UdpSocket::from(bind(&scene.exit.servers, Type::DGRAM, to));
        let client = knock(&pod, Udp, to);
        let (_, from) = server.recv_from(&mut [0; 16]).unwrap();
        (client, server, from)
    });
    let servers = &scene.exit.servers;
    firewall(
        servers,
        "input",
        PRIVATE,
        "meta l4proto { icmp, ipv6-icmp } drop",
    );
    for address in PRIVATE.both() {
        Ping::new(&pod, address).send(56).unwrap();
    }
    assert_eq!(entries(&scene, &pod, PRIVATE).len(), 8);

    scene.byway.start();
    scene.byway.wait_for_pod(&pod);
    assert_eq!(entries(&scene, &pod, PRIVATE).len(), 8);
    for (client, server, from) in unanswered {
        server.send_to(b"late", from).unwrap();
        client.set_nonblocking(false).unwrap();
        assert_eq!((&client).read(&mut [0; 16]).unwrap(), 4);
    }
    for connection in open {
        connection.echo(1000).unwrap();
    }
}

#[test]
fn a_node_that_tracks_nothing_has_no_trouble() {
    let scene = Scene::new(Routed, Ethernet);
    scene.lab.node.nft("flush ruleset");
    scene.lab.node.run("conntrack -F");
    let scene = scene.start(&private_route("via: tunnel"));
    scene.pod.unplug();
    scene.pod.plug();
    scene.byway.wait_for_pod(&scene.pod);
    scene.assert_carries(&scene.pod);
    let log = scene.byway.log();
    assert!(!log.contains("conntrack"), "{log}");
}

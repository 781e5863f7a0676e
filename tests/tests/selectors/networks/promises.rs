//! Each leaves the node as it found it, so that a guest can run them in a row.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use byway_tests::{
    dns::{Question, Stream, Stub, addresses_in},
    lab::{Dns, PATIENCE},
};
use hickory_proto::rr::RecordType;

use super::*;
use crate::support::{
    load::Load,
    packet::{Capture, Packet},
    tcx::{Direction, Hook},
};

fn resolve(scene: &Scene, pod: &Pod, name: &str) -> Dual {
    let found: BTreeSet<IpAddr> = Stub::new(pod, scene.lab.dns.address).resolve(name);
    match Vec::from_iter(found)[..] {
        [IpAddr::V4(v4), IpAddr::V6(v6)] => Dual { v4, v6 },
        ref other => panic!("{name} has the addresses {other:?}"),
    }
}

pub fn a_new_pod_is_routed_rightly_from_its_first_packet(Node { scene, other, .. }: &mut Node) {
    let pod = scene.lab.unplugged_pod();
    let load = Load::new_flows(&pod, PRIVATE);
    load.advance();
    let pod = started(scene, pod, "git");
    load.advance();
    drop(load);

    for pod in [&pod, other] {
        assert_eq!(resolve(scene, pod, GIT), PRIVATE);
    }
    let open = scene.assert_routed(&pod, PRIVATE);
    let flows = scene.byway.flows();
    for connection in open {
        let mut own = flows.iter().filter(|it| it.source == connection.local());
        assert!(own.any(|flow| flow.path == "fast"), "{flows:?}");
    }
    for address in PRIVATE.both() {
        pod.ping(address).unwrap();
    }
    assert_on_the_internet(other, PUBLIC);
    let status = scene.byway.status();
    assert!(status.ready && status.problems.is_empty(), "{status:?}");
    scene.assert_no_leak();
}

pub fn every_lookup_that_leads_to_a_routed_name_is_routed(
    Node {
        scene,
        selected,
        other,
    }: &mut Node,
) {
    const ALIAS: &str = "alias.example.org";
    let dns = &scene.lab.dns;
    dns.alias(ALIAS, VIRTUAL[0]);
    let virtual_ips = resolve(scene, selected, VIRTUAL[0]);
    assert_ne!(virtual_ips, SECOND);
    assert_eq!(resolve(scene, selected, ALIAS), virtual_ips);
    if scene.lab.node.run("ip link").contains("cilium_host") && !vm::is_guest() {
        // More lookups than the kernel has room to note pass while this one waits for its response.
        let (slow, busy) = (
            Stub::new(selected, dns.address),
            Dns::start(&scene.lab.internet, PUBLIC.at(Family::V4, 53)),
        );
        let (query, others) = (
            Question::new(ALIAS, RecordType::A).encode(),
            Stub::new(other, busy.address),
        );
        dns.set_delay(Duration::from_secs(3));
        slow.send(&query);
        wait_until("the query has arrived", || dns.queries_for(ALIAS) > 2);
        dns.set_delay(Duration::ZERO);
        for _ in 0..10_000 {
            others.code("elsewhere.invalid");
        }
        let reply = Stub::check(&query, &slow.receive(PATIENCE).expect("a reply"));
        assert_eq!(addresses_in(&reply), [virtual_ips.of(Family::V4)].into());
    }
    for (name, expected) in [
        (ALIAS, virtual_ips),
        (VIRTUAL[0], virtual_ips),
        (GIT, PRIVATE),
    ] {
        let told = Stream::new(selected, dns.address).resolve(name).unwrap();
        assert_eq!(told, expected.both().into(), "{name}");
    }
}

pub fn replies_to_inbound_connections_keep_their_path(node: &mut Node) {
    let (internet, pod) = (&node.scene.lab.internet, node.selected.address);
    internet.ip(&format!(
        "route add {} via {}\nroute add {} via {}",
        pod.v4, NODE.v4, pod.v6, NODE.v6
    ));
    let _server = Server::start(&node.selected, pod, PORT);
    let tunnelled = arrivals(&node.scene.exit.router, PUBLIC, "");
    for (family, transport) in families_and_transports() {
        let socket = bind(internet, transport.socket_type(), PUBLIC.at(family, 0));
        let connection = Connection::open(socket, pod.at(family, PORT));
        connection.unwrap().echo(1000).unwrap();
    }
    assert_eq!(tunnelled.packets(), 0);
}

pub fn what_the_policy_denies_stays_denied(Node { scene, other, .. }: &mut Node) {
    let [to_second, to_third] = VIRTUAL.map(|name| resolve(scene, other, name));
    let mut pod = scene.lab.unplugged_pod();
    // A virtual IP that goes direct is judged on its true address, and on nothing else.
    pod.denied = vec![PUBLIC, SECOND, to_third];
    let pod = started(scene, pod, "git");
    let arrived = [
        arrivals(&scene.exit.router, PUBLIC, ""),
        arrivals(&scene.lab.internet, PUBLIC, ""),
        arrivals(&scene.lab.internet, SECOND, ""),
    ];
    for (family, transport) in families_and_transports() {
        for denied in [PUBLIC, to_second] {
            let _ = knock(&pod, transport, denied.at(family, PORT)).send(b"again");
        }
    }
    scene.assert_routed(&pod, PRIVATE);
    for connection in assert_on_the_internet(&pod, to_third) {
        assert!(THIRD.both().contains(&connection.seen.to.ip()));
    }
    assert_eq!(arrived.each_ref().map(Counter::packets), [0, 0, 0]);
    assert_on_the_internet(other, to_second);
    scene.assert_no_leak();
}

pub fn a_forged_address_borrows_no_route(node: &mut Node) {
    let arrived = arrivals(&node.scene.exit.router, PRIVATE, "");
    for family in Family::BOTH {
        let (from, to) = (
            node.selected.address.at(family, 5000),
            PRIVATE.at(family, PORT),
        );
        let forged = Packet::udp(from, to, b"forged");
        node.scene.assert_held(1, || forged.send_from(&node.other));
    }
    assert_eq!(arrived.packets(), 0);
    node.scene.assert_no_leak();
}

pub fn with_no_agent_flows_go_on_and_a_missing_hook_opens_no_leak(node: &mut Node) {
    let Node {
        scene,
        selected,
        other,
    } = node;
    let open = scene.assert_routed(selected, PRIVATE);
    let direct = assert_on_the_internet(other, PUBLIC);
    scene.byway.kill();
    scene.assert_routed(selected, PRIVATE);

    // A pod that starts now has no hook.
    let (late, object) = (scene.lab.pod(), scene.schedule(&scene.blue, "git"));
    scene.record(&object, late.cni_result());
    scene.assert_held(4, || knock_all(&late, PORT));

    // The uplink loses its hook.
    let uplink = Hook::new(&scene.lab.node, "eth0", Direction::Egress);
    let on_the_wire = Capture::of_everything(&scene.lab.internet);
    uplink.detach_links();
    scene.assert_dropped("uplink_unhooked", 4, || knock_all(selected, 81));
    let mut frames = on_the_wire.arrived();
    assert!(!frames.any(|it| it.0.windows(5).any(|bytes| bytes == b"knock")));
    for connection in open.iter().chain(&direct) {
        connection.echo(1000).unwrap();
    }
    assert_on_the_internet(other, PUBLIC);
    scene.byway.start();
    scene.wait_for_identity(&late, &object);
    scene.assert_routed(&late, PRIVATE);

    // The pod loses its hook.
    scene.byway.kill();
    for direction in [Direction::Ingress, Direction::NetkitPeer] {
        let hook = Hook::new(&scene.lab.node, &selected.interface, direction);
        if hook.programs().is_ok() {
            hook.detach_links();
        }
    }
    let is_tcp = |it: &&Connection| it.socket.r#type().unwrap() == Type::STREAM;
    let streams: Vec<&Connection> = open.iter().filter(is_tcp).collect();
    scene.assert_dropped("pod_unhooked", 2, || {
        for connection in &streams {
            connection.socket.send(&[0]).unwrap();
        }
    });
    for connection in &direct {
        connection.echo(1000).unwrap();
    }
    scene.byway.start();
    for connection in streams {
        std::io::Read::read_exact(&mut &connection.socket, &mut [0]).unwrap();
        connection.echo(1000).unwrap();
    }
    scene.assert_no_leak();
}

/// The sockets are closed at once, so that each sends one packet.
fn knock_all(pod: &Pod, port: u16) {
    for (family, transport) in families_and_transports() {
        knock(pod, transport, PRIVATE.at(family, port));
    }
}

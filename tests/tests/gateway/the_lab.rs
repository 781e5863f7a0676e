//! The lab without byway: what the other suites take for granted.

use crate::support::{
    packet::{Capture, Checksums},
    snapshot::Snapshot,
    *,
};

#[test]
fn pods_reach_the_internet_masqueraded_and_each_other_directly() {
    for network in [PodNetwork::Routed, PodNetwork::Bridged] {
        let lab = Lab::new(network);
        let (pod, neighbour) = (lab.pod(), lab.pod());
        let _public = Server::start(&lab.internet, PUBLIC, 80);
        let _neighbour = Server::start(&neighbour, neighbour.address, 80);
        for family in Family::BOTH {
            pod.ping(PUBLIC.of(family)).unwrap();
            for transport in Transport::BOTH {
                let outside = pod.connect(transport, PUBLIC.at(family, 80)).unwrap();
                assert_eq!(outside.seen.from.ip(), NODE.of(family));
                outside.echo(4000).unwrap();
                let inside = pod.connect(transport, neighbour.address.at(family, 80));
                assert_eq!(inside.unwrap().seen.from.ip(), pod.address.of(family));
            }
        }
        lab.assert_no_leak();
    }
}

#[test]
fn the_leak_counter_counts_every_packet_for_a_private_server() {
    let lab = Lab::default();
    let pod = lab.pod();
    let exit = lab.exit(ExitKind::WireGuard, "tun0");
    let _server = Server::start(&exit.servers, PRIVATE, 80);
    let mut sent = 0;
    for family in Family::BOTH {
        for transport in Transport::BOTH {
            let socket = pod.socket(family, transport.socket_type(), None);
            socket.set_nonblocking(true).unwrap();
            let _unanswered = Connection::open(socket, PRIVATE.at(family, 80));
            sent += 1;
            wait_until("the packet is counted", || lab.leaked() >= sent);
        }
        Ping::new(&pod, PRIVATE.of(family)).send(8).unwrap();
        sent += 1;
        wait_until("the ping is counted", || lab.leaked() >= sent);
    }
}

#[test]
fn every_kind_of_exit_leads_to_its_servers_also_when_made_anew() {
    for kind in [ExitKind::WireGuard, ExitKind::Ethernet, ExitKind::OnLink] {
        let lab = Lab::default();
        let mut exit = lab.exit(kind, "exit0");
        let _server = Server::start(&exit.servers, PRIVATE, 80);
        exit.delete();
        exit.create();
        exit.renumber(9);
        if kind == ExitKind::WireGuard {
            lab.node.ip("route add ::/0 dev exit0 metric 5000");
        }
        for family in Family::BOTH {
            let socket = lab.node.socket(family, Transport::Tcp.socket_type(), None);
            socket.bind_device(Some(b"exit0")).unwrap();
            let connection = Connection::open(socket, PRIVATE.at(family, 80)).unwrap();
            assert_eq!(connection.seen.host, "behind-exit0");
            assert_eq!(connection.seen.from.ip(), exit.address.of(family));
            connection.echo(100_000).unwrap();
        }
    }
}

#[test]
fn pods_resolve_names_at_the_labs_server() {
    let lab = Lab::default();
    lab.dns.set("git.example.com", &PRIVATE.both());
    let pod = lab.pod();
    let answer = pod.run("getent ahosts git.example.com");
    for address in PRIVATE.both() {
        assert!(answer.contains(&address.to_string()), "{answer}");
    }
}

#[test]
fn captures_tell_offloaded_complete_and_wrong_checksums_apart() {
    let scene = Scene::new(Routed, Ethernet);
    for expected in [Checksums::LeftToTheDevice, Checksums::Complete] {
        for (family, transport) in families_and_transports() {
            let (capture, to) = (
                Capture::new(&scene.lab.internet, family),
                PUBLIC.at(family, PORT),
            );
            let from = direct(&scene.pod, transport, to).seen.from;
            let mut packet = capture.first("the first packet", |it| it.ends() == Some((from, to)));
            assert_eq!(packet.checksums(), expected);
            // In either family, this byte is part of an address.
            packet.0[15] ^= 1;
            assert_eq!(packet.checksums(), Checksums::Wrong);
        }
        scene.pod.disable_offloads("eth0");
    }
}

#[test]
fn snapshots_ignore_traffic_and_notice_changes() {
    let scene = Scene::new(Bridged, WireGuard);
    let before = Snapshot::of_node(&scene);
    scene.assert_internet_works();
    assert_eq!(Snapshot::of_node(&scene).changes_since(&before), [""; 0]);

    scene.lab.node.run("tc qdisc add dev eth0 clsact");
    scene.lab.node.sysctl("ipv4/conf/eth0/rp_filter", "2");
    assert_eq!(Snapshot::of_node(&scene).changes_since(&before).len(), 3);
}

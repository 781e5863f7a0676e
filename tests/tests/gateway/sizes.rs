//! Packets too big for the exit: prevented for TCP, reported for the rest.

use crate::support::{packet::Capture, *};

const EXIT_MTU: u16 = 1400;

fn narrow_exit(kind: ExitKind) -> Scene {
    let mut scene = Scene::new(Routed, kind);
    scene.exit.set_mtu(EXIT_MTU);
    scene.start(&private_route("via: tunnel"))
}

fn ip_header_length(family: Family) -> u16 {
    if family == V4 { 20 } else { 40 }
}

#[track_caller]
fn wait_for_path_mtu(scene: &Scene, family: Family, mtu: u16) {
    wait_until(&format!("the pod learns the MTU {mtu}"), || {
        let route = scene
            .pod
            .run(&format!("ip route get {}", PRIVATE.of(family)));
        route.contains(&format!("mtu {mtu}"))
    });
}

#[test]
fn the_mss_is_clamped_both_ways() {
    let scene = narrow_exit(WireGuard);
    for family in Family::BOTH {
        let captures = [&scene.exit.servers, &*scene.pod].map(|host| Capture::new(host, family));
        // The second is admitted from memory, by another hook than the first.
        for _ in 0..2 {
            let connection = scene.connect(family, Tcp);
            for capture in &captures {
                let syn = capture.first("a SYN", |packet| packet.mss().is_some());
                assert_eq!(syn.mss(), Some(EXIT_MTU - ip_header_length(family) - 20));
            }
            connection.echo(100_000).unwrap();
        }
    }
    assert_eq!(scene.byway.drops("too_big"), 0);
}

#[test]
fn a_small_mss_is_not_raised() {
    let scene = narrow_exit(Ethernet);
    for family in Family::BOTH {
        let capture = Capture::new(&scene.exit.servers, family);
        let socket = scene.pod.socket(family, Type::STREAM, None);
        socket.set_tcp_mss(700).unwrap();
        Connection::open(socket, PRIVATE.at(family, PORT)).unwrap();
        let syn = capture.first("a SYN", |packet| packet.mss().is_some());
        assert_eq!(syn.mss(), Some(700));
    }
}

#[test]
fn one_byte_too_many_gets_a_too_big_error() {
    let scene = narrow_exit(WireGuard);
    for family in Family::BOTH {
        let connection = scene.connect(family, Udp);
        let fits = usize::from(EXIT_MTU - ip_header_length(family) - 8);
        connection.echo(fits).unwrap();

        let arrived = arrivals(&scene.exit.servers, PRIVATE, "");
        let error = connection.echo(fits + 1).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EMSGSIZE), "{error}");
        wait_for_path_mtu(&scene, family, EXIT_MTU);
        connection.echo(1).unwrap();
        assert_eq!(arrived.packets(), 1, "only the small datagram arrives");
    }
    assert_eq!(scene.byway.drops("too_big"), 2);
    scene.assert_no_leak();
}

#[test]
fn a_flows_first_packet_can_be_too_big() {
    let scene = narrow_exit(WireGuard);
    for family in Family::BOTH {
        // Linux ignores an error about a ping whose socket has closed.
        let ping = Ping::new(&scene.pod, PRIVATE.of(family));
        ping.send(1420).unwrap();
        wait_for_path_mtu(&scene, family, EXIT_MTU);
    }
    scene.assert_no_leak();
}

#[test]
fn open_connections_adapt_when_the_exits_mtu_shrinks() {
    let mut scene = narrow_exit(WireGuard);
    let connections = Family::BOTH.map(|family| scene.connect(family, Tcp));
    scene.exit.set_mtu(1300);
    scene.byway.wait_for_exit(&scene.exit);
    for (family, connection) in Family::BOTH.into_iter().zip(connections) {
        connection.echo(200_000).unwrap();
        wait_for_path_mtu(&scene, family, 1300);
    }
}

#[test]
fn a_narrower_link_beyond_the_exit_is_reported_to_the_pod() {
    let scene = narrow_exit(WireGuard);
    scene.exit.router.ip("link set dev servers mtu 1300");
    for family in Family::BOTH {
        let connection = scene.connect(family, Udp);
        let error = connection.echo(1320).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::EMSGSIZE), "{error}");
        wait_for_path_mtu(&scene, family, 1300);
    }
}

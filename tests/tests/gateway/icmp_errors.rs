//! ICMP errors are translated together with the packet that they quote.

use std::io::{ErrorKind, Read};

use crate::support::{
    packet::{Capture, Checksums, Packet},
    *,
};

const DIALLED: Dual = PRIVATE.sibling(99);
const CLOSED_PORT: u16 = 81;

/// `DIALLED` stands for `PRIVATE` and `port`, so every field of a quote needs translating.
fn translating(kind: ExitKind, port: u16) -> Scene {
    let routes = Family::BOTH.map(|family| {
        let (from, to) = (DIALLED.of(family), PRIVATE.at(family, port));
        format!(r#"match: "{from}", to: "{to}", via: tunnel"#)
    });
    let scene = Scene::new(Routed, kind);
    // Quotes then carry finished checksums, which can be checked.
    scene.pod.disable_offloads("eth0");
    scene.exit.servers.disable_offloads("eth0");
    scene.start(&config(&[&routes[0], &routes[1]]))
}

/// The next error, and its quote.
#[track_caller]
fn next_error(capture: &Capture) -> (Packet, Packet) {
    let error = capture.first("an ICMP error", |packet| packet.quoted().is_some());
    let quote = error.quoted().unwrap();
    assert_eq!(error.checksums(), Checksums::Complete, "{error:?}");
    assert_eq!(
        quote.checksums(),
        Checksums::Complete,
        "the quote in {error:?}"
    );
    (error, quote)
}

fn socket_with_ttl(pod: &Pod, family: Family, transport: Transport, ttl: u32) -> Socket {
    let socket = pod.socket(family, transport.socket_type(), None);
    set_ttl(&socket, family, ttl);
    socket
}

fn set_ttl(socket: &Socket, family: Family, ttl: u32) {
    match family {
        V4 => socket.set_ttl_v4(ttl).unwrap(),
        V6 => socket.set_unicast_hops_v6(ttl).unwrap(),
    }
}

#[test]
fn a_servers_port_unreachable_reaches_the_pod() {
    for kind in [WireGuard, Ethernet] {
        let scene = translating(kind, CLOSED_PORT);
        for family in Family::BOTH {
            let capture = Capture::new(&scene.pod, family);
            let (from, to) = (scene.pod.address.at(family, 5000), DIALLED.at(family, 8080));
            let outcome = Connection::open(bind(&scene.pod, Type::DGRAM, from), to);
            assert_eq!(outcome.unwrap_err().kind(), ErrorKind::ConnectionRefused);
            let (error, quote) = next_error(&capture);
            assert_eq!((error.source(), error.destination()), (to.ip(), from.ip()));
            assert_eq!(quote.ends(), Some((from, to)));
        }
        assert_eq!(
            scene
                .byway
                .routes()
                .iter()
                .map(|it| it.refused)
                .sum::<u64>(),
            0
        );
    }
}

#[test]
fn a_pods_port_unreachable_reaches_the_server() {
    let scene = translating(WireGuard, CLOSED_PORT);
    for family in Family::BOTH {
        let mut server = bind(
            &scene.exit.servers,
            Type::DGRAM,
            PRIVATE.at(family, CLOSED_PORT),
        );
        drop(knock(&scene.pod, Udp, DIALLED.at(family, 8080)));
        let client = server.peek_sender().unwrap();
        server.read_exact(&mut [0]).unwrap();
        wait_until("the pod's socket is closed", || {
            scene.pod.run("ss -Huan").is_empty()
        });

        let capture = Capture::new(&scene.exit.servers, family);
        server.connect(&client).unwrap();
        server.send(b"too late").unwrap();
        assert_eq!(
            server.read(&mut [0]).unwrap_err().kind(),
            ErrorKind::ConnectionRefused
        );
        let (error, quote) = next_error(&capture);
        assert_eq!(error.source(), scene.exit.address.of(family));
        assert_eq!(
            quote.ends(),
            Some((local_address(&server), client.as_socket().unwrap()))
        );
    }
    scene.assert_no_leak();
}

#[test]
fn a_routers_time_exceeded_keeps_the_routers_address() {
    let scene = translating(WireGuard, PORT);
    for (family, transport) in families_and_transports() {
        let capture = Capture::new(&scene.pod, family);
        let socket = socket_with_ttl(&scene.pod, family, transport, 2);
        let (from, to) = (scene.pod.address.at(family, 5000), DIALLED.at(family, 8080));
        socket.bind(&from.into()).unwrap();
        socket.set_nonblocking(true).unwrap();
        assert!(Connection::open(socket, to).is_err());

        let (error, quote) = next_error(&capture);
        assert!(error.is_time_exceeded(), "{error:?}");
        assert_eq!(error.source(), scene.exit.router_address.of(family));
        assert_eq!(quote.ends(), Some((from, to)));
    }
}

#[test]
fn a_ping_that_expires_beyond_the_exit_is_reported() {
    let scene = Scene::running(WireGuard);
    for family in Family::BOTH {
        let mut ping = scene.pod.command("ping");
        ping.args(["-n", "-c1", "-t2", "-W30"])
            .arg(PRIVATE.of(family).to_string());
        let printed = String::from_utf8(ping.output().unwrap().stdout).unwrap();
        let reporter = format!("From {} ", scene.exit.router_address.of(family));
        assert!(
            printed.contains(&reporter) && printed.contains("exceeded"),
            "{printed}"
        );
    }
}

#[test]
fn a_packet_with_one_hop_left_expires_at_the_node() {
    let scene = Scene::running(Ethernet);
    for family in Family::BOTH {
        let connection = scene.connect(family, Udp);
        let capture = Capture::new(&scene.pod, family);
        let arrived = arrivals(&scene.exit.router, PRIVATE, "");
        set_ttl(&connection.socket, family, 1);
        connection.socket.send(b"last hop").unwrap();

        let error = capture.first("time exceeded", Packet::is_time_exceeded);
        assert_eq!(
            error.quoted().unwrap().ends(),
            Some((connection.local(), connection.seen.to))
        );
        assert_eq!(arrived.packets(), 0);
    }
    scene.assert_no_leak();
}

/// The host never gets a whole datagram, and says so to its sender three seconds later.
fn lose_later_fragments(host: &Host) {
    host.sysctl("ipv4/ipfrag_time", "3");
    host.sysctl("ipv6/ip6frag_time", "3");
    host.nft(
        "table inet lossy {
            chain arriving {
                type filter hook prerouting priority -500
                ip frag-off & 0x1fff != 0 drop
                frag frag-off != 0 drop
            }
        }",
    );
}

#[test]
fn a_pods_error_that_comes_after_its_flow_has_ended_goes_nowhere() {
    let scene = Scene::new(Routed, Ethernet).flags(&["--udp-idle=1"]);
    add_service(&scene.lab.node, PRIVATE);
    let scene = scene.start(&(cluster() + &private_route("via: tunnel")));
    lose_later_fragments(&scene.pod);
    // A late datagram from the server does not make the errors pass for answers to direct ones.
    firewall(
        &scene.lab.node,
        "input",
        scene.exit.address,
        "meta l4proto udp drop",
    );
    let late = Worker::repeat({
        let (servers, exit) = (scene.exit.servers.clone(), scene.exit.address);
        move || {
            for family in Family::BOTH {
                Packet::udp(PRIVATE.at(family, PORT), exit.at(family, 9), b"late")
                    .send_from(&servers);
            }
            std::thread::sleep(std::time::Duration::from_millis(200));
        }
    });
    for family in Family::BOTH {
        for to in [PRIVATE, SERVICE] {
            let socket = scene.pod.socket(family, Type::DGRAM, None);
            socket
                .send_to(&[0; 4000], &to.at(family, PORT).into())
                .unwrap();
        }
        Ping::new(&scene.pod, PRIVATE.of(family))
            .send(4000)
            .unwrap();
    }
    wait_until("each is dropped, or leaks", || {
        scene.byway.drops("flow_gone") + scene.lab.leaked() >= 6
    });
    drop(late);
    scene.assert_no_leak();
}

#[test]
fn a_pods_error_about_what_came_directly_goes_back_directly() {
    let scene = Scene::new(Routed, Ethernet);
    let (selected, other) = (scene.pod.address, scene.lab.pod());
    let (to, from) = (list(PUBLIC), list(selected));
    let scene = scene.start(&config(&[&format!(
        "match: {to}, from: {{cidrs: {from}}}, via: tunnel"
    )]));
    let internet = &scene.lab.internet;
    let timeouts = Counter::new(
        internet,
        "icmp type time-exceeded; icmpv6 type time-exceeded",
    );
    lose_later_fragments(&other);
    for family in Family::BOTH {
        let socket = other.socket(family, Type::DGRAM, None);
        socket
            .send_to(&[0; 4000], &PUBLIC.at(family, PORT).into())
            .unwrap();
        Ping::new(&other, PUBLIC.of(family)).send(4000).unwrap();

        let (pod, node) = (selected.of(family), NODE.of(family));
        internet.ip(&format!("route replace {pod} via {node}"));
        let caller = bind(internet, Type::DGRAM, PUBLIC.at(family, 0));
        caller
            .connect(&selected.at(family, CLOSED_PORT).into())
            .unwrap();
        let refusal = echo(&caller, 8).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);
    }
    wait_until("the other pod's errors arrive", || timeouts.packets() == 4);
}

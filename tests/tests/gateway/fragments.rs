//! Datagrams larger than a packet, in both directions.

use etherparse::{IpFragOffset, IpNumber, Ipv4Header, Ipv6FragmentHeader, Ipv6Header};

use crate::support::{packet::Packet, *};

/// The exit's MTU is below the pod's. The servers know it, so only the pod's side is on trial.
fn narrow_exit() -> Scene {
    let scene = Scene::running(WireGuard);
    let mtu = scene.exit.mtu;
    scene
        .exit
        .servers
        .ip(&format!("link set dev eth0 mtu {mtu}"));
    scene
}

/// A socket that has sent nothing, so that its flow opens with a fragment.
fn fresh_socket(pod: &Pod, family: Family) -> Socket {
    let socket = pod.socket(family, Type::DGRAM, None);
    socket.connect(&PRIVATE.at(family, PORT).into()).unwrap();
    socket
}

#[test]
fn fragments_pass_both_ways() {
    for network in [Routed, Bridged] {
        let scene = Scene::new(network, Ethernet).start(&private_route("via: tunnel"));
        for family in Family::BOTH {
            let socket = fresh_socket(&scene.pod, family);
            for length in [4000, 4001, 30_000] {
                echo(&socket, length).unwrap();
            }
            let ping = Ping::new(&scene.pod, PRIVATE.of(family));
            for length in [4000, 4001] {
                ping.exchange(length).unwrap();
            }
        }
        scene.assert_no_leak();
    }
}

#[test]
fn ipv4_fragments_too_big_for_the_exit_are_split() {
    let scene = narrow_exit();
    let socket = fresh_socket(&scene.pod, V4);
    for length in [4000, 4001, 2900] {
        echo(&socket, length).unwrap();
    }
    scene.assert_no_leak();
}

#[test]
fn an_ipv4_ping_that_allows_it_is_split() {
    let scene = narrow_exit();
    scene.pod.sysctl("ipv4/ip_no_pmtu_disc", "1");
    let ping = Ping::new(&scene.pod, PRIVATE.of(V4));
    for length in [1400, 1401, 4000] {
        ping.exchange(length).unwrap();
    }
    scene.assert_no_leak();
}

#[test]
fn a_large_ipv6_datagram_passes_at_the_second_try() {
    let scene = narrow_exit();
    let socket = fresh_socket(&scene.pod, V6);
    let error = echo(&socket, 4000).unwrap_err();
    assert_eq!(error.raw_os_error(), Some(libc::EMSGSIZE), "{error}");
    // Each oversize fragment may draw an error of its own.
    socket.take_error().unwrap();
    echo(&socket, 4000).unwrap();
    scene.assert_no_leak();
}

#[test]
fn a_fragment_with_no_first_one_goes_nowhere() {
    let scene = Scene::new(Routed, Ethernet);
    // With no masquerade there is no conntrack, whose reassembly would hold the fragment back.
    scene.lab.node.nft("flush ruleset");
    let scene = scene.start(&private_route("via: tunnel"));
    let arrived = arrivals(&scene.exit.router, PRIVATE, "");
    let (from, offset) = (scene.pod.address, IpFragOffset::try_new(100).unwrap());

    let mut v4 =
        Ipv4Header::new(8, 64, IpNumber::UDP, from.v4.octets(), PRIVATE.v4.octets()).unwrap();
    (v4.identification, v4.dont_fragment, v4.fragment_offset) = (7, false, offset);
    let v6 = Ipv6Header {
        payload_length: 16,
        next_header: IpNumber::IPV6_FRAGMENTATION_HEADER,
        hop_limit: 64,
        source: from.v6.octets(),
        destination: PRIVATE.v6.octets(),
        ..Ipv6Header::default()
    };
    let v6_fragment = Ipv6FragmentHeader::new(IpNumber::UDP, offset, false, 7).to_bytes();
    Packet([&v4.to_bytes()[..], &[0; 8]].concat()).send_from(&scene.pod);
    Packet([&v6.to_bytes()[..], &v6_fragment, &[0; 8]].concat()).send_from(&scene.pod);

    wait_until("both are counted", || {
        scene.byway.drops("stray_fragment") == 2
    });
    assert_eq!(arrived.packets(), 0);
    scene.assert_no_leak();
}

#[test]
fn a_datagram_whose_first_fragment_comes_last_is_counted() {
    let scene = Scene::running(Ethernet);
    let connection = scene.connect(V4, Udp);
    let Seen { from, to, .. } = connection.seen;
    for (count, sender, whole) in [
        (
            1,
            &*scene.pod,
            Packet::udp(connection.local(), to, &[0; 24]),
        ),
        (2, &scene.exit.servers, Packet::udp(to, from, &[0; 24])),
    ] {
        let (mut header, datagram) = Ipv4Header::from_slice(&whole.0).unwrap();
        (header.identification, header.dont_fragment) = (7, false);
        for (half, bytes) in datagram.chunks(16).enumerate().rev() {
            header.more_fragments = half == 0;
            header.fragment_offset = IpFragOffset::try_new(2 * half as u16).unwrap();
            Packet([&header.to_bytes()[..], bytes].concat()).send_from(sender);
        }
        wait_until("it is counted", || {
            scene.byway.drops("stray_fragment") == count
        });
    }
    scene.assert_no_leak();
}

//! What a pod cannot make the relay do.

use std::{
    io::ErrorKind,
    net::{IpAddr, SocketAddr, UdpSocket},
};

use byway_tests::{
    http,
    lab::{Family, Server, Transport, addresses::PRIVATE, wait_until},
    proxies::{API, HTTP_PORT, Puppet},
};
use socket2::Type;

use crate::scene::{Scene, reset_after, rest};

#[test]
fn a_forward_deny_rule_holds() {
    let mut scene = Scene::new();
    let _servers = [22, 443].map(|port| Server::start(&scene.site.host, PRIVATE, port));
    let _socks = scene.site.microsocks(None);
    scene
        .lab
        .node
        .nft("table inet firewall { chain forward { type filter hook forward priority 0; tcp dport 22 reject with icmpx admin-prohibited; }; }");
    scene.start_with(&scene.site.socks_url(), "");
    let mut denied = crate::scene::resolve(&scene.pod, API, 22);
    denied.extend(Family::BOTH.map(|family| PRIVATE.at(family, 22)));
    for to in denied {
        scene
            .pod
            .connect(Transport::Tcp, SocketAddr::new(to.ip(), 443))
            .unwrap();
        let error = scene.pod.connect(Transport::Tcp, to).unwrap_err();
        assert!(
            matches!(
                error.kind(),
                ErrorKind::HostUnreachable | ErrorKind::PermissionDenied
            ),
            "{to}: {error}"
        );
    }
}

#[test]
fn a_pod_cannot_dial_the_relay() {
    let (scene, puppet) = Scene::with_puppet();
    let _open = scene.tunnel(&puppet);
    let relay = scene.byway.flows()[0].translated_destination;
    assert!(
        scene
            .lab
            .node
            .run("ss -Hltn")
            .contains(&format!(":{} ", relay.port()))
    );
    let gateway = byway_tests::lab::addresses::POD_GATEWAY.both();
    for address in gateway.into_iter().chain([relay.ip()]) {
        let error = http::connect(&scene.pod, SocketAddr::new(address, relay.port())).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::ConnectionRefused, "{address}");
    }
}

/// Asks for a name that no resolver library would let through.
fn look_up(scene: &Scene, labels: &[&[u8]]) -> Option<IpAddr> {
    let mut query = vec![0, 1, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    for label in labels {
        query.push(label.len() as u8);
        query.extend(*label);
    }
    query.extend([0, 0, 1, 0, 1]);
    let socket = UdpSocket::from(scene.pod.socket(Family::V4, Type::DGRAM, None));
    socket.send_to(&query, scene.lab.dns.address).unwrap();
    let mut reply = [0; 512];
    let length = socket.recv(&mut reply).unwrap();
    (reply[7] == 1).then(|| IpAddr::from(*reply[..length].last_chunk::<4>().unwrap()))
}

#[test]
fn a_hostile_name_never_reaches_the_proxy() {
    let mut scene = Scene::new();
    let puppet = Puppet::listen(&scene.site.host, scene.site.at(HTTP_PORT));
    scene.start(&format!(
        "exits: {{corp: {{proxy: '{}'}}}}\nroutes: [{{match: '*', via: corp}}]",
        scene.site.http_url()
    ));
    let hostile: [&[&[u8]]; 7] = [
        &[b"a:1 HTTP/1.1\r\nX-Evil: 1\r\nB: b", b"example", b"net"],
        &[b"a\nb", b"example", b"net"],
        &[b"a\0b", b"example", b"net"],
        &[b"other.test:22/", b"example", b"net"],
        &[b"other.test#@a", b"example", b"net"],
        &[b"100", b"64", b"0", b"7"],
        &[b"100", b"0x400007"],
    ];
    for address in hostile.into_iter().filter_map(|name| look_up(&scene, name)) {
        let client = http::connect(&scene.pod, (address, 443).into());
        assert!(client.is_err() || rest(&client.unwrap()) == reset_after(""));
    }
    let plain = look_up(&scene, &[b"A_b-1", b"example", b"net"]).unwrap();
    let _client = http::connect(&scene.pod, (plain, 443).into()).unwrap();
    let (_proxy, head) = puppet.next_request();
    assert!(
        head.starts_with("CONNECT a_b-1.example.net:443 HTTP/1.1\r\n"),
        "{head}"
    );
    wait_until("the numbers were refused", || {
        scene.failures("bad_request") == 2
    });
}

//! One pod cannot take the relay's memory, or the node's ports towards the proxy, from the others.

use std::{io::Write, net::Shutdown};

use byway_tests::{
    http,
    lab::{Family, Server, Transport, addresses::PRIVATE, wait_until},
    proxies::SquidRules,
};

use crate::scene::{Scene, finished, memory, rest, send};

#[test]
fn unfinished_requests_take_bounded_memory_which_is_given_back() {
    const HEADS: usize = 900;
    let (mut scene, puppet) = Scene::with_puppet();
    let other = scene.lab.pod();
    scene.byway.wait_for_pod(&other);
    let (to, before) = (PRIVATE.at(Family::V4, 80), memory(&mut scene.byway));
    let head = format!(
        "GET / HTTP/1.1\r\nHost: x\r\nCookie: {}",
        "a".repeat(60_000)
    );
    let begin = |_| {
        let mut client = http::connect(&scene.pod, to).unwrap();
        // It may be reset before all is sent.
        let _ = client.write_all(head.as_bytes());
        client
    };
    let clients = Vec::from_iter((0..HEADS).map(begin));
    wait_until("those past its share are reset", || {
        scene.failures("no_slot") > 450
    });
    let taken = memory(&mut scene.byway) - before;
    assert!((16 << 10..40 << 10).contains(&taken), "{taken} KiB");

    let client = http::connect(&other, to).unwrap();
    send(&client, &format!("{head}\r\n\r\n"));
    // A client above that was slow to speak has been given a tunnel.
    let mut heads = std::iter::repeat_with(|| puppet.next_request().1);
    assert!(heads.find(|it| !it.starts_with("CONNECT ")).unwrap().len() > 60_000);

    drop(clients);
    wait_until("the memory is given back", || {
        memory(&mut scene.byway) < before + (8 << 10)
    });
}

#[test]
fn short_connections_leave_ports_for_other_pods_and_the_exit_up() {
    const PORTS: u64 = 200;
    let mut scene = Scene::new();
    let node = &scene.lab.node;
    node.sysctl(
        "ipv4/ip_local_port_range",
        &format!("40000 {}", 39_999 + PORTS),
    );
    let _server = Server::start(&scene.site.host, PRIVATE, 443);
    let _squid = scene.site.squid(SquidRules::default());
    let other = scene.lab.pod();
    scene.start_with(&scene.site.http_url(), "");
    let to = PRIVATE.at(Family::V4, 443);
    let closes_first = |pod: &byway_tests::lab::Pod| {
        pod.connect(Transport::Tcp, to).map(|connection| {
            connection.socket.shutdown(Shutdown::Write).unwrap();
            assert_eq!(rest(&connection.socket.into()), finished(""));
        })
    };
    let served = (0..PORTS)
        .filter(|_| closes_first(&scene.pod).is_ok())
        .count() as u64;
    assert_eq!(served, PORTS * 3 / 4);
    scene.wait_for_failures("no_slot", PORTS / 4);
    for _ in 0..20 {
        closes_first(&other).unwrap();
    }
    assert!(scene.byway.exits()[0].up);

    scene.lab.node.sysctl("ipv4/tcp_tw_reuse", "1");
    closes_first(&scene.pod).unwrap();
}

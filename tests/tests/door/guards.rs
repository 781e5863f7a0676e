//! Whom the explicit proxy refuses, and where it never leads.

use std::{
    io::{ErrorKind, Read, Write},
    net::{IpAddr, TcpListener},
    thread,
    time::Duration,
};

use byway_tests::http;

use crate::scene::*;

#[test]
fn it_is_shut_by_default() {
    let scene = Scene::new(Routed, Ethernet).start(&private_route("door: true, via: tunnel"));
    assert_refused(http::connect(&scene.pod, NODE.at(V4, 1055)));
}

#[test]
fn only_this_node_s_selected_pods_are_served() {
    let scene = scene(Bridged, Ethernet);
    let (selected, lab) = (scene.pod.address.v4, &scene.lab);
    let from = format!("from: {{cidrs: [{selected}, {}], host: true}}", INTERNET.v4);
    let other = lab.pod();
    let scene = scene.start(&private_route(&format!("door: true, via: tunnel, {from}")));
    let (lab, server) = (&scene.lab, PRIVATE.v4.to_string());
    scene.byway.wait_for_pod(&scene.pod);
    scene.byway.wait_for_pod(&other);
    let arrived = arrivals(&scene.exit.servers, PRIVATE, "tcp flags syn");
    socks(&scene.pod, &server, PORT).unwrap();

    assert_eq!(socks(&other, &server, PORT).unwrap_err(), NOT_ALLOWED);
    for outsider in [&lab.internet, &lab.node, &scene.exit.router] {
        if outsider.name().starts_with("router") {
            outsider.ip(&format!(
                "route replace {} via {}",
                NODE.v4, scene.exit.address.v4
            ));
        }
        assert_eq!(
            socks(outsider, &server, PORT).unwrap_err(),
            Refused::Reset,
            "{}",
            outsider.name()
        );
    }

    // The forger even gets the replies, as it would after poisoning the node's neighbour table.
    let link = other.run("ip -brief link show eth0");
    let mac = link.split_whitespace().nth(2).unwrap();
    other.ip(&format!("address add {selected}/32 dev eth0"));
    lab.node.ip(&format!(
        "neighbour replace {selected} lladdr {mac} dev cni0 nud permanent"
    ));
    let forged = bind(&other, Type::STREAM, (selected, 0).into());
    let connected = forged.connect(&door(V4).into()).map_err(Refused::from);
    let outcome = connected.and_then(|()| socks_on(forged.into(), &server, PORT));
    assert_eq!(outcome.unwrap_err(), Refused::Reset);
    assert_eq!(arrived.packets(), 1);
    assert_eq!(
        scene
            .byway
            .log()
            .matches("it is no pod of this node")
            .count(),
        1
    );
    wait_until("status counts the refusals", || {
        let status = run(&mut scene.byway.command("status"), "");
        status.contains("door     refused 1: no_route\ndoor     refused 4: stranger\n")
    });
    let page = http::connect(&lab.node, "127.0.0.1:9943".parse().unwrap()).unwrap();
    let metrics = http::send(page, "GET /metrics", "").unwrap().body;
    assert!(
        metrics.contains("byway_door_refusals_total{reason=\"stranger\"} 4"),
        "{metrics}"
    );
}

#[test]
fn it_is_no_open_proxy_and_looks_up_no_name_that_it_would_not_serve() {
    let scene = scene(Routed, Ethernet).start(&config(&[
        &format!("match: {NAME}, ports: {PORT}, door: true, via: tunnel"),
        "match: 100.64.0.8, via: tunnel",
    ]));
    scene.lab.dns.set("www.example.org", &PUBLIC.both());
    let outside = arrivals(&scene.lab.internet, PUBLIC, "");
    for (host, port) in [
        ("www.example.org", PORT),
        ("198.51.100.7", PORT),
        ("100.64.0.8", PORT),
        (NAME, 22),
    ] {
        assert_eq!(
            socks(&scene.pod, host, port).unwrap_err(),
            NOT_ALLOWED,
            "{host}"
        );
        for request in [
            format!("CONNECT {host}:{port}"),
            format!("GET http://{host}:{port}/"),
        ] {
            let answer = say(&scene.pod, format!("{request} HTTP/1.1\r\n\r\n").as_bytes());
            assert!(answer.starts_with("HTTP/1.1 403 "), "{request}: {answer}");
        }
    }
    assert_eq!(
        (
            outside.packets(),
            scene.lab.dns.queries_for("www.example.org")
        ),
        (0, 0)
    );
}

#[test]
fn it_never_leads_to_the_node_or_the_cluster_however_that_is_spelt() {
    const GUARDED: u16 = 7070;
    let scene = scene(Routed, Ethernet);
    let (node, dns) = (&scene.lab.node, &scene.lab.dns);
    node.ip("address add 169.254.20.10/32 dev lo");
    // Dual stack, on every address of the lab's node; and one in a pod.
    let listeners = [node, &scene.pod].map(|host| {
        let socket = bind(host, Type::STREAM, ANY.at(V6, GUARDED));
        socket.listen(16).unwrap();
        socket.set_nonblocking(true).unwrap();
        TcpListener::from(socket)
    });
    let own = [
        NODE.both(),
        scene.exit.address.both(),
        scene.pod.address.both(),
        POD_GATEWAY.both(),
    ]
    .concat();
    let reserved = [
        "127.0.0.1",
        "127.9.9.9",
        "::1",
        "0.0.0.0",
        "::",
        "169.254.20.10",
        "::ffff:127.0.0.1",
        "::ffff:192.0.2.2",
    ];
    let addresses: Vec<IpAddr> = reserved
        .iter()
        .map(|it| it.parse().unwrap())
        .chain(own)
        .collect();
    let mut hosts: Vec<String> = ["localhost", "a.localhost", "moved.example.org"]
        .map(str::to_owned)
        .into();
    for (index, address) in addresses.iter().enumerate() {
        let name = format!("host{index}.example.org");
        dns.set(&name, &[*address]);
        hosts.extend([name, address.to_string()]);
    }
    // With no device to bind to, nothing but the guard stands in the way.
    let scene = scene.start(&config(&[
        "match: ['*', 0.0.0.0/0, '::/0'], door: true, via: spare, onFailure: direct",
        "match: moved.example.org, to: host0.example.org, door: true, via: tunnel",
    ]));
    let _control = Server::start(&scene.lab.internet, PUBLIC, GUARDED);
    socks(&scene.pod, &PUBLIC.v4.to_string(), GUARDED).unwrap();
    for host in hosts {
        assert_eq!(
            socks(&scene.pod, &host, GUARDED).unwrap_err(),
            NOT_ALLOWED,
            "{host}"
        );
    }
    for host in [
        "2130706433",
        "127.1",
        "0x7f000001",
        "0177.0.0.1",
        "127.0.0.1.",
        "fe80::1%lo",
    ] {
        assert_eq!(
            socks(&scene.pod, host, GUARDED).unwrap_err(),
            Refused::Code(1),
            "{host}"
        );
    }
    for listener in listeners {
        assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    }
}

#[test]
fn a_hostile_request_adds_no_line_upstream() {
    let scene = scene(Routed, Ethernet);
    let at = PUBLIC.sibling(9).at(V4, 3128);
    let proxy = Web::start(&scene.lab.internet, at);
    let scene = scene.start(&format!(
        "exits: {{corp: {{proxy: 'http://{at}'}}}}\nroutes: {{match: '*', door: true, via: corp}}"
    ));
    for host in [
        "a.example\r\nX-Evil: 1",
        "a.example\nX-Evil: 1\n.example",
        "a.example:1 HTTP/1.1",
        "evil@a.example",
        "a\0evil.example",
    ] {
        assert_eq!(
            socks(&scene.pod, host, 443).unwrap_err(),
            Refused::Code(1),
            "{host:?}"
        );
    }
    for request in [
        "CONNECT a.example%0d%0aX-Evil:443 HTTP/1.1\r\n\r\n",
        "CONNECT a.example:443\rX-Evil: 1 HTTP/1.1\r\n\r\n",
        "GET http://evil@a.example/ HTTP/1.1\r\n\r\n",
        "GET http://a.example/\rX-Evil: HTTP/1.1\r\n\r\n",
        "GET http://a.example/ HTTP/1.1\r\nA: b\rX-Evil: 1\r\n\r\n",
        "POST http://a.example/ HTTP/1.1\r\nContent-Length: 3\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\nGET /evil",
        "GET /evil HTTP/1.1\r\nHost: a.example\r\n\r\n",
    ] {
        let answer = say(&scene.pod, request.as_bytes());
        assert!(answer.starts_with("HTTP/1.1 400 "), "{request:?}: {answer}");
    }
    assert_eq!(proxy.heads(), [""; 0]);

    let fields = "Host: evil.example\r\nProxy-Authorization: Basic evil\r\n";
    say(
        &scene.pod,
        format!("GET http://a.example/ HTTP/1.0\r\n{fields}\r\n").as_bytes(),
    );
    let mut tunnel = http::connect(&scene.pod, door(V4)).unwrap();
    write!(
        tunnel,
        "CONNECT A.example:443 HTTP/1.1\r\n{fields}X-Evil: 1\r\n\r\n"
    )
    .unwrap();
    tunnel.read_exact(&mut [0; 12]).unwrap();
    let heads = proxy.heads();
    let first_lines: Vec<_> = heads
        .iter()
        .filter_map(|head| head.lines().next())
        .collect();
    assert_eq!(
        first_lines,
        [
            "GET http://a.example/ HTTP/1.0",
            "CONNECT a.example:443 HTTP/1.1"
        ]
    );
    assert!(!heads.concat().to_lowercase().contains("evil"), "{heads:?}");
}

#[test]
fn slow_and_endless_requests_are_cut_off_and_hold_up_no_other_pod() {
    let scene = scene(Routed, Ethernet).start(&private_route("door: true, via: tunnel"));
    let (slow, server) = (scene.another_pod(), PRIVATE.v4.to_string());
    let endless = ["CONNECT a.example:1 HTTP/1.1\r\nA: ", &"a".repeat(70_000)].concat();
    assert!(say(&slow, endless.as_bytes()).starts_with("HTTP/1.1 400 "));

    let mut stalled: Vec<_> = (0..200)
        .map(|_| http::connect(&slow, door(V4)).unwrap())
        .collect();
    for mut stream in stalled.iter().skip(1) {
        stream
            .write_all(b"CONNECT a.example:1 HTTP/1.1\r\nA: ")
            .unwrap();
    }
    let served = socks(&scene.pod, &server, PORT).unwrap();
    let mut trickle = stalled.remove(1);
    wait_until("the trickle is cut off", || {
        thread::sleep(Duration::from_millis(50));
        trickle.write_all(b"a").is_err()
    });
    for mut stream in stalled {
        assert_eq!(
            stream.read(&mut [0]).unwrap_err().kind(),
            ErrorKind::ConnectionReset
        );
    }
    served.echo(10).unwrap();
    socks(&slow, &server, PORT).unwrap();
    assert_eq!(scene.byway.log().matches("no whole request").count(), 1);
}

//! Every kind of packet, from every kind of sender.

use std::{collections::BTreeSet, io::Write, net::UdpSocket, thread};

use byway_tests::http;
use socket2::Type;

use crate::scene::*;

fn assert_bulk(connection: &Connection) {
    const LEN: usize = 2_000_000;
    let sent = Vec::from_iter((0..251u8).cycle().take(LEN));
    let mut received = vec![0; LEN];
    thread::scope(|scope| {
        scope.spawn(|| (&connection.socket).write_all(&sent).unwrap());
        std::io::Read::read_exact(&mut &connection.socket, &mut received).unwrap();
    });
    assert!(received == sent);
}

fn assert_everything_works(scene: &Scene, pod: &Host) {
    for connection in scene.open(pod, FLOATING) {
        if connection.socket.r#type().unwrap() == Type::STREAM {
            assert_bulk(&connection);
            continue;
        }
        connection.echo(1000).unwrap();
        // Each end may lose a datagram, by whose error it learns the MTU.
        connection
            .socket
            .set_read_timeout(Some(std::time::Duration::from_millis(300)))
            .unwrap();
        for len in [1450, 5000] {
            let sent = Vec::from_iter((0..251).cycle().take(len));
            wait_until(&format!("{len} bytes come back"), || {
                let (mut socket, mut echo) = (&connection.socket, vec![0; 6000]);
                let read = socket
                    .send(&sent)
                    .and_then(|_| std::io::Read::read(&mut socket, &mut echo));
                read.is_ok_and(|read| {
                    // The echo of an earlier try may come late.
                    assert!([1450, len].contains(&read) && echo[..read] == sent[..read]);
                    read == len
                })
            });
        }
    }
    for family in Family::BOTH {
        pod.ping(PUBLIC.of(family)).unwrap();
        for transport in Transport::BOTH {
            assert!(
                is_refused(pod.connect(transport, PUBLIC.at(family, 81))),
                "{family:?} {transport:?}"
            );
        }
    }
}

fn carries_and_fails_over(network: PodNetwork) {
    let mut scene = Scene::floating(network);
    assert_everything_works(&scene, &scene.pod);
    assert!(
        scene.nodes[0]
            .byway
            .flows()
            .iter()
            .all(|it| it.path == "fast")
    );
    let holder = scene.holder();
    let pods = [holder, 3 - holder].map(|index| {
        let pod = scene.lab.pod_on(&scene.nodes[index].host);
        scene.nodes[index].byway.wait_for_pod(&pod);
        pod
    });
    let switch = scene.lab.switch();
    switch.nft("table bridge hops { chain forward { type filter hook forward priority 0; udp dport 9944 udp length > 500 counter; }; }");
    let has_hopped = || {
        !switch
            .run("nft list table bridge hops")
            .contains("packets 0 ")
    };
    assert_everything_works(&scene, &pods[0]);
    assert!(!has_hopped());
    assert_everything_works(&scene, &pods[1]);
    assert!(has_hopped());

    let open = [&scene.pod, &pods[1]].map(|pod| scene.open(pod, FLOATING));
    scene.cut_power(holder);
    open.iter().for_each(|it| assert_alive(it));
    assert_everything_works(&scene, &scene.pod);
    scene.assert_no_leak();
}

#[test]
fn on_a_routed_network() {
    carries_and_fails_over(Routed);
}

#[test]
fn on_calicos_layout() {
    carries_and_fails_over(Calico);
}

#[test]
fn on_ciliums_layout() {
    carries_and_fails_over(CiliumHostRouting);
}

#[test]
fn with_classic_tc_and_no_offloads_between_nodes_that_have_ipv6_addresses() {
    let mut scene = Scene::new(Bridged);
    for index in 0..3 {
        let node = &mut scene.nodes[index];
        node.host.disable_offloads("eth0");
        node.byway.flags.push("--attach=tc".to_owned());
        let status = serde_json::json!({"status": {"addresses": [{"type": "InternalIP", "address": node.address.v6}]}});
        let patch = format!(
            "patch node {} --subresource=status --type=merge --patch {status}",
            node.name
        );
        scene.cluster.kubectl(&patch);
    }
    scene.lab.internet.disable_offloads("node");
    let scene = scene.start(&config(&source(FLOATING), ""));
    assert_everything_works(&scene, &scene.pod);
    assert_eq!(scene.nodes[0].exit().mtu, Some(1500 - 64));
    for host in [&scene.lab.internet, &*scene.pod] {
        let errors = host.run("nstat --ignore --noupdate *CsumErrors");
        assert!(!errors.contains("CsumErrors"), "{errors}");
    }
    scene.assert_no_leak();
}

#[test]
fn the_node_its_probe_its_lookups_and_the_explicit_proxy_use_the_gateway_too() {
    let mut scene = Scene::new(Routed);
    scene.nodes[0]
        .byway
        .flags
        .push("--proxy-listen=:1055".to_owned());
    let resolver = Dns::start(&scene.lab.internet, PUBLIC.at(V6, 53));
    resolver.set("api.partner.example", &[PUBLIC.sibling(8).v4.into()]);
    let _named = Server::start(&scene.lab.internet, PUBLIC.sibling(8), PORT);
    let probes = Counter::new(
        &scene.lab.internet,
        &format!("ip saddr {} tcp dport {PORT}", FLOATING.v4),
    );
    let fields = format!(
        "{}, probe: '{}', resolver: '{}'",
        source(FLOATING),
        PUBLIC.at(V4, PORT),
        PUBLIC.v6
    );
    let routes = config(&fields, "from: {host: true}, door: true").replace(
        "routes: [",
        "routes: [{match: api.partner.example, via: partner}, ",
    );
    let scene = scene.start(&routes);
    wait_until("the probe goes through the gateway", || {
        probes.packets() > 0
    });
    scene.open(&scene.lab.node, FLOATING);

    wait_until("the name is resolved", || {
        scene.nodes[0]
            .byway
            .names()
            .iter()
            .any(|it| !it.addresses.is_empty())
    });
    let named = scene
        .pod
        .connect(Tcp, PUBLIC.sibling(8).at(V4, PORT))
        .unwrap();
    assert_eq!(named.seen.from.ip(), FLOATING.v4);

    let mut stream = http::connect(&scene.pod, NODE.at(V4, 1055)).unwrap();
    write!(stream, "CONNECT {} HTTP/1.1\r\n\r\n", PUBLIC.at(V4, PORT)).unwrap();
    let lines = std::io::BufRead::lines(std::io::BufReader::new(stream));
    let greeting = lines
        .map(Result::unwrap)
        .find(|it| it.starts_with('{'))
        .unwrap();
    assert!(greeting.contains(&FLOATING.v4.to_string()), "{greeting}");
    assert!(scene.nodes[0].exit().up);
    scene.assert_no_leak();
}

#[test]
fn thirty_five_thousand_flows_to_one_port_from_one_pod_or_from_two_nodes() {
    const FLOWS: u16 = 35_000;
    let mut scene = Scene::floating(Routed);
    // A new holder starts with a small range of ports.
    let first = scene.holder();
    scene.cut_power(first);
    wait_until("the other has taken over", || scene.holder() != first);
    scene.power_on(first);
    let standby = &scene.nodes[3 - scene.holder()];
    let other = scene.lab.pod_on(&standby.host);
    standby.byway.wait_for_pod(&other);
    for (port, pods) in [(5001, vec![&scene.pod]), (5002, vec![&scene.pod, &other])] {
        let to = PUBLIC.at(V4, port);
        let server = UdpSocket::from(bind(&scene.lab.internet, Type::DGRAM, to));
        server.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut seen = BTreeSet::new();
        // A flow outlasts its socket, so this needs no descriptor for each.
        for pod in &pods {
            pod.enter(|| {
                for own in 0..FLOWS / pods.len() as u16 {
                    let client = UdpSocket::bind(("0.0.0.0", 2000 + own)).unwrap();
                    client.set_read_timeout(Some(PATIENCE)).unwrap();
                    client.send_to(&own.to_be_bytes(), to).unwrap();
                    let mut datagram = [0; 2];
                    let (_, from) = server.recv_from(&mut datagram).unwrap();
                    server.send_to(&datagram, from).unwrap();
                    client.recv(&mut datagram).unwrap();
                    assert_eq!(
                        (datagram, from.ip()),
                        (own.to_be_bytes(), FLOATING.v4.into())
                    );
                    seen.insert(from.port());
                }
            });
        }
        assert_eq!(seen.len(), usize::from(FLOWS));
    }
}

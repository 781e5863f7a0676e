//! Policies by name, which allow a pod the addresses that its DNS server has told it.

use std::{net::UdpSocket, time::Duration};

use hickory_proto::rr::{RData, Record};

use crate::scene::*;

const BUCKET: &str = "bucket.corp.example.com";

/// The pod asks the agent's own resolver with no cache between, so that each answer differs.
fn asking_the_server_itself() -> (Scene, Stub) {
    let mut scene = Scene::new();
    scene.byway.flags = vec!["--resolver".into(), scene.lab.dns.address.to_string()];
    scene.lab.dns.set_ttl(300);
    let stub = Stub::new(&scene.pod, scene.lab.dns.address);
    (scene.start(&[&corp_route()]), stub)
}

#[test]
fn each_pod_asks_its_server_before_the_kernel_answers_for_it() {
    let scene = Scene::new();
    scene.lab.dns.set_ttl(30);
    let other = scene.lab.pod();
    let scene = scene.start(&[&corp_route()]);
    for pod in [&scene.pod, &other] {
        let arrivals = [(); 4].map(|()| {
            let (arrived, reply) = scene.trace(pod, V4, &Question::new(GIT, A));
            assert_eq!(addresses_in(&reply), [PRIVATE.of(V4)].into());
            arrived
        });
        assert_eq!(arrivals, [true, false, false, false]);
    }
}

#[test]
fn a_pod_is_told_just_what_its_server_gave_it_though_the_name_rotates() {
    let (scene, stub) = asking_the_server_itself();
    let all = Vec::from_iter((1..=200).map(|host| IpAddr::from([100, 64, 9, host])));
    scene.lab.dns.set(BUCKET, &all);
    scene.lab.dns.rotate(BUCKET);
    // As such a policy does: it learns from the responses that the node forwards, and allows no other address.
    scene.lab.node.nft(
        "table ip by_name {
            set told { type ipv4_addr; flags dynamic; }
            chain forward {
                type filter hook forward priority 0
                udp sport 53 add @told { @th,488,32 }
                ip daddr 100.64.9.0/24 ip daddr != @told drop
            }
        }",
    );
    let mut told = BTreeSet::new();
    for _ in 0..10 {
        let reply = stub.ask(BUCKET, A);
        assert!(reply.answers[0].ttl <= 30, "{reply}");
        // No server is there, so a refusal comes from behind the exit.
        assert_refused(&scene.pod, &addresses_in(&reply), PORT);
        told.extend(addresses_in(&reply));
    }
    assert_eq!(told.len(), 10);
    scene.assert_no_leak();
}

#[test]
fn ciliums_dns_proxy_gets_the_response_that_it_has_asked_for() {
    let mut scene = Scene::new();
    let (node, server) = (scene.lab.node.clone(), scene.lab.dns.address);
    node.ip("link add cilium_host type veth peer cilium_net");
    // The proxy takes the pod's query.
    node.nft("table ip proxy { chain forward { type filter hook forward priority 0; udp dport 53 drop; }; }");
    scene.byway.flags = vec!["--resolver".into(), server.to_string()];
    // byway replaces a response with so long a TTL, if it is on its way to the pod.
    scene.lab.dns.set_ttl(300);
    let scene = scene.start(&[&corp_route()]);
    for is_connected in [true, false] {
        let (pod, query) = (
            Stub::new(&scene.pod, server),
            Question::new(GIT, A).encode(),
        );
        let proxy = node.socket(V4, socket2::Type::DGRAM, None);
        proxy.set_mark(0x1234_0b00).unwrap();
        if is_connected {
            proxy.connect(&server.into()).unwrap();
        }
        pod.send(&query);
        proxy.send_to(&query, &server.into()).unwrap();
        let mut response = [0; 512];
        let len = UdpSocket::from(proxy).recv(&mut response).unwrap();
        let response = Message::from_vec(&response[..len]).unwrap();
        assert_eq!(addresses_in(&response), [PRIVATE.of(V4)].into());
    }
}

#[test]
fn a_silent_server_does_not_take_a_known_name_away() {
    let (scene, stub) = asking_the_server_itself();
    scene.lab.dns.silence("example.com");
    stub.send(&Question::new(GIT, A).encode());
    let reply = Message::from_vec(&stub.receive(Duration::from_secs(5)).expect("a reply")).unwrap();
    assert_eq!(addresses_in(&reply), [PRIVATE.of(V4)].into());
}

#[test]
fn a_large_answer_reaches_a_pod_that_may_dial_only_port_53_of_cluster_dns() {
    let scene = Scene::new();
    let all = BTreeSet::from_iter((1..=200).map(|host| IpAddr::from([100, 64, 9, host])));
    let inside = Dns::start(&scene.exit.servers, PRIVATE.sibling(53).at(V4, 53));
    for dns in [&scene.lab.dns, &inside] {
        dns.set(BUCKET, &Vec::from_iter(all.clone()));
    }
    let (pod, server) = (&scene.pod.interface, scene.cluster_dns.pod.address.v4);
    scene.lab.node.nft(&format!(
        "table ip only_dns {{
            chain egress {{ ip daddr {server} th dport 53 accept; drop; }}
            chain input {{ type filter hook input priority 0; iifname {pod} jump egress; }}
            chain forward {{ type filter hook forward priority 0; iifname {pod} jump egress; }}
        }}"
    ));
    let scene = scene.start(&[&corp_route()]);
    let by_exit = format!(
        "tunnel: {{interface: exit0, resolver: '{}'}}",
        inside.address
    );
    for exits in ["tunnel: {interface: exit0}", &by_exit] {
        scene.byway.apply(&config_with(
            exits,
            &[&format!("match: {CORP}, via: tunnel")],
        ));
        for client in [Client::Glibc, Client::Go, Client::Dig] {
            assert_eq!(
                client.lookup(&scene.pod, BUCKET),
                all,
                "{client:?} with {exits}"
            );
        }
    }
}

#[test]
fn explain_and_doctor_give_the_cidr_to_allow_where_byway_invents_the_answer() {
    let scene = Scene::new();
    scene.lab.dns.set("api.example.net", &OTHER.both());
    let to = format!(
        "name: to, match: db.example.net, to: {}, via: tunnel",
        OTHER.v4
    );
    let scene = scene.start(&[
        &corp_route(),
        &to,
        "name: virtual, match: api.example.net, address: virtual, via: tunnel",
    ]);
    let printed = |mut command: std::process::Command| {
        String::from_utf8(command.output().unwrap().stdout).unwrap()
    };
    let advice = |text: String| {
        Vec::from_iter(
            text.lines()
                .filter(|it| it.contains("toFQDNs"))
                .map(str::to_owned),
        )
    };
    let by_doctor = advice(printed(scene.byway.command("doctor")));
    assert_eq!(by_doctor.len(), 2, "{by_doctor:?}");
    let expected = [
        ("db.example.net", Some(format!("{}/32", OTHER.v4))),
        ("api.example.net", Some(DEFAULT_POOLS[0].into())),
        (GIT, None),
    ];
    for (name, cidr) in expected {
        let mut explain = scene.byway.command("explain");
        explain.args([scene.pod.address.v4.to_string(), format!("{name}:{PORT}")]);
        let by_explain = advice(printed(explain));
        assert_eq!(
            by_explain.len(),
            usize::from(cidr.is_some()),
            "{name}: {by_explain:?}"
        );
        for (cidr, lines) in cidr
            .iter()
            .flat_map(|it| [(it, &by_explain), (it, &by_doctor)])
        {
            assert!(
                lines.iter().any(|it| it.contains(cidr)),
                "{cidr} in {lines:?}"
            );
        }
    }
}

/// A pod that can forge its source could otherwise have any address routed through the exit.
#[test]
fn a_pods_forged_response_of_the_resolver_is_not_believed() {
    let (scene, stub) = asking_the_server_itself();
    scene.lab.node.sysctl("ipv4/conf/all/rp_filter", "0");
    let forger = scene.lab.pod();
    scene
        .lab
        .node
        .sysctl(&format!("ipv4/conf/{}/rp_filter", forger.interface), "0");
    scene.byway.wait_for_pod(&forger);
    let resolver = scene.lab.dns.address;
    forger.ip(&format!("address add {} dev lo", resolver.ip()));
    // Without conntrack's help, the node would give the forged datagram another port.
    scene
        .lab
        .node
        .nft("table ip raw { chain in { type filter hook prerouting priority -300; udp sport 53 iifname != eth0 notrack; }; }");
    scene.lab.dns.set(BUCKET, &[OTHER.of(V4)]);
    scene.lab.dns.set_delay(Duration::from_millis(1500));

    let query = Question::new(BUCKET, A).encode();
    stub.send(&query);
    let mut forged = Message::from_vec(&query).unwrap().into_response();
    let name = forged.queries[0].name().clone();
    forged.add_answer(Record::from_rdata(name, 5, RData::from(PUBLIC.of(V4))));
    let socket = UdpSocket::from(bind(&forger, Udp.socket_type(), resolver));
    let arrived = Counter::new(
        &scene.lab.node,
        &format!("iifname {} udp sport 53", forger.interface),
    );
    socket
        .send_to(&forged.to_vec().unwrap(), stub.local())
        .unwrap();
    let reply = Stub::check(&query, &stub.receive(PATIENCE).expect("a reply"));
    assert_eq!(
        (arrived.packets(), addresses_in(&reply)),
        (1, [OTHER.of(V4)].into())
    );
    wait_until("the forged address is not kept", || {
        scene.listed(BUCKET).retired.is_empty()
    });
}

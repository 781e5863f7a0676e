//! DNS over TCP.

use std::{
    io::{Read, Write},
    time::Duration,
};

use crate::scene::*;

const VIRTUAL: &str = "api.virtual.example";

fn running() -> Scene {
    let scene = Scene::new();
    scene.lab.dns.set("*.virtual.example", &OTHER.both());
    scene.lab.dns.alias("alias.team.example", VIRTUAL);
    scene.start(&[
        &corp_route(),
        "match: '*.virtual.example', address: virtual, via: tunnel",
    ])
}

#[test]
fn a_routed_name_is_routed_however_the_query_is_cut() {
    let scene = running();
    let resolvers = [
        ClusterDns::address(V4),
        ClusterDns::address(V6),
        scene.lab.dns.address,
    ];
    let cases = resolvers
        .into_iter()
        .flat_map(|it| [1, 2, 7, 50, usize::MAX].map(|piece| (it, piece)));
    for ((resolver, piece), number) in cases.zip(20..) {
        let (name, server) = (
            format!("n{number}.corp.example.com"),
            PRIVATE.sibling(number),
        );
        let _server = Server::start(&scene.exit.servers, server, PORT);
        scene.lab.dns.set(&name, &server.both());
        for (name, server) in [
            (name, server),
            (format!("n{number}.virtual.example"), OTHER),
        ] {
            let questions = [A, AAAA].map(|kind| Question::new(&name, kind));
            let replies = Stream::new(&scene.pod, resolver).exchange(&questions, piece);
            let replies = replies.unwrap_or_else(|error| {
                panic!("{name} by {resolver}, in pieces of {piece}: {error}")
            });
            let told = BTreeSet::from_iter(replies.iter().flat_map(addresses_in));
            assert_eq!(
                (told.len(), told == set(server)),
                (2, server != OTHER),
                "{name}: {told:?}"
            );
            assert_through(&scene.exit, &scene.pod, &told, server);
        }
    }
    scene.assert_no_leak();
}

#[test]
fn one_connection_serves_routed_and_other_names_in_any_order() {
    let scene = running();
    let virtual_ips = scene.stub().resolve(VIRTUAL);
    let mut names = [
        (UNROUTED, set(PUBLIC)),
        ("alias.team.example", virtual_ips.clone()),
        (WEB, set(WEB_ADDRESS)),
        (GIT, set(PRIVATE)),
        (VIRTUAL, virtual_ips),
    ];
    for _ in 0..names.len() {
        let mut stream = Stream::new(&scene.pod, ClusterDns::address(V4));
        for (name, expected) in &names {
            assert_eq!(
                &stream.resolve(name).unwrap(),
                expected,
                "{name} among {names:?}"
            );
        }
        names.rotate_left(1);
    }
    for name in [VIRTUAL, "alias.team.example"] {
        let printed = scene.pod.run(&format!("dig -r +tcp {name}"));
        assert!(
            printed.contains("\t198.1") && !printed.contains("WARNING"),
            "{printed}"
        );
        scene
            .pod
            .set_resolv_conf(&(pod_resolv_conf(SEARCH) + "options use-vc\n"));
        for client in [Client::Glibc, Client::Go] {
            assert_in_pools(&client.lookup(&scene.pod, name), DEFAULT_POOLS);
        }
    }
    scene.assert_no_leak();
}

#[test]
fn with_no_agent_only_what_cannot_be_routed_fails() {
    let mut scene = running();
    scene.lab.dns.set("new.corp.example.com", &OTHER.both());
    let mut open = Stream::new(&scene.pod, ClusterDns::address(V4));
    assert_eq!(open.resolve(UNROUTED).unwrap(), set(PUBLIC));
    scene.byway.kill();
    assert_eq!(open.resolve(WEB).unwrap(), set(WEB_ADDRESS));
    assert_eq!(open.resolve(GIT).unwrap(), set(PRIVATE));
    let ask = |name| {
        Stream::new(&scene.pod, ClusterDns::address(V4))
            .exchange(&[Question::new(name, A)], usize::MAX)
    };
    for name in ["new.corp.example.com", "alias.team.example"] {
        assert_eq!(
            ask(name).unwrap()[0].metadata.response_code,
            ServFail,
            "{name}"
        );
    }
    assert_eq!(
        ask(VIRTUAL).unwrap_err().kind(),
        std::io::ErrorKind::ConnectionReset
    );
    scene.assert_no_leak();
}

#[test]
fn what_is_no_dns_passes_port_53_unharmed() {
    let scene = running();
    let _echo = Server::start(&scene.lab.internet, PUBLIC, 53);
    let mut random = fastrand::Rng::with_seed(53);
    for family in Family::BOTH {
        let connection = scene.pod.connect(Tcp, PUBLIC.at(family, 53)).unwrap();
        for _ in 0..200 {
            let sent = Vec::from_iter((0..random.usize(1..20_000)).map(|_| random.u8(..4)));
            let mut echoed = vec![0; sent.len()];
            (&connection.socket).write_all(&sent).unwrap();
            (&connection.socket).read_exact(&mut echoed).unwrap();
            assert!(sent == echoed);
        }
    }
}

#[test]
fn a_query_that_the_server_has_yet_to_answer_is_not_lost_in_a_takeover() {
    let scene = running();
    // Cluster DNS has to ask further for the first name.
    scene.lab.dns.set_delay(Duration::from_millis(100));
    let questions = [Question::new(UNROUTED, A), Question::new(VIRTUAL, A)];
    let first = 2 + questions[0].encode().len();
    let replies = Stream::new(&scene.pod, ClusterDns::address(V4))
        .exchange(&questions, first)
        .unwrap();
    assert_eq!(addresses_in(&replies[0]), [PUBLIC.of(V4)].into());
    assert_through(&scene.exit, &scene.pod, &addresses_in(&replies[1]), OTHER);
}

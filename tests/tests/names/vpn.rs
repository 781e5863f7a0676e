//! A route that sends a pod's whole internet through an exit sends its lookups there too.

use hickory_proto::rr::{
    Name, RData,
    rdata::{PTR, TXT},
};

use crate::scene::*;

const OUTSIDE: &str = "news.example.net";
const EXCEPTED: &str = "intranet.example.net";
const REVERSE: &str = "9.113.0.203.in-addr.arpa";
const PRIVATE_REVERSE: &str = "9.0.168.192.in-addr.arpa";

/// Only the exit's resolver knows the addresses that are [`OTHER`].
fn running() -> (Scene, Dns, Pod) {
    let mut scene = Scene::new();
    let bystander = scene.lab.pod();
    let inside = Dns::start(&scene.exit.servers, PRIVATE.sibling(53).at(V4, 53));
    for (dns, server) in [(&inside, OTHER), (&scene.lab.dns, PUBLIC)] {
        for name in [OUTSIDE, EXCEPTED] {
            dns.set(name, &server.both());
        }
        dns.add(
            OUTSIDE,
            RData::TXT(TXT::try_new([*b"hello"].into_iter()).unwrap()),
        );
        for name in [REVERSE, PRIVATE_REVERSE] {
            dns.add(
                name,
                RData::PTR(PTR(Name::from_ascii("host.example.").unwrap())),
            );
        }
    }
    inside.alias("alias.example.net", GIT);
    inside.set(GIT, &PRIVATE.both());
    let exits = format!(
        "tunnel: {{interface: exit0, resolver: '{}'}}, plain: {{interface: exit0}}",
        inside.address
    );
    let vpn = format!(
        "match: [0.0.0.0/0, '::/0'], except: {EXCEPTED}, {}, via: tunnel",
        from(&[&scene.pod])
    );
    let git = format!("match: {GIT}, address: virtual, via: plain");
    scene
        .byway
        .write_config(&config_with(&exits, &[&vpn, &git]));
    scene.byway.start();
    (scene, inside, bystander)
}

#[test]
fn outside_lookups_of_every_type_go_to_the_exits_resolver() {
    let (scene, inside, bystander) = running();
    for client in Client::ALL {
        assert_eq!(client.lookup(&scene.pod, OUTSIDE), set(OTHER), "{client:?}");
        assert_eq!(
            client.lookup(&scene.pod, "web"),
            set(WEB_ADDRESS),
            "{client:?}"
        );
    }
    assert_eq!(
        Stream::new(&scene.pod, ClusterDns::address(V6))
            .resolve(OUTSIDE)
            .unwrap(),
        set(OTHER)
    );
    assert_eq!(scene.stub().ask(OUTSIDE, RecordType::TXT).answers.len(), 1);
    assert_eq!(scene.stub().ask(REVERSE, RecordType::PTR).answers.len(), 1);
    assert_eq!(
        [OUTSIDE, REVERSE].map(|it| scene.lab.dns.queries_for(it)),
        [0, 0]
    );

    assert_eq!(
        scene
            .stub()
            .ask(PRIVATE_REVERSE, RecordType::PTR)
            .answers
            .len(),
        1
    );
    assert_eq!(scene.stub().resolve(EXCEPTED), set(PUBLIC));
    assert_eq!(
        [PRIVATE_REVERSE, EXCEPTED].map(|it| inside.queries_for(it)),
        [0, 0]
    );
    assert_in_pools(&scene.stub().resolve("alias.example.net"), DEFAULT_POOLS);
    assert_eq!(stub(&bystander).resolve(OUTSIDE), set(PUBLIC));
}

#[test]
fn with_no_agent_they_still_do_and_the_clusters_names_resolve() {
    let (mut scene, _inside, _) = running();
    scene.byway.kill();
    let stub = scene.stub();
    for _ in 0..2 {
        assert_eq!(stub.resolve(OUTSIDE), set(OTHER));
        assert_eq!(stub.resolve(WEB), set(WEB_ADDRESS));
    }
    assert_eq!(stub.code("alias.example.net"), ServFail);
    assert_eq!(scene.lab.dns.queries_for(OUTSIDE), 0);
}

#[test]
fn with_the_exit_down_they_fail() {
    let (mut scene, _inside, _) = running();
    scene.exit.delete();
    assert_eq!(
        insist(&scene.pod, OUTSIDE, A).metadata.response_code,
        ServFail
    );
    assert_eq!(scene.lab.dns.queries_for(OUTSIDE), 0);
}

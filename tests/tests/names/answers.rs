//! What byway's answers hold, and what real clients make of them.

use hickory_proto::rr::{
    Name, RData,
    rdata::{
        HTTPS, SVCB, TXT,
        svcb::{IpHint, SvcParamKey, SvcParamValue},
    },
};

use crate::scene::*;

#[test]
fn real_clients_find_routed_names_through_their_search_list() {
    let scene = Scene::new().start(&[&corp_route()]);
    let (pod, dns) = (&scene.pod, &scene.lab.dns);
    dns.break_name("broken.corp.example.com");

    for (client, number) in Client::ALL.into_iter().zip(20..) {
        let finds = |name: &str, server: Dual| {
            let found = client.lookup(pod, name);
            assert_eq!(found, set(server), "{client:?}, {name}");
            assert_through(&scene.exit, pod, &found, server);
        };
        finds(GIT, PRIVATE);
        finds("GiT.eXample.COM", PRIVATE);

        // Addresses of their own, which only this lookup can have routed.
        let (fresh, chained) = (PRIVATE.sibling(number), PRIVATE.sibling(number + 10));
        let _servers = [fresh, chained].map(|it| Server::start(&scene.exit.servers, it, PORT));
        dns.set(&format!("app{number}.corp.example.com"), &fresh.both());
        finds(&format!("App{number}.CORP.example.com"), fresh);

        let chain = ["corp.example.com", "cdn.example.net", "edge.example.org"];
        let [first, second, last] = chain.map(|domain| format!("shop{number}.{domain}"));
        dns.alias(&first, &second);
        dns.alias(&second, &last);
        dns.set(&last, &chained.both());
        finds(&first, chained);

        for name in ["missing.corp.example.com", "broken.corp.example.com"] {
            assert_eq!(client.lookup(pod, name), [].into(), "{client:?}, {name}");
        }
        assert_eq!(client.lookup(pod, UNROUTED), set(PUBLIC), "{client:?}");
        assert_eq!(client.lookup(pod, "web"), set(WEB_ADDRESS), "{client:?}");
    }
    assert_direct(pod, &set(PUBLIC), PORT);
    scene.assert_no_leak();
}

/// It also routes `old.example.com`, through an exit with no IPv6.
fn careful_resolver() -> (Scene, Exit) {
    let scene = Scene::new();
    scene.lab.dns.set_ttl(3600);
    let spare = scene.lab.exit(Ethernet, "exit1");
    let without_v6 = format!("address delete {}/64 dev exit1", spare.address.v6);
    scene.lab.node.ip(&without_v6);
    scene.lab.dns.set("old.example.com", &PUBLIC.both());
    let scene = scene.start(&[&corp_route(), "match: old.example.com, via: spare"]);
    (scene, spare)
}

/// Once for the agent's reply, and once for the kernel's.
const TWICE: [(); 2] = [(); 2];

#[test]
fn case_and_edns_are_echoed() {
    let (scene, _spare) = &careful_resolver();
    scene.lab.dns.set("*.corp.example.com", &OTHER.both());
    for (name, edns) in [
        ("PlaIn.cOrp.Example.COM", false),
        ("eDnS.Corp.example.com", true),
    ] {
        for family in Family::BOTH {
            let mut question = Question::new(name, A);
            question.edns = edns.then(|| (1232, Vec::new()));
            let (_, reply) = scene.trace(&scene.pod, family, &question);
            assert_eq!(addresses_in(&reply), [OTHER.of(V4)].into());
            assert_eq!(reply.edns.is_some(), edns, "{reply}");
            assert!(reply.metadata.recursion_available, "{reply}");
            assert!(reply.metadata.recursion_desired, "{reply}");
            assert!(reply.answers[0].ttl <= 30, "{reply}");
        }
    }
    scene.lab.dns.remove("*.corp.example.com");
    scene.assert_no_leak();
}

#[test]
fn chains_are_flattened() {
    let (scene, _spare) = &careful_resolver();
    let name = "alias.corp.example.com";
    scene.lab.dns.alias(name, "middle.example.net");
    scene.lab.dns.alias("middle.example.net", GIT);
    for () in TWICE {
        let reply = scene.stub().ask(name, AAAA);
        assert_eq!(reply.answers.len(), 1, "{reply}");
        assert_eq!(&reply.answers[0].name, reply.queries[0].name());
        assert_eq!(addresses_in(&reply), [PRIVATE.of(V6)].into());
    }
    scene.assert_no_leak();
}

#[test]
fn errors_are_passed_on() {
    let (scene, _spare) = &careful_resolver();
    scene.lab.dns.break_name("broken.corp.example.com");
    for () in TWICE {
        assert_eq!(scene.stub().code("missing.corp.example.com"), NXDomain);
        assert_eq!(scene.stub().code("broken.corp.example.com"), ServFail);
    }
    scene.assert_no_leak();
}

#[test]
fn a_missing_family_is_empty() {
    let (scene, _spare) = &careful_resolver();
    let (dns, stub) = (&scene.lab.dns, scene.stub());
    dns.set("four.corp.example.com", &[PRIVATE.of(V4)]);
    dns.set("six.corp.example.com", &[PRIVATE.of(V6)]);
    for () in TWICE {
        assert_empty(&stub.ask("four.corp.example.com", AAAA));
        assert_empty(&stub.ask("six.corp.example.com", A));
    }
    assert_eq!(
        stub.resolve("four.corp.example.com"),
        [PRIVATE.of(V4)].into()
    );
    assert_eq!(
        stub.resolve("six.corp.example.com"),
        [PRIVATE.of(V6)].into()
    );
    // The name has both families, and its exit only one.
    assert_eq!(stub.resolve("old.example.com"), [PUBLIC.of(V4)].into());
    scene.assert_no_leak();
}

#[test]
fn service_bindings_give_no_way_round() {
    let (scene, _spare) = &careful_resolver();
    let (dns, stub) = (&scene.lab.dns, scene.stub());
    let hint = SvcParamValue::Ipv4Hint(IpHint(vec![PUBLIC.v4.into()]));
    let elsewhere = Name::from_ascii("www.example.org.").unwrap();
    let binding = SVCB::new(1, elsewhere, vec![(SvcParamKey::Ipv4Hint, hint)]);
    let fresh = "site.corp.example.com";
    dns.set(fresh, &PRIVATE.both());
    for name in [GIT, fresh, UNROUTED] {
        dns.add(name, RData::HTTPS(HTTPS(binding.clone())));
        dns.add(name, RData::SVCB(binding.clone()));
        dns.add(
            name,
            RData::TXT(TXT::try_new([*b"hello"].into_iter()).unwrap()),
        );
    }
    for kind in [RecordType::HTTPS, RecordType::SVCB, RecordType::ANY] {
        assert!(!stub.ask(UNROUTED, kind).answers.is_empty(), "{kind}");
        for name in [GIT, fresh] {
            let reply = stub.ask(name, kind);
            assert_empty(&reply);
            assert!(reply.additionals.is_empty(), "{reply}");
        }
    }
    let (arrived, reply) = scene.trace(&scene.pod, V4, &Question::new(GIT, RecordType::TXT));
    assert!(arrived && reply.answers.len() == 1, "{reply}");
    scene.assert_no_leak();
}

#[test]
fn many_records_come_over_tcp() {
    let (scene, _spare) = &careful_resolver();
    let (pod, name) = (&scene.pod, "many.corp.example.com");
    // No server is at most of them, so each refuses from behind the exit, or counts as a leak.
    let all: BTreeSet<_> = (1..=200)
        .map(|host| IpAddr::from([100, 64, 9, host]))
        .collect();
    scene.lab.dns.set(name, &Vec::from_iter(all.clone()));
    let arrivals = Counter::new(&scene.exit.servers, "ip daddr 100.64.9.0/24 tcp dport 80");

    for client in [Client::Glibc, Client::Go, Client::Dig] {
        assert_eq!(client.lookup(pod, name), all, "{client:?}");
    }
    // musl keeps 48 addresses at most, and before 1.2.4 it has only what the truncated reply holds.
    let some = Client::Musl.lookup(pod, name);
    assert!(!some.is_empty() && some.is_subset(&all), "musl: {some:?}");
    assert_refused(pod, &all, PORT);
    assert!(arrivals.packets() >= 200);

    for (question, limit) in [
        (Question::new(name, A), 512),
        (Question::new(name, A).with_edns(1232), 1232),
    ] {
        let (stub, query) = (scene.stub(), question.encode());
        stub.send(&query);
        let reply = stub.receive(PATIENCE).expect("a reply");
        assert!(reply.len() <= limit, "{} bytes", reply.len());
        assert!(Stub::check(&query, &reply).metadata.truncation);
    }
    // Just after a truncated reply, TCP must still serve every other name.
    for (name, server) in [(WEB, WEB_ADDRESS), (UNROUTED, PUBLIC), (GIT, PRIVATE)] {
        let printed = pod.run(&format!("dig -r +tcp +short {name}"));
        assert_eq!(printed.trim(), server.v4.to_string(), "{name} over TCP");
    }
    scene.assert_no_leak();
}

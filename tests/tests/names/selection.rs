//! Whose queries byway answers, and which it leaves alone.

use crate::scene::*;

#[test]
fn only_selected_pods_are_answered_and_all_else_arrives_unchanged() {
    let scene = Scene::new();
    let (pod, bystander) = (scene.pod.clone(), scene.lab.pod());
    let fresh = "fresh.corp.example.com";
    for name in [fresh, "hole.example.com", "watched.example.com"] {
        scene.lab.dns.set(name, &OTHER.both());
    }
    // Cluster DNS is selected too, as it is by a route with no `from`.
    let selected = from(&[&pod, &scene.cluster_dns.pod]);
    let scene = scene.start(&[
        &format!("{}, address: virtual, {selected}", corp_route()),
        "match: hole.example.com, via: direct",
        "match: watched.example.com, via: tunnel, address: virtual, mode: observe",
    ]);

    for (name, server) in [(GIT, PRIVATE), (fresh, OTHER)] {
        let virtual_ips = scene.stub().resolve(name);
        assert_in_pools(&virtual_ips, DEFAULT_POOLS);
        // Had byway answered cluster DNS's own query, the stand-in would be its own target.
        assert_through(&scene.exit, &pod, &virtual_ips, server);
        for family in Family::BOTH {
            assert!(!scene.trace(&pod, family, &Question::new(name, A)).0);
            let (arrived, reply) = scene.trace(&bystander, family, &Question::new(name, A));
            assert!(arrived, "byway answered a bystander for {name}");
            assert_eq!(addresses_in(&reply), [server.of(V4)].into());
        }
    }

    let unseen = "unseen.corp.example.com";
    scene.lab.dns.set(unseen, &OTHER.both());
    assert_eq!(stub(&bystander).resolve(unseen), set(OTHER));
    assert!(scene.lab.dns.queries_for(unseen) <= 6, "the query looped");
    assert!(scene.byway.names().iter().all(|row| row.name != unseen));

    for name in [
        UNROUTED,
        WEB,
        "hole.example.com",
        "watched.example.com",
        "Sub.GIT.example.com",
    ] {
        scene.assert_passes(name);
    }
    let with_edns = Question::new("wWw.Example.ORG", AAAA).with_edns(4096);
    assert!(scene.trace(&pod, V4, &with_edns).0);
    let over_tcp = bystander.run(&format!("dig -r +tcp +short {GIT}"));
    assert_eq!(over_tcp.trim(), PRIVATE.v4.to_string());
    scene.assert_no_leak();
}

#[test]
fn any_resolver_address_will_do_for_a_routed_pod() {
    any_resolver_address_will_do(Routed);
}

#[test]
fn any_resolver_address_will_do_for_a_bridged_pod() {
    any_resolver_address_will_do(Bridged);
}

fn any_resolver_address_will_do(network: PodNetwork) {
    let scene = Scene::with(network, ClusterDns::start);
    let _cache = node_local_cache(&scene.lab);
    scene.lab.dns.set("*.corp.example.com", &OTHER.both());
    let scene = scene.start(&[&format!("{}, address: virtual", corp_route())]);
    let resolvers = [
        ClusterDns::address(V4),
        ClusterDns::address(V6),
        (NODE_LOCAL, 53).into(),
        scene.cluster_dns.pod.address.at(V4, 53),
        scene.cluster_dns.pod.address.at(V6, 53),
        scene.lab.dns.address,
    ];
    for (number, resolver) in resolvers.into_iter().enumerate() {
        let stub = Stub::new(&scene.pod, resolver);
        for (name, server) in [
            (GIT, PRIVATE),
            (&format!("n{number}.corp.example.com"), OTHER),
        ] {
            let found = stub.resolve(name);
            assert_in_pools(&found, DEFAULT_POOLS);
            assert_through(&scene.exit, &scene.pod, &found, server);
        }
        assert_eq!(stub.resolve(UNROUTED), set(PUBLIC), "from {resolver}");
    }
    scene.assert_no_leak();
}

#[test]
fn explain_says_when_a_pod_serves_dns() {
    let scene = Scene::new().start(&[&corp_route()]);
    assert_eq!(scene.stub().resolve(UNROUTED), set(PUBLIC));
    for (pod, serves_dns) in [(&scene.pod, false), (&scene.cluster_dns.pod, true)] {
        let mut explain = scene.byway.command("explain");
        explain.args([pod.address.v4.to_string(), format!("{GIT}:{PORT}")]);
        assert_eq!(
            run(&mut explain, "").contains("this pod serves DNS"),
            serves_dns
        );
    }
}

//! Wildcards, `except`, and the search lists that they must not swallow.

use crate::scene::*;

#[test]
fn the_most_specific_name_wins_and_except_falls_to_the_next_route() {
    let scene = Scene::new();
    let spare = scene.lab.exit(Ethernet, "exit1");
    let routed = [
        ("a.corp.example.com", &scene.exit),
        ("a.b.c.d.corp.example.com", &scene.exit),
        ("lab.corp.example.com", &scene.exit),
        ("a.lab.corp.example.com", &spare),
        ("exact.lab.corp.example.com", &scene.exit),
        ("excepted.lab.corp.example.com", &scene.exit),
    ];
    let mut servers = Vec::new();
    for ((name, exit), host) in routed.iter().zip(20..) {
        scene.lab.dns.set(name, &PRIVATE.sibling(host).both());
        servers.push(Server::start(&exit.servers, PRIVATE.sibling(host), PORT));
    }
    let _byway = scene.lab.agent_with(
        &config(&[
            &format!(
                r#"name: corp, match: {CORP}, via: tunnel,
                   except: [www.corp.example.com, "*.open.corp.example.com"]"#
            ),
            r#"match: "*.lab.corp.example.com", except: excepted.lab.corp.example.com, via: spare"#,
            "match: exact.lab.corp.example.com, via: tunnel",
        ]),
        &["--resolver", &ClusterDns::address(V4).to_string()],
    );

    for ((name, exit), host) in routed.iter().zip(20..) {
        scene.assert_routed(name, PRIVATE.sibling(host), exit);
    }
    for name in [
        "corp.example.com",
        "acorp.example.com",
        "a.corp.example.com.example.org",
        "www.corp.example.com",
        "a.open.corp.example.com",
    ] {
        scene.lab.dns.set(name, &PUBLIC.both());
        scene.assert_passes(name);
    }
    assert_direct(&scene.pod, &set(PUBLIC), PORT);
    scene.assert_no_leak();
}

#[test]
fn a_bare_star_takes_every_outside_name_and_nothing_else() {
    let scene = Scene::new().start(&[&format!(r#"match: "*", except: {UNROUTED}, via: tunnel"#)]);
    scene.lab.dns.set("anything.test", &OTHER.both());
    for client in Client::ALL {
        assert_eq!(client.lookup(&scene.pod, "anything.test"), set(OTHER));
        assert_eq!(client.lookup(&scene.pod, "web"), set(WEB_ADDRESS));
        assert_eq!(client.lookup(&scene.pod, "web.default"), set(WEB_ADDRESS));
        assert_eq!(client.lookup(&scene.pod, "a.many").len(), 1, "{client:?}");
    }
    scene.assert_routed("anything.test", OTHER, &scene.exit);
    scene.assert_routed(GIT, PRIVATE, &scene.exit);
    for name in [
        WEB,
        "cluster.local",
        "anything.test.cluster.local",
        "single",
        UNROUTED,
    ] {
        scene.assert_passes(name);
    }
    assert_direct(&scene.pod, &set(PUBLIC), PORT);
    scene.assert_no_leak();
}

#[test]
fn a_wildcard_over_the_search_domain_swallows_no_other_name() {
    let scene = Scene::new();
    let pod = scene.pod.clone();
    pod.set_resolv_conf(&pod_resolv_conf(&format!("{SEARCH} corp.example.com")));
    // The kubelet takes the pods' extra search domains from here, and so does the agent.
    let on_node = format!("search corp.example.com\nnameserver {}\n", RESOLVER.v4);
    scene.lab.node.set_resolv_conf(&on_node);
    scene.lab.dns.set("wiki.corp.example.com", &OTHER.both());
    // With `to`, every name under the wildcard would have an answer.
    let mut scene = scene.start(&[&format!("match: {CORP}, to: {}, via: tunnel", PRIVATE.v4)]);

    for client in Client::ALL {
        assert_eq!(client.lookup(&pod, UNROUTED), set(PUBLIC), "{client:?}");
        let mut wiki = client.lookup(&pod, "wiki");
        wiki.retain(IpAddr::is_ipv4);
        assert_through(&scene.exit, &pod, &wiki, PRIVATE);
    }

    scene.byway.kill();
    for (client, number) in Client::ALL.into_iter().zip(0..) {
        let name = format!("new{number}.example.org");
        scene.lab.dns.set(&name, &PUBLIC.both());
        assert_eq!(client.lookup(&pod, &name), set(PUBLIC), "{client:?}");
    }
    scene.assert_no_leak();
}

#[test]
fn autopath_cannot_answer_for_a_routed_name() {
    let scene = Scene::with(Routed, ClusterDns::with_autopath);
    scene.lab.dns.set("*.corp.example.com", &OTHER.both());
    let scene = scene.start(&[&format!("{}, address: virtual", corp_route())]);
    let expanded = |name| format!("{name}.default.svc.cluster.local");
    assert_eq!(scene.stub().resolve(&expanded(UNROUTED)), set(PUBLIC));
    assert_eq!(scene.stub().code(&expanded(GIT)), NXDomain);

    for (client, number) in Client::ALL.into_iter().zip(0..) {
        for (name, server) in [
            (GIT, PRIVATE),
            (&format!("n{number}.corp.example.com"), OTHER),
        ] {
            let found = client.lookup(&scene.pod, name);
            assert_in_pools(&found, DEFAULT_POOLS);
            assert_through(&scene.exit, &scene.pod, &found, server);
        }
        assert_eq!(client.lookup(&scene.pod, "web"), set(WEB_ADDRESS));
    }
    scene.assert_no_leak();
}

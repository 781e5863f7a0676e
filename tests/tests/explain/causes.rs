//! From the kernel's maps.

use crate::asking::*;

#[test]
fn it_tells_the_whole_way_also_with_the_agent_stopped() {
    let mut scene = scene().start(&config(&[
        &format!("name: git, match: {NAME}, ports: {PORT}, via: [spare, tunnel]"),
        "name: wide, match: 100.64.0.0/24, via: tunnel",
        "name: standing-in, match: v.example.com, address: virtual, to: '100.64.0.7:80', via: tunnel",
    ]));
    let seen = scene.connect(V4, Tcp).seen;
    for is_running in [true, false] {
        // The port is taken from the route.
        let said = explain(&scene, NAME);
        said.is(
            "carried",
            "routed",
            "git.example.com:80/tcp: carried through exit tunnel",
        )
        .says("100.64.0.7,fd7a:115c:a1e0::7 (answered by byway)")
        .says("routes.yaml, line 5), by git.example.com")
        .says("routes.yaml, line 6): a name beats a CIDR")
        .says("spare (exit1): down: interface exit1 does not exist")
        .says(&format!(
            "{}, which sees {} as the source",
            seen.to,
            seen.from.ip()
        ));
        assert_eq!(said.json["route"]["id"], "routes.yaml/git");
        assert_eq!(said.json["losers"][0]["cause"], "outranked");
        assert_eq!(said.text.contains("the agent is not running"), !is_running);

        let said = explain(&scene, "v.example.com:5000");
        said.is("carried", "routed", "with a virtual IP")
            .says("100.64.0.7:80, which sees");
        let virtual_ip = said.json["address"].as_str().unwrap();
        explain(&scene, &format!("{virtual_ip}:1/udp")).is(
            "carried",
            "routed",
            "routes.yaml/standing-in",
        );
        if is_running {
            scene.byway.kill();
        }
    }
    scene.exit.delete();
    explain(&scene, NAME).is("refused", "exit_down", "its device is down, or has gone");
    assert_refuses_tcp(&scene);
}

#[track_caller]
fn assert_refuses_tcp(scene: &Scene) {
    assert_refused(scene.pod.connect(Tcp, PRIVATE.at(V4, PORT)));
}

#[test]
fn it_names_why_a_connection_goes_direct() {
    let route = |fields: &str| config(&[&format!("match: www.example.com, {fields}")]);
    let scene = scene();
    scene.lab.dns.set("www.example.com", &PUBLIC.both());
    let scene = scene.start(&private_route("via: tunnel"));
    let goes_direct = |cause, words| {
        explain(&scene, "www.example.com:80").is("direct", cause, words);
        direct(&scene.pod, Tcp, PUBLIC.at(V4, PORT));
    };
    goes_direct("no_route", "no route matches");
    for (fields, cause, words) in [
        (
            "via: tunnel, from: {cidrs: 10.244.9.0/24}",
            "pod_not_selected",
            "its address is outside `cidrs: [10.244.9.0/24]`",
        ),
        (
            "via: tunnel, ports: [22, 80/udp]",
            "port_not_listed",
            "port 80/tcp is not listed in `ports: [22, 80/udp]`",
        ),
        (
            "via: tunnel, except: 198.51.100.0/24",
            "excepted",
            "`except: [198.51.100.0/24]` takes it out",
        ),
        ("via: tunnel, mode: observe", "observed", "it would win"),
        ("via: direct", "direct_route", "`via: direct`"),
        (
            "via: spare, onFailure: direct",
            "exit_down",
            "goes direct: the route's exit is down",
        ),
    ] {
        scene.byway.apply(&route(fields));
        goes_direct(cause, words);
    }
    scene
        .byway
        .apply(&config(&[&format!("match: {EVERYTHING}, via: tunnel")]));
    explain(&scene, &NODE.v4.to_string()).is("direct", "never_captured", "never captures");
    let of_host = ask(|| scene.byway.command("explain"), "host www.example.com:80");
    of_host.is("direct", "pod_not_selected", "`from.host` is not set");
}

#[test]
fn it_names_why_a_connection_is_refused() {
    let scene = scene().flags(&["--max-flows", "4"]);
    scene.lab.dns.break_name("broken.example.com");
    scene
        .lab
        .dns
        .set("new.corp.example.com", &PRIVATE.sibling(9).both());
    let names = "match: [gone.example.com, broken.example.com, '*.corp.example.com'], via: tunnel";
    let routes = |fields: &str| config(&[names, &format!("match: {NAME}, {fields}")]);
    let scene = scene.start(&routes("via: spare"));
    explain(&scene, "git.example.com:80").is(
        "refused",
        "exit_down",
        "interface exit1 does not exist",
    );
    assert_refuses_tcp(&scene);
    for (name, words) in [
        ("gone.example.com", "DNS has no such name"),
        ("gone.corp.example.com", "DNS has no such name"),
        ("broken.example.com", "Server Failure"),
        ("unrouted.example.org", "no route takes it"),
    ] {
        explain(&scene, name)
            .is("refused", "name_unresolved", "the name is unresolved")
            .says(words);
    }
    explain(&scene, "new.corp.example.com").is(
        "carried",
        "routed",
        "no pod has asked for this name yet",
    );
    assert!(
        scene
            .byway
            .names()
            .iter()
            .all(|it| it.name != "new.corp.example.com")
    );

    scene.byway.apply(&routes("via: tunnel"));
    let _first = scene.connect(V4, Tcp);
    explain(&scene, "git.example.com:80").is("carried", "routed", "up, and used");
    let _more = [scene.connect(V4, Tcp), scene.connect(V4, Tcp)];
    explain(&scene, "git.example.com:80").is("refused", "share_used", "has its share");
    assert_refuses_tcp(&scene);
    let other = scene.another_pod();
    let _last = through(&scene.exit, &other, Tcp, PRIVATE.at(V4, PORT));
    explain(&scene, "git.example.com:80").is("refused", "table_full", "the flow table is full");
    assert_refuses_tcp(&scene);

    for (arguments, code, words) in [
        (
            "10.244.9.9 a.example",
            1,
            "no pod on this node has the address",
        ),
        ("web/gone a.example", 1, "no pod web/gone is known"),
        ("web a.example", 2, "give NAMESPACE/POD"),
        ("host https://a.example", 2, "write the host name alone"),
    ] {
        assert_eq!(
            ask(|| scene.byway.command("explain"), arguments)
                .says(words)
                .code,
            Some(code)
        );
    }
}

#[test]
fn it_names_what_stops_a_connection_that_no_route_takes() {
    let scene = scene();
    let node = scene.lab.node.clone();
    node.ip(&format!("route add {} dev exit0", PRIVATE_NET.v4));
    let scene = scene.start(&format!(
        "{}exits: {{tunnel: {{interface: exit0, exclusive: true}}}}
routes: {{match: [{NAME}, inside.example.com], from: {{cidrs: 10.244.9.0/24}}, via: tunnel}}",
        cluster()
    ));
    explain(&scene, NAME).is(
        "refused",
        "pod_not_selected",
        "into exit tunnel, which is exclusive",
    );
    assert_refuses_tcp(&scene);
    ask(|| scene.byway.command("explain"), &format!("host {NAME}")).is(
        "direct",
        "pod_not_selected",
        "goes direct",
    );
    explain(&scene, "inside.example.com").is(
        "refused",
        "pod_not_selected",
        "cluster DNS does not resolve the name",
    );

    for (family, address) in Family::BOTH.into_iter().zip(PUBLIC.both()) {
        let arguments = format!("{} {address}", scene.pod.address.of(family));
        let said = || ask(|| scene.byway.command("explain"), &arguments);
        said().is("direct", "no_route", "no route matches");
        node.ip(&format!("route add unreachable {address}"));
        said().is("refused", "no_route", "the node has no route of its own");
        assert!(scene.pod.connect(Tcp, PUBLIC.at(family, PORT)).is_err());
    }
}

#[test]
fn it_tells_of_what_the_firewall_has_lately_blocked() {
    let scene = scene().start(&private_route("via: tunnel"));
    firewall(&scene.lab.node, "forward", PRIVATE, "tcp dport 81 drop");
    let _retrying = knock(&scene.pod, Tcp, PRIVATE.at(V4, 81));
    wait_until("the denial is shown", || {
        explain(&scene, "git.example.com:81").json["last_failure"]["reason"] == "firewall"
    });
    explain(&scene, "git.example.com:81").is(
        "carried",
        "routed",
        "allow TCP port 81 to 100.64.0.7 in the pod's NetworkPolicy",
    );
    for other in [
        "git.example.com:80",
        "git.example.com:81/udp",
        "100.64.0.8:81",
    ] {
        assert!(
            explain(&scene, other).json["last_failure"].is_null(),
            "{other}"
        );
    }
}

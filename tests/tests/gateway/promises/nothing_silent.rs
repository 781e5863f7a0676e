//! Every drop has a counted reason, and the agent is ready only when it captures.
//!
//! Most reasons are checked beside the behaviour that causes them.

use crate::support::{packet::Packet, *};

#[test]
fn each_refused_packet_is_counted_once_under_its_reason() {
    let scene = Scene::new(Routed, Ethernet).start(&private_route("via: spare"));
    for family in Family::BOTH {
        for _ in 0..5 {
            assert_refused(scene.pod.connect(Udp, PRIVATE.at(family, PORT)));
        }
    }
    let mut drops = scene.byway.status().drops;
    drops.retain(|_, count| *count > 0);
    assert_eq!(drops, [("exit_down".to_owned(), 10)].into());
    assert_eq!(scene.byway.routes()[0].refused, 10);
}

#[test]
fn a_truncated_packet_is_counted_and_goes_nowhere() {
    let scene = Scene::running(Ethernet);
    let arrived = arrivals(&scene.exit.router, PRIVATE, "");
    for family in Family::BOTH {
        let mut packet = Packet::udp(
            scene.pod.address.at(family, 5000),
            PRIVATE.at(family, PORT),
            b"",
        );
        packet.0.truncate(packet.0.len() - 6);
        if family == V6 {
            // The payload length.
            packet.0[5] = 2;
        }
        packet.send_from(&scene.pod);
    }
    wait_until("both are counted", || scene.byway.drops("malformed") == 2);
    assert_eq!(arrived.packets(), 0);
    scene.assert_no_leak();
}

#[test]
fn debug_logging_names_new_flows_and_drops() {
    let scene = Scene::new(Routed, Ethernet).flags(&["--log", "debug"]);
    let refused = PRIVATE.sibling(99);
    let scene = scene.start(&config(&[
        &format!("match: {PRIVATE_RANGES}, via: tunnel"),
        &format!("match: {}, via: spare", refused.v4),
    ]));
    let from_the_start = scene.byway.log().len();
    scene.connect(V4, Tcp);
    assert_refused(scene.pod.connect(Tcp, refused.at(V4, PORT)));
    for expected in [&PRIVATE.v4.to_string(), "exit_down"] {
        wait_until(&format!("the log mentions {expected}"), || {
            scene.byway.log()[from_the_start..].contains(expected)
        });
    }
}

#[test]
fn status_is_ready_only_while_an_agent_runs() {
    let assert_not_ready = |scene: &Scene| {
        let status = scene.byway.status();
        assert!(!status.running && !status.ready, "{status:?}");
        assert_eq!(
            scene
                .byway
                .command("status")
                .output()
                .unwrap()
                .status
                .code(),
            Some(1)
        );
    };
    let scene = Scene::new(Bridged, WireGuard);
    assert_not_ready(&scene);

    let mut scene = scene.start(&private_route("via: tunnel"));
    let status = scene.byway.status();
    assert!(
        status.running && status.ready && status.blockers.is_empty(),
        "{status:?}"
    );
    let role_of = |name: &str| {
        let found = status.interfaces.iter().find(|it| it.name == name);
        found.map(|it| it.role.as_str())
    };
    assert_eq!(
        ["pod2", "eth0", "exit0"].map(role_of),
        ["pod", "uplink", "exit"].map(Some)
    );

    scene.byway.kill();
    let status = scene.byway.status();
    assert!(status.is_blocked_by("agent_stopped", ""), "{status:?}");
    assert_not_ready(&scene);
}

#[test]
fn an_agent_that_captures_nothing_is_not_ready() {
    let mut scene = Scene::new(Routed, Ethernet);
    scene
        .byway
        .write_config(&config(&["match: git.example.com, via: tunnel"]));
    scene.lab.dns.set_failing(true);
    let agent = scene.byway.spawn_agent();
    wait_until("a problem names the name that does not resolve", || {
        let status = scene.byway.status();
        assert!(!status.ready, "{status:?}");
        status.has_code("name_unresolved")
    });

    scene.lab.dns.set("git.example.com", &PRIVATE.both());
    scene.lab.dns.set_failing(false);
    scene.byway.adopt(agent);
    scene.assert_carries(&scene.pod);
}

#[test]
fn an_agent_that_cannot_attach_names_the_blocker_until_it_can() {
    let mut scene = Scene::new(Routed, Ethernet).flags(&["--attach", "tc"]);
    // An ingress qdisc takes the place of clsact, and has no egress hook.
    scene.lab.node.run("tc qdisc add dev eth0 ingress");
    scene.byway.write_config(&private_route("via: tunnel"));
    let agent = scene.byway.spawn_agent();
    wait_until("a blocker names the uplink", || {
        let status = scene.byway.status();
        assert!(!status.ready, "{status:?}");
        status.is_blocked_by("hook_failed", "eth0")
    });

    scene.lab.node.run("tc qdisc delete dev eth0 ingress");
    scene.byway.adopt(agent);
    scene.assert_carries(&scene.pod);
    scene.assert_no_leak();
}

#[test]
fn an_agent_with_no_bpffs_says_so_and_fails() {
    let mut scene = Scene::new(Routed, Ethernet);
    scene.byway.pin_dir = scene.lab.dir().join("plain-folder");
    scene.byway.write_config(&private_route("via: tunnel"));
    let mut agent = scene.byway.spawn_agent();
    let status = wait_for("the agent gives up", || agent.exit_status());
    assert_eq!(status.code(), Some(1));
    assert!(
        agent.log().contains("mount"),
        "it names the fix: {}",
        agent.log()
    );
}

#[test]
fn a_segment_of_an_ended_flow_is_counted_as_flow_gone() {
    let scene = Scene::running(Ethernet);
    let open = Family::BOTH.map(|family| scene.connect(family, Tcp));
    // The pod misses the reset that ends its flows, and so sends on.
    firewall(&scene.pod, "input", scene.pod.address, "tcp flags rst drop");
    let other = format!("match: {}, via: tunnel", list(PUBLIC));
    scene.byway.apply(&config(&[&other]));
    wait_until("the flows are ended", || scene.byway.flows().is_empty());
    scene.pod.nft("delete table inet firewall");
    let before = scene.byway.drops("flow_gone");

    for connection in &open {
        assert_refused(connection.echo(1));
    }
    assert_eq!(scene.byway.drops("flow_gone"), before + 2);
    scene.assert_no_leak();
}

#[test]
fn what_no_route_takes_on_a_node_with_no_default_route_is_counted_as_no_route() {
    let scene = Scene::new(Routed, WireGuard);
    remove_default_routes(&scene.lab.node);
    let scene = scene.start(&private_route(&format!("ports: {PORT}, via: tunnel")));
    scene.connect_all();
    let before = scene.byway.drops("no_route");

    let arrived = arrivals(&scene.exit.router, PRIVATE, "th dport 81");
    for family in Family::BOTH {
        let error = scene.pod.connect(Tcp, PRIVATE.at(family, 81)).unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::NetworkUnreachable);
    }
    // TCP tries again if the error comes while it is still sending.
    assert!(scene.byway.drops("no_route") >= before + 2);
    assert_eq!(arrived.packets(), 0);
    scene.assert_no_leak();
}

#[test]
fn the_virtual_ip_for_a_default_route_causes_no_drop_itself() {
    let scene = Scene::new(Routed, WireGuard);
    remove_default_routes(&scene.lab.node);
    let scene = scene.start(&private_route("via: tunnel"));
    scene.connect_all();
    assert_eq!(scene.byway.drops("no_route"), 0);
}

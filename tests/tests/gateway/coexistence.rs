//! byway beside what else is on a node. Every lab's node also has a masquerade rule.

mod bandwidth;

use std::io::ErrorKind;

use crate::support::{snapshot::Snapshot, *};

/// Pods, the node itself and a Service all lead through the exit, and the rest goes its own way.
fn assert_every_sender_is_carried(scene: &Scene) {
    add_service(&scene.lab.node, PRIVATE);
    scene.assert_carries(&scene.pod);
    scene.assert_carries(&scene.lab.node);
    for family in Family::BOTH {
        for to in [PRIVATE, SERVICE] {
            let connection = through(&scene.exit, &scene.pod, Tcp, to.at(family, PORT));
            connection.echo(300_000).unwrap();
        }
    }
    scene.assert_no_leak();
}

fn for_pods_and_host() -> String {
    private_route("via: tunnel, from: {host: true}")
}

#[test]
fn strict_rp_filter_is_loosened_on_the_exit_alone() {
    for (network, kind) in [(Routed, WireGuard), (Bridged, Ethernet)] {
        let scene = Scene::new(network, kind);
        scene.lab.node.sysctl("ipv4/conf/all/rp_filter", "1");
        let before = Snapshot::of_sysctls(&scene.lab.node);
        let scene = scene.start(&for_pods_and_host());
        assert_every_sender_is_carried(&scene);
        scene.assert_internet_works();
        assert_eq!(
            Snapshot::of_sysctls(&scene.lab.node).changes_since(&before),
            [
                "- /proc/sys/net/ipv4/conf/exit0/rp_filter = 0",
                "+ /proc/sys/net/ipv4/conf/exit0/rp_filter = 2"
            ]
        );
    }
}

#[test]
fn otherwise_no_sysctl_changes() {
    let scene = Scene::new(Routed, WireGuard);
    let before = Snapshot::of_sysctls(&scene.lab.node);
    let scene = scene.start(&for_pods_and_host());
    assert_every_sender_is_carried(&scene);
    assert_eq!(
        Snapshot::of_sysctls(&scene.lab.node).changes_since(&before),
        [""; 0]
    );
}

#[test]
fn a_rule_that_drops_invalid_packets_does_no_harm() {
    for network in [Routed, Bridged] {
        let scene = Scene::new(network, WireGuard);
        scene.lab.node.nft(
            "table inet strict {
                chain forward { type filter hook forward priority filter; ct state invalid drop; }
                chain input { type filter hook input priority filter; ct state invalid drop; }
                chain output { type filter hook output priority filter; ct state invalid drop; }
            }",
        );
        let scene = scene.start(&for_pods_and_host());
        assert_every_sender_is_carried(&scene);
        scene.assert_internet_works();
    }
}

#[test]
fn the_nodes_own_route_and_masquerade_into_the_tunnel_do_no_harm() {
    let scene = Scene::new(Routed, WireGuard);
    let (node, DualNet { v4, v6 }) = (&scene.lab.node, PRIVATE_NET);
    node.ip(&format!(
        "route add {v4} dev exit0\nroute add {v6} dev exit0"
    ));
    node.nft("add rule inet masquerading postrouting oifname exit0 masquerade");
    let scene = scene.start(&private_route("via: tunnel"));
    assert_every_sender_is_carried(&scene);
    for connection in scene.connect_all() {
        assert_eq!(scene.flow_of(&connection).path, "fast");
    }
}

#[test]
fn a_node_that_does_not_masquerade_works() {
    let scene = Scene::new(Routed, WireGuard);
    scene.lab.node.nft("flush ruleset");
    assert_every_sender_is_carried(&scene.start(&for_pods_and_host()));
}

#[test]
fn a_node_with_no_default_route_works() {
    for network in [Routed, Bridged] {
        let scene = Scene::new(network, WireGuard);
        remove_default_routes(&scene.lab.node);
        let scene = scene.start(&private_route("via: tunnel"));
        scene.assert_carries(&scene.pod);
        for (family, connection) in [V4, V4, V6, V6].into_iter().zip(scene.connect_all()) {
            assert_eq!(scene.flow_of(&connection).path, "fast");
            for sender in [&scene.pod, &scene.lab.node] {
                let error = sender.connect(Tcp, PUBLIC.at(family, PORT)).unwrap_err();
                assert_eq!(
                    error.kind(),
                    ErrorKind::NetworkUnreachable,
                    "as without byway"
                );
            }
        }
    }
}

#[test]
fn the_default_route_may_go_and_come_back() {
    let scene = Scene::running(WireGuard);
    remove_default_routes(&scene.lab.node);
    for family in Family::BOTH {
        wait_until("pods get through again", || {
            scene.pod.connect(Tcp, PRIVATE.at(family, PORT)).is_ok()
        });
    }
    scene.lab.node.route_by_default(INTERNET);
    scene.assert_internet_works();
    scene.assert_carries(&scene.another_pod());
    scene.assert_no_leak();
}

#[test]
fn a_burst_of_connections_leaves_few_conntrack_entries() {
    const CONNECTIONS: usize = 200;
    let scene = Scene::running(Ethernet);
    let start = std::time::Instant::now();
    for _ in 0..CONNECTIONS {
        scene.connect(V4, Tcp);
    }
    // An admission lasts a good part of a second, however slow this machine is.
    let admissions = 2 + start.elapsed().as_millis() / 200;
    let entries = scene
        .lab
        .node
        .run(&format!("conntrack -L -d {}", PRIVATE.v4));
    let count = entries.lines().count() as u128;
    assert!((1..=admissions).contains(&count), "{entries}");
}

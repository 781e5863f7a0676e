//! A node whose firewall drops unknown INPUT, as a Calico host endpoint does.

use byway_tests::{
    lab::{
        Counter, ExitKind, Family, Server, Transport,
        addresses::{POD_NET, PRIVATE},
        wait_until,
    },
    proxies::API,
};

use crate::scene::{Scene, config};

const FIX: &str =
    "accept TCP from 169.254.183.0/24 and fe80::b7:0/120 on the interface byway-relay";

fn drop_unknown_input(scene: &Scene) {
    scene.lab.node.nft(&format!(
        "table inet host {{
            chain input {{
                type filter hook input priority filter; policy drop
                iif lo accept
                ct state invalid drop
                ct state established,related accept
                meta l4proto ipv6-icmp accept
                ip saddr {} accept
                ip6 saddr {} accept
            }}
        }}",
        POD_NET.v4, POD_NET.v6
    ));
}

/// Does as [`FIX`] says, for one family.
fn admit(scene: &Scene, family: Family) {
    let source = match family {
        Family::V4 => "ip saddr 169.254.183.0/24",
        Family::V6 => "ip6 saddr fe80::b7:0/120",
    };
    let rule = format!("iifname byway-relay {source} meta l4proto tcp accept");
    (scene.lab.node).nft(&format!("add rule inet host input {rule}"));
}

/// Waits for more checks than it takes to mark an exit down.
fn wait_for_checks(scene: &Scene) {
    let syns = "iifname byway-relay meta nfproto ipv4 tcp flags syn";
    let checks = Counter::new(&scene.lab.node, syns);
    wait_until("the way in has been checked", || checks.packets() > 4);
}

fn arrives_at(scene: &Scene, family: Family) -> String {
    let connection = scene.pod.connect(Transport::Tcp, PRIVATE.at(family, 443));
    connection.map_or_else(|error| error.to_string(), |it| it.seen.host)
}

/// The route has a tunnel after the proxy.
fn with_backup(test: impl FnOnce(&Scene)) {
    let mut scene = Scene::new();
    let tunnel = scene.lab.exit(ExitKind::Ethernet, "tunnel");
    let _servers = [&scene.site.host, &tunnel.servers].map(|it| Server::start(it, PRIVATE, 443));
    let _socks = scene.site.microsocks(None);
    scene.lab.dns.set(API, &PRIVATE.both());
    let url = scene.site.socks_url();
    let exits = format!("corp: {{proxy: '{url}'}}, tunnel: {{interface: tunnel}}");
    scene.start(&config(&exits, "corp, tunnel"));
    test(&scene);
    scene.lab.assert_no_leak();
}

fn explain(scene: &Scene, family: Family) -> String {
    let source = scene.pod.address.of(family).to_string();
    let mut explain = scene.byway.command("explain");
    let output = explain.args([source, format!("{API}:443")]).output();
    String::from_utf8(output.unwrap().stdout).unwrap()
}

#[test]
fn the_proxy_is_down_with_the_fix_until_the_firewall_admits_the_relay() {
    with_backup(|scene| {
        drop_unknown_input(scene);
        scene.byway.wait_for_code_with("relay_blocked", "is down");
        for text in [
            scene.text("status"),
            scene.text("doctor"),
            explain(scene, Family::V4),
        ] {
            assert!(text.contains(FIX), "{text}");
        }
        for family in Family::BOTH {
            assert_eq!(arrives_at(scene, family), "behind-tunnel");
            admit(scene, family);
        }
        scene.wait_for_no_problem();
        for family in Family::BOTH {
            wait_until("the proxy is used", || arrives_at(scene, family) == "site1");
        }
    });
}

#[test]
fn a_firewall_that_drops_one_family_leaves_the_proxy_the_other() {
    with_backup(|scene| {
        drop_unknown_input(scene);
        admit(scene, Family::V4);
        scene.byway.wait_for_code_with(
            "relay_blocked",
            "`corp`: the node's firewall drops the IPv6",
        );
        assert_eq!(arrives_at(scene, Family::V6), "behind-tunnel");
        wait_until("the proxy is used", || {
            arrives_at(scene, Family::V4) == "site1"
        });
        let text = explain(scene, Family::V6);
        assert!(text.contains("accept TCP from fe80::b7:0/120"), "{text}");
    });
}

#[test]
fn the_check_is_neither_a_warning_nor_a_drop_on_a_sound_node() {
    with_backup(|scene| {
        wait_for_checks(scene);
        let status = scene.byway.status();
        assert!(status.problems.is_empty(), "{status:?}");
        assert_eq!(status.drops.values().sum::<u64>(), 0, "{status:?}");
        assert!(!scene.byway.log().contains("firewall"));
    });
}

#[test]
fn a_family_that_no_pod_has_may_be_dropped() {
    let mut scene = Scene::new();
    let (pod, node) = (&scene.pod, &scene.lab.node);
    node.ip(&format!("route delete {}", pod.address.v6));
    pod.ip(&format!("address delete {}/64 dev eth0", pod.address.v6));
    drop_unknown_input(&scene);
    admit(&scene, Family::V4);
    let _server = Server::start(&scene.site.host, PRIVATE, 443);
    let _socks = scene.site.microsocks(None);
    let exit = format!("corp: {{proxy: '{}'}}", scene.site.socks_url());
    scene.byway.write_config(&config(&exit, "corp"));
    scene.byway.start();
    wait_for_checks(&scene);
    assert_eq!(arrives_at(&scene, Family::V4), "site1");
    assert!(!scene.byway.log().contains("firewall"));
}

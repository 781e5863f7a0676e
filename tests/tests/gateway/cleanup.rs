//! `cleanup` leaves the node as it was.

use crate::support::{snapshot::Snapshot, *};

/// Runs the agent twice with traffic, cleans up, and returns what had changed meanwhile.
fn run_and_clean_up(scene: Scene) -> (Scene, String) {
    let before = Snapshot::of_node(&scene);
    let mut scene = scene.start(&private_route("via: tunnel, from: {host: true}"));
    scene.assert_carries(&scene.pod);
    // What the first agent changed, the second must still know how to undo.
    scene.byway.kill();
    scene.byway.start();
    scene.assert_carries(&scene.pod);
    scene.byway.stop();
    let meanwhile = Snapshot::of_node(&scene).changes_since(&before).join("\n");

    scene.byway.cleanup();
    assert_eq!(Snapshot::of_node(&scene).changes_since(&before), [""; 0]);
    (scene, meanwhile)
}

#[track_caller]
fn assert_mentions(changes: &str, facts: &[&str]) {
    for fact in facts {
        assert!(changes.contains(fact), "no {fact} in:\n{changes}");
    }
}

#[test]
fn after_tcx() {
    let (scene, meanwhile) =
        run_and_clean_up(Scene::new(Routed, WireGuard).flags(&["--attach", "tcx"]));
    assert_mentions(
        &meanwhile,
        &[
            "tcx eth0 Egress",
            "tcx pod2 Ingress",
            "bpffs/byway",
            "/state/",
        ],
    );
    scene.assert_internet_works();
    scene.assert_no_leak();
    knock(&scene.pod, Udp, PRIVATE.at(V4, PORT));
    wait_until("nothing is captured any more", || scene.lab.leaked() == 1);
}

#[test]
fn after_classic_tc_beside_another_tools_qdisc_and_filter() {
    let scene = Scene::new(Bridged, Ethernet).flags(&["--attach", "tc"]);
    for line in [
        "tc qdisc add dev eth0 clsact",
        "tc qdisc add dev exit0 clsact",
        "tc filter add dev eth0 egress pref 9 u32 match u32 0 0 flowid 1:1",
    ] {
        scene.lab.node.run(line);
    }
    let (_, meanwhile) = run_and_clean_up(scene);
    assert_mentions(
        &meanwhile,
        &["clsact ffff: dev pod2", "tc filter show dev eth0 egress"],
    );
}

#[test]
fn after_a_node_with_no_default_route_and_strict_rp_filter() {
    let scene = Scene::new(Routed, WireGuard);
    remove_default_routes(&scene.lab.node);
    scene.lab.node.sysctl("ipv4/conf/all/rp_filter", "1");
    scene.lab.node.sysctl("ipv4/conf/exit0/rp_filter", "1");
    let (_, meanwhile) = run_and_clean_up(scene);
    assert_mentions(
        &meanwhile,
        &["byway0", "ip -4 rule", "ip -6 rule", "exit0/rp_filter = 2"],
    );
}

#[test]
fn is_refused_while_an_agent_runs() {
    let scene = Scene::running(Ethernet);
    let output = scene.byway.command("cleanup").output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("agent"),
        "{output:?}"
    );
    assert!(scene.byway.is_ready());
    scene.assert_carries(&scene.pod);
}

#[test]
fn changes_nothing_on_a_clean_node_and_allows_a_fresh_start() {
    let scene = Scene::new(Routed, Ethernet);
    let before = Snapshot::of_node(&scene);
    scene.byway.cleanup();
    assert_eq!(Snapshot::of_node(&scene).changes_since(&before), [""; 0]);

    let (mut scene, _) = run_and_clean_up(scene);
    scene.byway.start();
    assert_eq!(scene.byway.flows().len(), 0);
    scene.assert_carries(&scene.pod);
}

#[test]
fn with_another_pin_dir_than_the_agents_it_says_so_and_removes_nothing() {
    let mut scene = Scene::running(Ethernet);
    scene.byway.stop();
    let elsewhere = scene.lab.bpffs().join("elsewhere");
    let used = std::mem::replace(&mut scene.byway.pin_dir, elsewhere);
    let output = scene.byway.command("cleanup").output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains(used.to_str().unwrap()));
    scene.byway.pin_dir = used;
    scene.assert_carries(&scene.pod);
}

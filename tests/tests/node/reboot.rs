//! Pods that start before the agent, or with none.

use std::fs;

use byway_tests::dist;
use byway_tests::lab::addresses::{NODE, PRIVATE, PUBLIC};
use byway_tests::lab::report::Status;
use byway_tests::lab::{Server, Transport};
use byway_tests::node::Node;
use byway_tests::node::boot::{PLAN, PLUGIN, eager_pod, first_connection};

use crate::scene::{AGENT_PODS, PORT, Scene};

const IMAGE: &str = concat!("localhost/byway:", env!("CARGO_PKG_VERSION"));

fn status(node: &Node) -> Status {
    let mut status = node.machine.command(byway_tests::lab::binary());
    let output = status
        .args(["status", "-o", "json"])
        .output()
        .expect("byway");
    serde_json::from_slice(&output.stdout).expect("a status")
}

#[test]
fn the_last_routes_are_in_force_before_any_pod_with_no_agent() {
    let mut scene = Scene::new(&PLAN);
    scene.node.machine.mount_bpffs();
    let _public = Server::start(&scene.lab.internet, PUBLIC, PORT);
    let (tunnel, direct) = (scene.tunnel.address.v4.to_string(), NODE.v4.to_string());
    let (private, public) = (PRIVATE.v4.to_string(), PUBLIC.v4.to_string());
    scene
        .helm("install", &["--create-namespace"])
        .expect("helm install");
    scene.kubectl_file("apply", "examples/git.yaml");
    scene.node.create_namespace("vpn");
    scene.apply_routes(
        "vpn",
        "routes: {match: 0.0.0.0/0, from: {namespaces: vpn}, via: tailnet}",
    );
    scene.wait_until_routed(&scene.selected);
    let assert_first_connections = |node: &Node, suffix: &str| {
        for (name, source) in [
            ("by-name", &tunnel),
            ("catch-all", &tunnel),
            ("bystander", &direct),
        ] {
            assert_eq!(
                &first_connection(node, &format!("{name}{suffix}")),
                source,
                "{name}{suffix}"
            );
        }
    };
    let start_pods = |node: &Node, suffix: &str| {
        for (namespace, name, host) in [
            ("ci", "by-name", "git.example.com."),
            ("vpn", "catch-all", &private),
            ("web", "bystander", &public),
        ] {
            node.apply(&eager_pod(namespace, &format!("{name}{suffix}"), host));
        }
    };
    start_pods(&scene.node, "");
    assert_first_connections(&scene.node, "");
    scene.node.wait_until("the routes are on the disk", || {
        let stored = fs::read_to_string(scene.node.machine.path("/var/lib/byway/last-good.json"));
        stored.is_ok_and(|it| it.contains("0.0.0.0/0")) && scene.node.machine.path(PLUGIN).exists()
    });

    // With its image gone, the agent cannot come back.

    scene
        .node
        .machine
        .run(&format!("ctr -n k8s.io images remove {IMAGE}"));
    let leaked = scene.lab.leaked();
    scene.node.reboot();
    assert_first_connections(&scene.node, "");
    start_pods(&scene.node, "-new");
    assert_first_connections(&scene.node, "-new");
    assert!(status(&scene.node).is_blocked_by("standing_by", ""));

    // An agent takes over from the standby.
    scene.selected = scene.node.running("ci", "selected");
    let connection = scene
        .selected
        .connect(Transport::Tcp, scene.server())
        .expect("a connection");
    scene.node.import(&dist::image());
    scene
        .node
        .kubectl(&format!("-n byway delete pod {AGENT_PODS}"));
    scene.wait_for_rollout();
    scene.node.wait_until("the standby ends", || {
        scene
            .node
            .machine
            .process_with("cmdline", "--standby")
            .is_none()
    });
    connection.echo(1000).expect("the connection");
    assert_eq!(scene.lab.leaked(), leaked);

    // Pods start while the agent is away.
    scene
        .helm("upgrade", &["--set=nodeSelector.pool=none"])
        .expect("helm upgrade");
    scene
        .node
        .wait_until("the agent has gone", || scene.agent_pod().is_null());
    start_pods(&scene.node, "-late");
    assert_first_connections(&scene.node, "-late");
    assert_eq!(scene.lab.leaked(), leaked);

    // The uninstall ends the standby, and the plugin that still runs starts no other.
    scene.helm("uninstall", &[]).expect("helm uninstall");
    scene.node.apply(&eager_pod("vpn", "afterwards", &public));
    assert_eq!(first_connection(&scene.node, "afterwards"), direct);
    for path in [PLUGIN, "/sys/fs/bpf/byway", "/var/lib/byway/standby.json"] {
        assert!(!scene.node.machine.path(path).exists(), "{path}");
    }
    assert_eq!(
        scene.node.machine.process_with("cmdline", "--standby"),
        None
    );
}

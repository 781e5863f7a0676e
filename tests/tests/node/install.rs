//! Installing and upgrading.

use std::thread;
use std::time::Duration;

use byway_tests::dist::checkout;
use byway_tests::kube::NODE_NAME;
use byway_tests::lab::addresses::PRIVATE;
use byway_tests::lab::{Connection, Family, Server, Transport};
use byway_tests::node::pod;

use crate::scene::{AGENT_PODS, Scene};

const ENFORCE: &str = "pod-security.kubernetes.io/enforce";
/// Leaves the processors to the rollout.
pub const PACE: Duration = Duration::from_millis(20);

pub fn pod_security_is_explained(scene: &Scene) {
    scene.node.create_namespace("byway");
    scene
        .node
        .kubectl(&format!("label namespace byway {ENFORCE}=baseline"));
    let refusal = scene.helm("install", &[]).expect_err("a refusal");
    let (_, fix) = refusal.split_once("Run: kubectl ").expect(&refusal);
    scene.node.kubectl(fix.lines().next().expect("a command"));
}

pub fn one_install_and_one_configmap(scene: &Scene) {
    assert!(!scene.is_routed(&scene.selected));
    let notes = scene.helm("install", &[]).expect("helm install");
    assert!(notes.contains(&format!("{ENFORCE}=privileged")), "{notes}");
    scene.kubectl_file("apply", "examples/git.yaml");
    scene.wait_for_rollout();
    scene.wait_until_routed(&scene.selected);
    let problems = scene.status().problems;
    assert!(problems.is_empty(), "{problems:?}");
}

pub fn a_tainted_node_with_no_bpffs_is_mended(scene: &Scene) {
    // With no BPF filesystem, the agent names the fix and its node stays tainted.
    let node = &scene.node;
    node.kubectl(&format!(
        "taint node {NODE_NAME} byway/not-ready:NoSchedule other=kept:PreferNoSchedule"
    ));
    node.apply(&pod::manifest("ci", "held-back", &[]));
    scene
        .helm("install", &["--create-namespace"])
        .expect("helm install");
    scene.kubectl_file("apply", "examples/git.yaml");
    node.wait_until("the pod's status names the fix", || {
        let status = scene.agent_pod()["status"].to_string();
        status.contains("mount -t bpf bpf /sys/fs/bpf") && status.contains("mountBpffs=true")
    });
    let placed = node.kubectl("-n ci get pod held-back -o jsonpath={.spec.nodeName}");
    assert_eq!(placed, "");

    // The init container mounts one, and the ready agent lifts the taint.
    scene
        .helm("upgrade", &["--set=mountBpffs=true"])
        .expect("helm upgrade");
    scene.wait_for_rollout();
    node.running("ci", "held-back");
    let taints = format!("get node {NODE_NAME} -o jsonpath={{.spec.taints[*].key}}");
    assert_eq!(node.kubectl(&taints), "other");
    assert!(node.machine.path("/sys/fs/bpf/byway/flows").exists());
    let problems = scene.status().problems;
    let has_no_nri = problems.iter().any(|it| it.code == "boot_unprotected");
    assert!(has_no_nri, "{problems:?}");
    node.kubectl("-n ci delete pod held-back");
    scene.wait_until_routed(&scene.selected);
}

pub fn an_upgrade_loses_nothing(scene: &Scene) {
    // helm upgrade during a transfer.
    let before = scene.agent_pod()["metadata"]["uid"].clone();
    let values = format!(
        "--values={}",
        checkout("deploy/examples/values.yaml").display()
    );
    nothing_is_lost_during(scene, || {
        scene
            .helm(
                "upgrade",
                &[&values, "--set=teams.enabled=true,door.enabled=true"],
            )
            .expect("helm upgrade");
        scene.wait_for_rollout();
    });
    assert_ne!(scene.agent_pod()["metadata"]["uid"], before);

    // The route in the chart's values is in force.
    let database = PRIVATE.sibling(20);
    let _server = Server::start(&scene.tunnel.servers, database, 5432);
    scene.node.wait_until("any pod reaches the database", || {
        let to = database.at(Family::V4, 5432);
        scene.outsider.connect(Transport::Tcp, to).is_ok()
    });
    let problems = scene.status().problems;
    assert!(problems.is_empty(), "{problems:?}");
}

pub fn deleting_the_agents_pod_removes_nothing(scene: &Scene) {
    let node = &scene.node;
    let enforce = |level| {
        node.kubectl(&format!(
            "label --overwrite namespace byway {ENFORCE}={level}"
        ))
    };
    nothing_is_lost_during(scene, || {
        // Admission refuses the pod's successor.
        enforce("baseline");
        node.kubectl(&format!("-n byway delete pod {AGENT_PODS}"));
        node.wait_until("the agent is gone", || scene.agent_process().is_none());
        assert!(scene.is_routed(&scene.selected));
        enforce("privileged");
        node.wait_until("an agent is back", || scene.agent_process().is_some());
        scene.wait_for_rollout();
    });
}

pub fn plain_manifests_work(scene: &Scene) {
    scene.kubectl_file("apply", "manifests");
    scene.wait_for_rollout();
    scene.wait_until_routed(&scene.selected);
}

/// Keeps up a TCP transfer, a UDP exchange and new connections. UDP has no retry to hide a loss.
fn nothing_is_lost_during(scene: &Scene, change: impl FnOnce() + Send) {
    let open = |transport| -> Connection {
        let connection = scene.selected.connect(transport, scene.server());
        connection.expect("a connection through the tunnel")
    };
    let (stream, datagrams) = (open(Transport::Tcp), open(Transport::Udp));
    let leaked = scene.lab.leaked();
    let exchange = || {
        stream.echo(20_000).expect("the transfer");
        datagrams.echo(1_000).expect("a datagram");
        open(Transport::Tcp);
    };
    thread::scope(|scope| {
        let change = scope.spawn(change);
        while !change.is_finished() {
            exchange();
            thread::sleep(PACE);
        }
    });
    exchange();
    assert_eq!(scene.lab.leaked(), leaked);
}

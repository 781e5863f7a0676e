//! What the agent may do, and what it may not.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use byway_tests::kube::NODE_NAME;
use byway_tests::lab::addresses::NODE;
use byway_tests::node::outcome;
use serde_json::{Value, json};

use crate::scene::Scene;

/// CAP_NET_ADMIN, CAP_NET_RAW, CAP_PERFMON and CAP_BPF.
const CAPABILITIES: u64 = 1 << 12 | 1 << 13 | 1 << 38 | 1 << 39;
const AS_AGENT: &str = "--as=system:serviceaccount:byway:byway";

pub fn the_agent_has_only_what_the_chart_lists(scene: &Scene) {
    // The agent has four capabilities, a read-only root and no Secrets.
    let agent = scene.agent_process().expect("an agent");
    let status = fs::read_to_string(agent.join("status")).expect("the agent's status");
    for line in [
        format!("CapEff:\t{CAPABILITIES:016x}"),
        format!("CapBnd:\t{CAPABILITIES:016x}"),
        "NoNewPrivs:\t1".to_owned(),
        "Seccomp:\t2".to_owned(),
    ] {
        assert!(status.contains(&line), "{line} in {status}");
    }
    let mounts = fs::read_to_string(agent.join("mountinfo")).expect("the agent's mounts");
    for read_only in [" / ro,", " /var/lib/cni ro,"] {
        assert!(mounts.contains(read_only), "{read_only} in {mounts}");
    }
    let rights = scene
        .node
        .kubectl(&format!("-n byway auth can-i --list {AS_AGENT}"));
    let mut secrets = rights.lines().filter(|it| it.starts_with("secrets"));
    assert!(
        rights.contains("configmaps") && secrets.all(|it| it.contains("[byway-gateway]")),
        "{rights}"
    );

    // Its memory request covers its maps and itself.
    let pod = scene.agent_pod();
    let request = &pod["spec"]["containers"][0]["resources"]["requests"]["memory"];
    let mebibytes = request
        .as_str()
        .and_then(|it| it.strip_suffix("Mi")?.parse::<u64>().ok());
    let (maps, own) = (
        map_bytes(&agent),
        number(&status, "RssAnon:").expect("a size") << 10,
    );
    eprintln!("maps: {maps} bytes, the agent: {own} bytes, requested: {request}");
    assert!(maps > 0 && maps + own < mebibytes.expect("a request in Mi") << 20);
}

pub fn the_agent_may_only_untaint_its_own_node(scene: &Scene) {
    let node = &scene.node;
    let agent = scene.agent_process().expect("an agent");
    let account = agent.join("root/var/run/secrets/kubernetes.io/serviceaccount");
    let token = fs::read_to_string(account.join("token")).expect("the agent's token");
    // Not kubectl, which gets a node before it patches it.
    let patch = |name: &str, change: &Value| {
        let mut curl = scene.lab.node.command("curl");
        curl.args([
            "--silent",
            "--fail-with-body",
            "--noproxy",
            "*",
            "--request",
            "PATCH",
        ]);
        curl.args(["--oauth2-bearer", &token, "--cacert"])
            .arg(account.join("ca.crt"));
        curl.args(["--header", "Content-Type: application/merge-patch+json"]);
        curl.args(["--data", &change.to_string()]);
        outcome(curl.arg(format!("https://{}:6443/api/v1/nodes/{name}", NODE.v4)))
    };
    let taint = |key| json!({"key": key, "effect": "PreferNoSchedule"});
    node.apply(&json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": "another"},
        "spec": {"taints": [taint("byway/not-ready")]},
    }));
    node.kubectl(&format!("taint node {NODE_NAME} other:PreferNoSchedule"));

    let taints = |list: Value| json!({"spec": {"taints": list}});
    let (only_taint, nothing_else) = ("only remove the byway/not-ready", "nothing of a node but");
    for (name, change, reason) in [
        ("another", taints(json!([])), "only its own node"),
        (NODE_NAME, taints(json!([])), only_taint),
        (
            NODE_NAME,
            taints(json!([taint("other"), taint("byway/not-ready")])),
            only_taint,
        ),
        (
            NODE_NAME,
            json!({"spec": {"unschedulable": true}}),
            nothing_else,
        ),
        (
            NODE_NAME,
            json!({"metadata": {"labels": {"pool": "ci"}}}),
            nothing_else,
        ),
        (
            NODE_NAME,
            json!({"metadata": {"annotations": null}}),
            nothing_else,
        ),
    ] {
        let refusal = patch(name, &change).expect_err(&change.to_string());
        assert!(refusal.contains(reason), "{change}: {refusal}");
    }
    patch(NODE_NAME, &taints(json!([taint("other")]))).expect("a patch that changes nothing");
    node.kubectl("delete node another");
    node.kubectl(&format!("taint node {NODE_NAME} other-"));
}

/// What the kernel charges for the maps that `process` holds, each counted once.
fn map_bytes(process: &Path) -> u64 {
    let sizes: BTreeMap<u64, u64> = descriptors(process)
        .filter_map(|info| Some((number(&info, "map_id:")?, number(&info, "memlock:")?)))
        .collect();
    sizes.values().sum()
}

/// What `/proc` says of each descriptor that `process` holds.
pub fn descriptors(process: &Path) -> impl Iterator<Item = String> + use<> {
    let files = fs::read_dir(process.join("fdinfo")).expect("the process's descriptors");
    files
        .flatten()
        .filter_map(|file| fs::read_to_string(file.path()).ok())
}

pub fn number(text: &str, field: &str) -> Option<u64> {
    let value = text.lines().find_map(|line| line.strip_prefix(field))?;
    value.split_whitespace().next()?.parse().ok()
}

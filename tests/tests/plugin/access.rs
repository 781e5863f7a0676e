//! Credentials and rights.

use std::fs;

use byway_tests::plugin::Printed;
use serde_json::{Value, json};

use crate::scene::{NAMESPACE, Scene, account, agent_pod};

/// Its context `user` is the account `reader`, and its current one leads nowhere.
fn readers_kubeconfig(scene: &Scene) -> String {
    let file = scene.lab.dir().join("reader.kubeconfig");
    if !file.exists() {
        scene.cluster.apply(&account("default", "reader"));
        let token = scene.cluster.kubectl("create token reader");
        let admins = fs::read(scene.cluster.kubeconfig()).expect("a kubeconfig");
        let mut config: Value = serde_json::from_slice(&admins).expect("JSON");
        config["users"] = json!([{"name": "reader", "user": {"token": token.trim()}}]);
        config["contexts"] =
            json!([{"name": "user", "context": {"cluster": "lab", "user": "reader"}}]);
        fs::write(&file, config.to_string()).expect("a kubeconfig");
    }
    file.display().to_string()
}

pub fn as_reader(scene: &Scene, arguments: &str) -> Printed {
    let file = readers_kubeconfig(scene);
    scene.byway(&format!("{arguments} --kubeconfig {file} --context user"))
}

/// `kind` is `role` or `clusterrole`.
pub fn grant(scene: &Scene, kind: &str, verbs: &str, resource: &str) {
    let (cluster, name) = (
        &scene.cluster,
        format!("{verbs}-{resource}").replace([',', '/'], "-"),
    );
    let create = format!("-n {NAMESPACE} create {kind}");
    cluster.kubectl(&format!(
        "{create} {name} --verb={verbs} --resource={resource}"
    ));
    cluster.kubectl(&format!(
        "{create}binding {name} --{kind}={name} --serviceaccount=default:reader"
    ));
}

/// A new right takes a moment to reach the authorizer.
pub fn eventually_as_reader(scene: &Scene, arguments: &str, wanted: &str) -> Printed {
    byway_tests::lab::wait_for(wanted, || {
        let printed = as_reader(scene, arguments);
        (printed.stdout.contains(wanted) || printed.stderr.contains(wanted)).then_some(printed)
    })
}

pub fn kubectls_flags_choose_the_cluster(scene: &Scene) {
    let failure = |flags: &str| scene.byway(&format!("status {flags}")).exits_with(1);
    failure("--context other").says(&["has no context other"]);
    failure("--kubeconfig /none").says(&["cannot read the kubeconfig /none"]);
    let broken = scene.lab.dir().join("broken.kubeconfig");
    fs::write(&broken, "users: [token: hunter2").expect("a file");
    let refusal = failure(&format!("--kubeconfig {}", broken.display()));
    assert!(
        !refusal
            .says(&["cannot use the kubeconfig"])
            .stderr
            .contains("hunter2")
    );
    failure("-n default").says(&["found no agent in the namespace default"]);

    let mut lookalike = agent_pod("node1");
    lookalike["metadata"]["namespace"] = json!("kube-public");
    let items = [account("kube-public", "default"), lookalike];
    scene
        .cluster
        .apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}));
    failure("").says(&["several namespaces", "egress, kube-public", "-n"]);
    scene.byway("status -n egress --node node1").exits_with(0);
    scene
        .cluster
        .kubectl("-n kube-public delete pod byway-node1 --force");
}

pub fn a_missing_right_is_named(scene: &Scene) {
    scene.remove_the_hanging_node();
    let status = "status -n egress --node node1";
    as_reader(scene, status)
        .exits_with(1)
        .says(&["default:reader", "`list` on pods"]);
    grant(scene, "role", "list", "pods");
    let wanted = "`get` and `create` on pods/portforward in the namespace egress";
    eventually_as_reader(scene, status, wanted).exits_with(1);
    as_reader(scene, "flows -f -n egress")
        .exits_with(1)
        .says(&[wanted]);
    grant(scene, "role", "get,create", "pods/portforward");
    eventually_as_reader(scene, status, "uplinks").exits_with(0);

    let routes = as_reader(scene, "routes -n egress");
    routes
        .shows(&["routes.yaml/same"])
        .says(&["nodes with no agent are not shown"]);
    let explain = as_reader(scene, "explain -n egress default/puller 100.64.1.5");
    explain
        .exits_with(1)
        .says(&["cannot get resource \"pods\"", "name it with --node"]);
}

//! An API server with the chart installed, so that agents have just the rights that it grants.

use std::{fs, path::PathBuf};

use byway_tests::{
    chart,
    in_cluster::API_SERVICE,
    kube::Cluster,
    lab::{Lab, run},
};
use serde_json::{Value, json};

use crate::files::SECRET;

pub const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/byway/leases";

/// Also returns the agents' kubeconfig. The administrator's is beside it.
pub fn install(lab: &Lab, more_nodes: &[&str]) -> (Cluster, PathBuf) {
    lab.node.ip(&format!("address add {API_SERVICE}/32 dev lo"));
    let cluster = Cluster::start(lab);
    let chart = chart::render(json!({"secrets": [SECRET], "uninstall": {"renderHook": true}}))
        .expect("the chart");
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "byway"}});
    let items = more_nodes.iter().map(|name| node(name)).chain([namespace]);
    cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items.collect::<Value>()}));
    run(
        cluster
            .command()
            .args(["create", "--validate=false", "-f", "-"]),
        &chart,
    );
    let kubeconfig = kubeconfig_of(&cluster, "byway");
    (cluster, kubeconfig)
}

pub fn node(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}})
}

pub fn kubeconfig_of(cluster: &Cluster, account: &str) -> PathBuf {
    let token = cluster.kubectl(&format!("create token {account} --namespace byway"));
    let admins = fs::read_to_string(cluster.kubeconfig()).expect("the kubeconfig");
    let mut config: Value = admins.parse().expect("JSON");
    config["users"][0]["user"]["token"] = token.trim().into();
    config["contexts"][0]["context"]["namespace"] = "byway".into();
    config["clusters"][0]["cluster"]["server"] = format!("https://{API_SERVICE}:6443").into();
    let path = cluster.kubeconfig().with_file_name(account);
    fs::write(&path, config.to_string()).expect("an account's kubeconfig");
    path
}

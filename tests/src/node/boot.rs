//! For tests of what a pod's very first connection does.

use std::fs;

use serde_json::{Value, json};

use super::{Cni, Node, Plan, pod};
use crate::lab::Seen;

pub const PORT: u16 = 7;
pub const PLUGIN: &str = "/opt/nri/plugins/90-byway";
pub const PLAN: Plan = Plan {
    cni: Cni::Ptp,
    proxy_mode: "nftables",
    pods: "10.244.1.0/24",
    has_nri: true,
};

/// Its first act is one connection to `host`, and it keeps the outcome in a file that a reboot removes.
pub fn eager_pod(namespace: &str, name: &str, host: &str) -> Value {
    let mut pod = pod::manifest(namespace, name, &[("/var/log/first".into(), "/first")]);
    pod["spec"]["volumes"][1]["hostPath"]["type"] = json!("DirectoryOrCreate");
    let script = format!(
        "(exec 3<>/dev/tcp/{host}/{PORT} && head -n1 <&3) >/first/.{name} 2>&1; mv /first/.{name} /first/{name}; exec sleep 86400"
    );
    let container = &mut pod["spec"]["containers"][0];
    container["command"] = json!(["bash", "-c", script]);
    container["volumeMounts"][1]["readOnly"] = json!(false);
    pod["metadata"]["labels"] = json!({"git": "allowed"});
    pod
}

/// The address that the server saw.
#[track_caller]
pub fn first_connection(node: &Node, name: &str) -> String {
    let path = node.machine.path(&format!("/var/log/first/{name}"));
    let printed = node.wait_for(&format!("{name} has connected"), || {
        fs::read_to_string(&path).ok()
    });
    let seen: Seen = serde_json::from_str(&printed).unwrap_or_else(|_| panic!("{name}: {printed}"));
    seen.from.ip().to_string()
}

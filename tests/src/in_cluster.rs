//! The agent as a pod runs it: with a service account's files, and the `kubernetes` Service.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::kube::{Cluster, NODE_NAME};
use crate::lab::{Byway, Dual, Host, Lab};

pub const NAMESPACE: &str = "byway";
pub const USER: &str = "system:serviceaccount:byway:byway";
/// Only agents dial this address, so a firewall rule can tell their packets from kubectl's.
pub const API_SERVICE: &str = "10.96.0.1";

/// In the lab's own `/run`.
const ACCOUNT_FILES: &str = "/run/secrets/kubernetes.io/serviceaccount";

/// Makes the namespace and the account, which has the permissions that the agent uses with no CNI's objects.
pub fn install(lab: &Lab, cluster: &Cluster) {
    lab.node.ip(&format!("address add {API_SERVICE}/32 dev lo"));
    let role =
        json!({"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": "byway"});
    cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}},
        {"apiVersion": "v1", "kind": "ServiceAccount",
         "metadata": {"namespace": NAMESPACE, "name": "byway"}},
        {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding",
         "metadata": {"name": "byway"}, "roleRef": role, "subjects": [{"kind": "User", "name": USER}]},
    ]}));
    allow_only(cluster, &rules());
    write_file(lab, "namespace", NAMESPACE);
    renew_token(lab, cluster);
    renew_authority(lab, cluster);
}

/// The first is all that the agent cannot do without.
pub fn rules() -> Vec<Value> {
    let rule = |group: &str, resource: &str, verbs: &[&str], names: &[&str]| json!({"apiGroups": [group], "resources": [resource], "verbs": verbs, "resourceNames": names});
    vec![
        rule("", "configmaps", &["list", "watch"], &[]),
        rule("", "pods", &["list", "watch"], &[]),
        rule("", "nodes", &["list", "watch"], &[]),
        rule("", "nodes", &["patch"], &[]),
        rule("", "events", &["create"], &[]),
        rule("", "services", &["get"], &["kube-dns"]),
        rule(
            "",
            "configmaps",
            &["get"],
            &["kube-proxy", "kubeadm-config"],
        ),
        rule(
            "discovery.k8s.io",
            "endpointslices",
            &["get"],
            &["kubernetes"],
        ),
        rule("networking.k8s.io", "servicecidrs", &["list"], &[]),
        rule(
            "coordination.k8s.io",
            "leases",
            &["list", "watch", "create", "update"],
            &[],
        ),
    ]
}

pub fn allow_only(cluster: &Cluster, rules: &[Value]) {
    cluster.apply(&json!({
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "ClusterRole",
        "metadata": {"name": "byway"},
        "rules": rules,
    }));
}

pub fn renew_token(lab: &Lab, cluster: &Cluster) -> String {
    let token = cluster.kubectl(&format!("create token byway --namespace {NAMESPACE}"));
    write_file(lab, "token", token.trim());
    token.trim().to_owned()
}

/// As the token of a pod on [`NODE_NAME`] is, which the chart's admission policy requires.
pub fn bind_token_to_node(lab: &Lab, cluster: &Cluster) {
    let token = cluster.kubectl(&format!("create token byway --namespace {NAMESPACE} --bound-object-kind Node --bound-object-name {NODE_NAME}"));
    write_file(lab, "token", token.trim());
}

pub fn renew_authority(lab: &Lab, cluster: &Cluster) {
    let certificate = fs::read_to_string(cluster.certificate()).expect("the certificate");
    write_file(lab, "ca.crt", &certificate);
}

fn write_file(lab: &Lab, name: &str, text: &str) {
    let folder = Path::new(ACCOUNT_FILES);
    let written = lab.node.enter(|| {
        fs::create_dir_all(folder)?;
        fs::write(folder.join("draft"), text)?;
        fs::rename(folder.join("draft"), folder.join(name))
    });
    written.expect("a file of the service account");
}

/// No agent runs yet. Further variables can be pushed onto its launcher.
pub fn byway(lab: &Lab) -> Byway {
    let mut byway = lab.byway(&["--kube"]);
    byway.launcher = vec![
        "env".to_owned(),
        "--ignore-environment".to_owned(),
        "NO_COLOR=1".to_owned(),
        // Or it would find the kubeconfig of whoever runs the tests.
        format!("HOME={}", lab.dir().display()),
        format!("NODE_NAME={NODE_NAME}"),
        format!("KUBERNETES_SERVICE_HOST={API_SERVICE}"),
        "KUBERNETES_SERVICE_PORT=6443".to_owned(),
    ];
    byway
}

/// An agent, not started, on a further node that reaches the API server through the first.
pub fn other_node(lab: &Lab, number: u8) -> (Byway, Host) {
    let name = format!("node{number}");
    let host = lab.host(&name);
    let address = Dual::new([10, 0, number, 2], [0xfd00, 0, number.into()]);
    lab.node.become_gateway(&name, &host, address);
    let mut byway = byway(lab);
    let enter = ["nsenter".to_owned(), format!("--net={}", host.netns_path())];
    byway.launcher.splice(0..0, enter);
    byway.launcher.push(format!("NODE_NAME={name}"));
    byway.state_dir.set_file_name(format!("state-{name}"));
    byway.data_dir.set_file_name(format!("data-{name}"));
    byway.pin_dir.set_file_name(&name);
    (byway, host)
}

/// Makes the API server note each of the agents' requests in `log`, as one line of JSON.
pub fn audit_flags(log: &Path) -> Vec<String> {
    let policy = json!({
        "apiVersion": "audit.k8s.io/v1",
        "kind": "Policy",
        "rules": [{"level": "Metadata", "users": [USER]}],
    });
    let policy_file = log.with_extension("policy");
    fs::write(&policy_file, policy.to_string()).expect("the audit policy");
    vec![
        format!("--audit-policy-file={}", policy_file.display()),
        format!("--audit-log-path={}", log.display()),
    ]
}

pub struct Request {
    /// Such as `watch pods`.
    pub action: String,
    pub uri: String,
    pub source: String,
}

/// The agents' requests so far, oldest first.
pub fn requests(log: &Path) -> Vec<Request> {
    let log = fs::read_to_string(log).expect("the audit log");
    let entries = log.lines().filter_map(|line| line.parse::<Value>().ok());
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    entries
        .filter(|entry| entry["stage"] == "RequestReceived")
        .map(|entry| Request {
            action: text(&entry["verb"]) + " " + &text(&entry["objectRef"]["resource"]),
            uri: text(&entry["requestURI"]),
            source: text(&entry["sourceIPs"][0]),
        })
        .collect()
}

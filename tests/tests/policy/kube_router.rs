//! kube-router's firewall on the lab's node, with the API server that it watches.

use byway_tests::{
    http,
    kube::{Cluster, KUBECTL_PROXY, NODE_NAME},
};
use serde_json::{Value, json};

use crate::support::*;

const NAMESPACE: &str = "namespaces/default";

pub struct KubeRouter {
    process: Option<Process>,
    _proxy: Process,
    _cluster: Cluster,
    node: Host,
}

impl KubeRouter {
    pub fn start(lab: &Lab) -> Self {
        let cluster = Cluster::start(lab);
        let mut it = Self {
            process: None,
            _proxy: cluster.start_proxy(&[]),
            _cluster: cluster,
            node: lab.node.clone(),
        };
        let addresses = NODE
            .both()
            .map(|it| json!({"type": "InternalIP", "address": it}));
        it.set_status(
            &format!("/api/v1/nodes/{NODE_NAME}"),
            json!({"addresses": addresses}),
        );
        // No controller runs to add the account, without which no pod is admitted.
        it.create(
            &format!("/api/v1/{NAMESPACE}/serviceaccounts"),
            json!({"metadata": {"name": "default"}}),
        );
        let mut command = lab.node.command("kube-router");
        command.args([
            format!("--master=http://{KUBECTL_PROXY}"),
            format!("--hostname-override={NODE_NAME}"),
            format!("--service-cluster-ip-range={}", SERVICE_NET.v4),
            format!("--service-cluster-ip-range={}", SERVICE_NET.v6),
            "--enable-ipv6".to_owned(),
        ]);
        it.process = Some(lab.node.spawn("kube-router", command));
        it
    }

    /// Writes the Pod, as a kubelet would have it.
    pub fn add_pod(&self, pod: &Pod) {
        // This release applies a pod's policy to its neighbour discovery too.
        let mac =
            |host: &Host, device: &str| host.read(&format!("/sys/class/net/{device}/address"));
        let (near, far) = (mac(&self.node, &pod.interface), mac(pod, "eth0"));
        pod.ip(&format!(
            "neighbour replace {} lladdr {near} dev eth0",
            POD_GATEWAY.v6
        ));
        self.node.ip(&format!(
            "neighbour replace {} lladdr {far} dev {}",
            pod.address.v6, pod.interface
        ));

        let (pods, name) = (format!("/api/v1/{NAMESPACE}/pods"), pod.name());
        let containers = json!([{"name": "main", "image": "none"}]);
        self.create(
            &pods,
            json!({
                "metadata": {"name": name, "labels": {"app": name}},
                "spec": {"nodeName": NODE_NAME, "containers": containers},
            }),
        );
        self.set_status(
            &format!("{pods}/{name}"),
            json!({
                "phase": "Running",
                "hostIP": NODE.v4,
                "podIP": pod.address.v4,
                "podIPs": pod.address.both().map(|it| json!({"ip": it})),
            }),
        );
        self.wait_for_rule(&format!("traffic from POD name:{name} "));
    }

    /// Adds a NetworkPolicy with these `egress` rules for the pod, and waits until it is enforced.
    #[track_caller]
    pub fn add_policy(&self, name: &str, pod: &Pod, egress: Value) {
        self.create(
            &format!("/apis/networking.k8s.io/v1/{NAMESPACE}/networkpolicies"),
            json!({
                "metadata": {"name": name},
                "spec": {
                    "podSelector": {"matchLabels": {"app": pod.name()}},
                    "policyTypes": ["Egress"],
                    "egress": egress,
                },
            }),
        );
        self.wait_for_rule(&format!("\"run through nw policy {name}\""));
    }

    #[track_caller]
    fn wait_for_rule(&self, comment: &str) {
        let has_rule = |save: &&str| self.node.run(save).contains(comment);
        let saves = ["iptables-save", "ip6tables-save"];
        let enforced = eventually(|| saves.iter().all(has_rule).then_some(()));
        let log = self.process.as_ref().map(Process::log).unwrap_or_default();
        assert!(enforced.is_some(), "no rule has {comment}:\n{log}");
    }

    #[track_caller]
    fn create(&self, path: &str, object: Value) {
        self.ask(&format!("POST {path}"), "application/json", &object);
    }

    #[track_caller]
    fn set_status(&self, path: &str, status: Value) {
        let (request, change) = (format!("PATCH {path}/status"), json!({"status": status}));
        self.ask(&request, "application/merge-patch+json", &change);
    }

    #[track_caller]
    fn ask(&self, request: &str, content_type: &str, body: &Value) {
        let stream = http::connect(&self.node, KUBECTL_PROXY).unwrap();
        let answer = http::send_as(stream, request, content_type, &body.to_string()).unwrap();
        assert!((200..210).contains(&answer.status), "{request}: {answer:?}");
    }
}

/// An egress rule for one host in both families, and one port of TCP and UDP.
pub fn allow(Dual { v4, v6 }: Dual, port: u16) -> Value {
    json!({
        "to": [{"ipBlock": {"cidr": format!("{v4}/32")}}, {"ipBlock": {"cidr": format!("{v6}/128")}}],
        "ports": [{"protocol": "TCP", "port": port}, {"protocol": "UDP", "port": port}],
    })
}

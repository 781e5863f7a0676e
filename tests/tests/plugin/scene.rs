//! A real API server, two real agents that disagree, and a node for each way to be silent.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use byway_tests::kube::Cluster;
use byway_tests::lab::addresses::{NODE, PRIVATE};
use byway_tests::lab::{Byway, Dual, Exit, ExitKind, Family, Lab, Pod, Server, Worker};
use byway_tests::plugin::{self, Printed};
use serde_json::{Value, json};

use crate::kubelet::{self, Behind};

/// Not the usual one, so it has to be found.
pub const NAMESPACE: &str = "egress";
pub const PORT: u16 = 7;
const KUBELET_PORT: u16 = 10250;

const FIRST: &str = "
exits: {tunnel: {interface: exit0}}
routes:
  - {name: same, match: 100.64.1.0/24, via: tunnel}
  - {name: git, match: git.example.com, to: 100.64.0.7, ports: 7, via: tunnel}
  - {name: newer, match: 100.64.2.0/24, via: tunnel}
";
const SECOND: &str = "
exits: {tunnel: {interface: exit0}}
routes:
  - {name: same, match: 100.64.1.0/24, via: tunnel}
  - {name: git, match: git.example.com, to: 100.64.0.9, ports: 7, via: tunnel}
";
const ESCAPES: &str =
    "HTTP/1.1 503 No\r\nConnection: close\r\n\r\n\x1b[2Jwiped\nforged\u{9b}\u{202e}";
const NOT_JSON: &str = "HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\n<html>";

pub struct Scene {
    _kubelet: Worker,
    pub agents: [Byway; 2],
    pub cluster: Cluster,
    /// On `node1`.
    pub pod: Pod,
    _server: Server,
    _exit: Exit,
    pub lab: Lab,
}

impl Scene {
    pub fn new() -> Self {
        let lab = Lab::default();
        let (pod, exit) = (lab.pod(), lab.exit(ExitKind::Ethernet, "exit0"));
        let cluster = Cluster::start(&lab);

        // It has no exit, and its page has another port.
        let second = lab.host("node2");
        let address = Dual::new([10, 7, 2, 2], [0xfd00, 7, 2]);
        lab.internet.become_gateway("node2", &second, address);
        let mut other = Byway::on(
            &second,
            &lab,
            &["--max-flows=100", "--listen=127.0.0.1:9000"],
        );
        // The same name in another folder, so that the routes have the same ids.
        other.config_file = lab.dir().join("second/routes.yaml");
        fs::create_dir(lab.dir().join("second")).expect("a folder");
        other.write_config(SECOND);
        other.start();
        let first = lab.agent_with(FIRST, &["--max-flows=100"]);
        first.wait_for_pod(&pod);

        let behind = BTreeMap::from([
            ("node1", Behind::Node(lab.node.clone())),
            ("node2", Behind::Node(second.clone())),
            ("closed", Behind::Node(second)),
            ("hanging", Behind::Silence),
            ("escapes", Behind::Bytes(ESCAPES)),
            ("garbled", Behind::Bytes(NOT_JSON)),
        ]);
        let mut items = vec![
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}}),
            account(NAMESPACE, "default"),
            node("bare", KUBELET_PORT),
            node("crashing", KUBELET_PORT),
            // Nothing listens there.
            node("down", KUBELET_PORT + 1),
        ];
        items.extend(behind.keys().map(|name| node(name, KUBELET_PORT)));
        let with_agent = [
            &behind.keys().copied().collect::<Vec<_>>()[..],
            &["crashing", "down"],
        ]
        .concat();
        items.extend(with_agent.iter().map(|node| agent_pod(node)));
        cluster.kubectl("delete node node1");
        cluster.apply(&json!({"apiVersion": "v1", "kind": "List", "items": items}));
        for node in with_agent {
            let state = match node {
                "crashing" => json!({"terminated": {
                    "exitCode": 1, "reason": "Error", "message": "starting\nerror: no \x1b[31mBPF\n",
                }}),
                _ => json!({"running": {}}),
            };
            let status =
                json!({"status": {"containerStatuses": [{"name": "agent", "state": state}]}});
            let patch = format!("-n {NAMESPACE} patch pod byway-{node} --subresource=status -p");
            let mut kubectl = cluster.command();
            kubectl.args(patch.split(' ')).arg(status.to_string());
            Printed::of(kubectl).exits_with(0);
        }
        let behind = behind
            .into_iter()
            .map(|(node, it)| (format!("byway-{node}"), it));
        let at = NODE.at(Family::V4, KUBELET_PORT);
        Self {
            _kubelet: kubelet::start(&lab.node, at, &cluster.certificate(), behind.collect()),
            agents: [first, other],
            cluster,
            pod,
            _server: Server::start(&exit.servers, PRIVATE, PORT),
            _exit: exit,
            lab,
        }
    }

    /// `kubectl byway ARGUMENTS`, as the cluster's administrator.
    pub fn command(&self, arguments: &str) -> Command {
        let mut kubectl = self.cluster.command();
        plugin::install(self.lab.dir(), &mut kubectl);
        // For a busy machine. One after the command overrides it.
        kubectl.args(["byway", "--request-timeout=1m"]);
        kubectl.args(arguments.split_whitespace());
        kubectl
    }

    pub fn byway(&self, arguments: &str) -> Printed {
        Printed::of(self.command(arguments))
    }

    /// Whatever asks every node would wait for this one.
    pub fn remove_the_hanging_node(&self) {
        let kubectl = |arguments| self.cluster.kubectl(arguments);
        kubectl("delete node hanging --wait=false --ignore-not-found");
        kubectl("-n egress delete pod byway-hanging --force --ignore-not-found");
    }

    pub fn object(&self, query: &str) -> Value {
        serde_json::from_str(&self.cluster.kubectl(&format!("get {query} -o json"))).expect(query)
    }
}

pub fn account(namespace: &str, name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"namespace": namespace, "name": name}})
}

fn node(name: &str, kubelet_port: u16) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {"kubernetes.io/os": "linux"}},
        "status": {
            "addresses": [{"type": "InternalIP", "address": NODE.v4}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet_port}},
        },
    })
}

pub fn agent_pod(node: &str) -> Value {
    let mut args = vec!["agent"];
    args.extend((node == "node2").then_some("--listen=127.0.0.1:9000"));
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "namespace": NAMESPACE,
            "name": format!("byway-{node}"),
            "labels": {"app.kubernetes.io/name": "byway", "app.kubernetes.io/component": "agent"},
        },
        "spec": {"nodeName": node, "containers": [{"name": "agent", "image": "byway:1", "args": args}]},
    })
}

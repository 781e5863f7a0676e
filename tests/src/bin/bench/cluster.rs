//! A cluster with byway installed, and a quick way to write to its API server.

use std::net::{Ipv4Addr, TcpStream};

use byway_tests::http;
use byway_tests::in_cluster::{self, NAMESPACE};
use byway_tests::kube::{Cluster, KUBECTL_PROXY};
use byway_tests::lab::{Lab, Process};
use serde_json::{Value, json};

pub const EXIT: &str = "tunnel0";

pub struct Api<'a> {
    lab: &'a Lab,
    _kubectl_proxy: Process,
    _cluster: Cluster,
}

impl<'a> Api<'a> {
    /// With byway installed, and one ConfigMap that has no routes yet.
    pub fn start(lab: &'a Lab, flags: Vec<String>) -> Self {
        let cluster = Cluster::start_with(lab, flags);
        in_cluster::install(lab, &cluster);
        let exits = format!("exits: {{tunnel: {{interface: {EXIT}}}}}");
        cluster.apply_routes(NAMESPACE, "routes", &[("exits", &exits)]);
        Self {
            lab,
            _kubectl_proxy: cluster.start_proxy(&[]),
            _cluster: cluster,
        }
    }

    /// `request` is a method and a path below the namespace. It must succeed.
    pub fn write(&self, request: &str, body: &Value) {
        let (method, path) = request.split_once(' ').expect("a method and a path");
        self.send(
            &format!("{method} /api/v1/namespaces/{NAMESPACE}/{path}"),
            body,
        );
    }

    /// With the whole path.
    pub fn send(&self, request: &str, body: &Value) {
        let answer = http::send(self.connect(), request, &body.to_string()).expect("an answer");
        assert!(answer.status < 300, "{request}: {answer:?}");
    }

    pub fn set_routes(&self, text: &str) {
        self.write(
            "PATCH configmaps/routes",
            &json!({"data": {"routes": text}}),
        );
    }

    /// Writes a Pod, and its status in the steps in which a kubelet would.
    pub fn start_pod(&self, node: &str, number: u16, address: Ipv4Addr) {
        let name = format!("pod{number}");
        let containers = json!([{"name": "app", "image": "registry.example.com/app:1"}]);
        let pod = json!({
            "metadata": {"name": name, "labels": {"app": "example"}},
            "spec": {"nodeName": node, "serviceAccountName": "byway", "containers": containers},
        });
        self.write("POST pods", &pod);
        for status in [
            json!({"conditions": [{"type": "PodReadyToStartContainers", "status": "False"}]}),
            json!({"podIP": address, "podIPs": [{"ip": address}]}),
            json!({"phase": "Running"}),
        ] {
            self.write(
                &format!("PATCH pods/{name}/status"),
                &json!({"status": status}),
            );
        }
    }

    fn connect(&self) -> TcpStream {
        http::connect(&self.lab.node, KUBECTL_PROXY).expect("kubectl proxy")
    }
}

/// `count` routes, of which the last is to `newest`.
pub fn routes(count: u16, newest: Ipv4Addr) -> String {
    let others = (1..count).map(|index| Ipv4Addr::from(0x6440_8000 + u32::from(index)));
    let lines = others
        .chain([newest])
        .map(|address| format!("  - {{match: {address}, via: tunnel}}\n"));
    format!("routes:\n{}", lines.collect::<String>())
}

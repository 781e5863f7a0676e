//! A node with a tunnel, servers behind it, and three pods that ran before byway came.

use std::net::SocketAddr;
use std::path::PathBuf;

use byway_tests::dist::{self, checkout};
use byway_tests::git::GitServer;
use byway_tests::lab::addresses::PRIVATE;
use byway_tests::lab::report::Status;
use byway_tests::lab::{Exit, ExitKind, Family, Lab, Server, Transport};
use byway_tests::node::pod::{self, Pod};
use byway_tests::node::{Node, Plan, outcome};
use serde_json::{Value, json};

use crate::uninstall::Untouched;

pub const PORT: u16 = 7;
pub const AGENT_PODS: &str = "--selector=app.kubernetes.io/component=agent";

pub struct Scene {
    /// Empty until it is noted.
    pub untouched: Untouched,
    /// What deploy/examples/git.yaml selects.
    pub selected: Pod,
    pub unlabelled: Pod,
    /// Has the label, in another namespace.
    pub outsider: Pod,
    pub node: Node,
    pub git: GitServer,
    _echo: Server,
    pub tunnel: Exit,
    pub lab: Lab,
}

impl Scene {
    pub fn new(plan: &Plan) -> Self {
        let image = dist::image();
        let lab = Lab::default();
        let tunnel = lab.exit(ExitKind::WireGuard, "tailscale0");
        let git = GitServer::start(&lab, &tunnel);
        let keys = git.admit(&lab.host("keys")).home().to_owned();
        let node = Node::start(&lab, plan);
        node.import(&image);

        let pods = [
            ("ci", "selected", json!({"git": "allowed"})),
            ("ci", "unlabelled", json!({})),
            ("web", "outsider", json!({"git": "allowed"})),
        ];
        for namespace in ["ci", "web"] {
            node.create_namespace(namespace);
        }
        for (namespace, name, labels) in &pods {
            let mut pod = pod::manifest(namespace, name, &[(keys.clone(), "/root")]);
            pod["metadata"]["labels"] = labels.clone();
            node.apply(&pod);
        }
        let [selected, unlabelled, outsider] =
            pods.map(|(namespace, name, _)| node.running(namespace, name));
        Self {
            untouched: Untouched::default(),
            selected,
            unlabelled,
            outsider,
            node,
            git,
            _echo: Server::start(&tunnel.servers, PRIVATE, PORT),
            tunnel,
            lab,
        }
    }

    /// The echo server at git.example.com's address.
    pub fn server(&self) -> SocketAddr {
        PRIVATE.at(Family::V4, PORT)
    }

    pub fn is_routed(&self, pod: &Pod) -> bool {
        pod.connect(Transport::Tcp, self.server()).is_ok()
    }

    #[track_caller]
    pub fn wait_until_routed(&self, pod: &Pod) {
        let what = format!("{} reaches the tunnel", pod.name);
        self.node.wait_until(&what, || self.is_routed(pod));
    }

    /// `helm VERB byway CHART FLAGS`.
    pub fn helm(&self, verb: &str, flags: &[&str]) -> Result<String, String> {
        let mut helm = self.node.client("helm");
        helm.args([verb, "byway", "--namespace=byway"]);
        if verb != "uninstall" {
            helm.arg(checkout("deploy/helm/byway"));
        }
        outcome(helm.args(flags))
    }

    /// `kubectl VERB --filename deploy/FILE`.
    #[track_caller]
    pub fn kubectl_file(&self, verb: &str, file: &str) {
        let mut kubectl = self.node.client("kubectl");
        kubectl.args(verb.split_whitespace()).arg("--filename");
        outcome(kubectl.arg(checkout("deploy").join(file))).expect(file);
    }

    #[track_caller]
    pub fn wait_for_rollout(&self) {
        self.node.wait_until("the rollout ends", || {
            let agent = self.agent_pod()["status"]["containerStatuses"][0].clone();
            let crash = &agent["lastState"]["terminated"]["message"];
            // No use waiting for programs that the verifier refuses.
            assert!(!crash.to_string().contains("verification time"), "{crash}");
            let status = "-n byway rollout status daemonset/byway --timeout=5s";
            self.node.try_kubectl(status).is_ok()
        });
        self.node
            .wait_until("the old agent has gone", || self.agent_pods().len() == 1);
    }

    /// The agent's folder in the node's `/proc`.
    pub fn agent_process(&self) -> Option<PathBuf> {
        self.node.machine.process_with("cmdline", "--kube")
    }

    /// The newest.
    pub fn agent_pod(&self) -> Value {
        self.agent_pods().pop().unwrap_or_default()
    }

    pub fn agent_pods(&self) -> Vec<Value> {
        let query =
            format!("-n byway get pods {AGENT_PODS} --sort-by=.metadata.creationTimestamp -o json");
        let mut list: Value =
            serde_json::from_str(&self.node.kubectl(&query)).expect("a list of pods");
        serde_json::from_value(list["items"].take()).expect("pods")
    }

    /// A ConfigMap in byway's namespace.
    pub fn apply_routes(&self, name: &str, routes: &str) {
        self.node.apply(&json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"namespace": "byway", "name": name, "labels": {"byway/routes": "true"}},
            "data": {"routes.yaml": routes},
        }));
    }

    #[track_caller]
    pub fn status(&self) -> Status {
        let printed = self
            .node
            .kubectl("-n byway exec daemonset/byway -- byway status -o json");
        serde_json::from_str(&printed).expect(&printed)
    }
}

//! A real Kubernetes API server, with its etcd, on the lab's node.

use std::collections::BTreeMap;
use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use crate::http;
use crate::lab::addresses::{NODE, SERVICE_NET};
use crate::lab::{Byway, Host, Lab, Process, eventually, run, wait_until};

pub const NODE_NAME: &str = "node1";

/// Where [`Cluster::start_proxy`] listens, on the lab's node.
pub const KUBECTL_PROXY: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 8001);
const ETCD: &str = "http://127.0.0.1:2379";
const TOKEN: &str = "lab-admin";
/// The API server needs seconds of processor time to start, so it gets several times the usual wait.
const WAITS_FOR_START: usize = 5;

pub struct Cluster {
    node: Host,
    dir: PathBuf,
    program: &'static str,
    flags: Vec<String>,
    api_server: Option<Process>,
    etcd: Process,
}

impl Cluster {
    /// A ready API server that knows the node [`NODE_NAME`].
    pub fn start(lab: &Lab) -> Self {
        Self::start_with(lab, Vec::new())
    }

    /// With more flags for kube-apiserver.
    pub fn start_with(lab: &Lab, flags: Vec<String>) -> Self {
        Self::start_program(lab, "kube-apiserver", flags)
    }

    /// Kubernetes 1.30, the oldest that the chart's defaults install on.
    pub fn start_oldest(lab: &Lab) -> Self {
        Self::start_program(lab, "kube-apiserver-1.30", Vec::new())
    }

    fn start_program(lab: &Lab, program: &'static str, flags: Vec<String>) -> Self {
        let (node, dir) = (lab.node.clone(), lab.dir().join("kube"));
        fs::create_dir(&dir).expect("the cluster's folder");
        let mut etcd = node.command("etcd");
        // In the lab's /run, which is in memory.
        etcd.args(["--data-dir", "/run/etcd", "--logger", "zap"]);
        etcd.args([
            "--listen-client-urls",
            ETCD,
            "--advertise-client-urls",
            ETCD,
        ]);
        etcd.args(["--listen-peer-urls", "http://127.0.0.1:2380"]);
        let etcd = node.spawn("etcd", etcd);

        let mut cluster = Self {
            node,
            dir,
            program,
            flags,
            api_server: None,
            etcd,
        };
        cluster.write_credentials();
        cluster.start_api_server();
        cluster
            .apply(&json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE_NAME}}));
        cluster
    }

    /// Starts the API server on what etcd holds, and waits until it is ready.
    pub fn start_api_server(&mut self) {
        let dir = self.dir.display();
        let mut command = self.node.command(self.program);
        command.args([
            format!("--etcd-servers={ETCD}"),
            format!("--advertise-address={}", NODE.v4),
            format!("--service-cluster-ip-range={}", SERVICE_NET.v4),
            format!("--cert-dir={dir}"),
            format!("--token-auth-file={dir}/tokens.csv"),
            format!("--service-account-key-file={dir}/accounts.key"),
            format!("--service-account-signing-key-file={dir}/accounts.key"),
            "--service-account-issuer=https://kubernetes.default.svc".to_owned(),
            "--authorization-mode=Node,RBAC".to_owned(),
        ]);
        command.args(&self.flags);
        let mut server = self.node.spawn("kube-apiserver", command);
        let mut is_ready = || {
            assert_eq!(self.etcd.exit_status(), None, "etcd: {}", self.etcd.log());
            assert_eq!(
                server.exit_status(),
                None,
                "kube-apiserver: {}",
                server.log()
            );
            // kubectl is costly to start, so ask only once there is someone to answer.
            let listens = self.node.is_listening(6443);
            let answer =
                listens.then(|| self.command().args(["get", "--raw", "/readyz"]).output())?;
            answer
                .expect("running kubectl")
                .status
                .success()
                .then_some(())
        };
        let ready = (0..WAITS_FOR_START).any(|_| eventually(&mut is_ready).is_some());
        assert!(ready, "kube-apiserver is not ready: {}", server.log());
        self.api_server = Some(server);
    }

    pub fn kill_api_server(&mut self) {
        self.api_server.take().expect("a running API server");
    }

    /// The API server's certificate, with its authority. Without one, it makes both when it starts.
    pub fn certificate(&self) -> PathBuf {
        self.dir.join("apiserver.crt")
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.dir.join("kubeconfig")
    }

    /// Runs kubectl with `arguments`, split at white space. It must succeed.
    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        run(self.command().args(arguments.split_whitespace()), "")
    }

    #[track_caller]
    pub fn apply(&self, manifest: &Value) {
        self.apply_text(&manifest.to_string());
    }

    #[track_caller]
    pub fn apply_text(&self, manifests: &str) {
        run(
            self.command()
                .args(["apply", "--validate=false", "-f", "-"]),
            manifests,
        );
    }

    /// Creates or replaces a ConfigMap that is labelled for byway.
    #[track_caller]
    pub fn apply_routes(&self, namespace: &str, name: &str, keys: &[(&str, &str)]) {
        self.apply(&json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"namespace": namespace, "name": name, "labels": {"byway/routes": "true"}},
            "data": keys.iter().copied().collect::<BTreeMap<_, _>>(),
        }));
    }

    /// byway, set to run from the ConfigMaps in `namespace`. No agent runs yet.
    pub fn byway(&self, lab: &Lab, namespace: &str) -> Byway {
        let mut byway = lab.byway(&["--kube", "--namespace", namespace, "--node-name", NODE_NAME]);
        byway.launcher = launcher(&self.kubeconfig());
        byway
    }

    /// `kubectl proxy` with `flags`, which saves starting kubectl for each request.
    pub fn start_proxy(&self, flags: &[&str]) -> Process {
        let mut kubectl = self.command();
        kubectl.args(["proxy", "--port", &KUBECTL_PROXY.port().to_string()]);
        kubectl.args(flags);
        let proxy = self.node.spawn("kubectl-proxy", kubectl);
        wait_until("kubectl proxy listens", || {
            http::connect(&self.node, KUBECTL_PROXY).is_ok()
        });
        proxy
    }

    /// kubectl, as the cluster's administrator.
    pub fn command(&self) -> Command {
        let mut kubectl = self.node.command("kubectl");
        kubectl
            .env("KUBECONFIG", self.kubeconfig())
            .env("HOME", &self.dir)
            .env("NO_PROXY", "*");
        kubectl
    }

    fn write_credentials(&self) {
        let key = self
            .node
            .run("openssl ecparam -name prime256v1 -genkey -noout");
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "admin"}}],
            "users": [{"name": "admin", "user": {"token": TOKEN}}],
            "clusters": [{"name": "lab", "cluster": {
                "server": format!("https://{}:6443", NODE.v4),
                "certificate-authority": self.certificate(),
            }}],
        });
        for (name, text) in [
            ("accounts.key", key),
            (
                "tokens.csv",
                format!("{TOKEN},admin,admin,system:masters\n"),
            ),
            ("kubeconfig", kubeconfig.to_string()),
        ] {
            fs::write(self.dir.join(name), text).expect("a file in the cluster's folder");
        }
    }
}

/// For [`Byway::launcher`]. It drops the caller's proxy settings, which name a host outside the lab.
pub fn launcher(kubeconfig: &Path) -> Vec<String> {
    let kubeconfig = format!("KUBECONFIG={}", kubeconfig.display());
    ["env", "--ignore-environment", "NO_COLOR=1", &kubeconfig]
        .map(String::from)
        .into()
}

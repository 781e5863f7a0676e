//! A real Kubernetes node on the lab's node: kubelet, containerd, CNI, kube-proxy and CoreDNS.
//!
//! It keeps the lab's uplink and exits, so its pods reach the same internet and the same servers.
//! It enforces no resource limits: see `cgroup.rs`.

pub mod boot;
mod cgroup;
mod daemons;
pub mod image;
mod machine;
pub mod pod;

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use serde_json::{Value, json};

pub use self::machine::Machine;
use crate::kube::{Cluster, NODE_NAME};
use crate::lab::addresses::SERVICE;
use crate::lab::{Host, Lab, Process, run, show_tail};

pub const CLUSTER_DNS: Ipv4Addr = SERVICE.v4;

/// Several controllers take turns before anything shows, on a machine that they keep busy.
const PATIENCE: Duration = Duration::from_secs(180);
const PAUSE: Duration = Duration::from_millis(400);
const LOG_LINES_SHOWN: usize = 25;

#[derive(Clone, Copy)]
pub enum Cni {
    Bridge,
    Ptp,
}

#[derive(Clone, Copy)]
pub struct Plan {
    pub cni: Cni,
    /// kube-proxy's: `iptables` or `nftables`.
    pub proxy_mode: &'static str,
    /// The pods' IPv4 range.
    pub pods: &'static str,
    /// containerd 1.7 with NRI turned on, in place of 1.6.
    pub has_nri: bool,
}

/// Dropped in a panic, it prints the cluster's state and the logs.
pub struct Node {
    pub machine: Machine,
    daemons: Vec<(&'static str, Process)>,
    host: Host,
    dir: PathBuf,
    plan: Plan,
    kubeconfig: PathBuf,
    cluster: Option<Cluster>,
}

impl Node {
    /// A ready node with working cluster DNS, and with no BPF filesystem mounted.
    pub fn start(lab: &Lab, plan: &Plan) -> Self {
        let flags = [
            "--allow-privileged",
            "--kubelet-preferred-address-types=InternalIP",
        ];
        let cluster = Cluster::start_with(lab, flags.map(String::from).into());
        let mut node = Self::new(lab, plan, Some(cluster));
        node.start_controllers();
        node.start_containerd();
        node.import(&image::write(&node.dir));
        node.start_kubelet();
        node.kubectl(&format!(
            "patch node {NODE_NAME} --patch {}",
            json!({"spec": {"podCIDR": plan.pods}})
        ));
        node.wait_until("the node is ready", || {
            node.kubectl("get nodes --no-headers").contains(" Ready")
        });
        node.start_kube_proxy();
        node.start_coredns();
        node.wait_until("cluster DNS answers", || {
            let mut lookup = node.machine.command("busybox");
            lookup.args(["nslookup", "-type=a", "-timeout=1"]);
            lookup.args([
                "kubernetes.default.svc.cluster.local",
                &CLUSTER_DNS.to_string(),
            ]);
            outcome(&mut lookup).is_ok()
        });
        node
    }

    /// A node with no cluster, on which nothing runs yet.
    pub fn standalone(lab: &Lab, plan: &Plan) -> Self {
        Self::new(lab, plan, None)
    }

    /// Starts a standalone node's containerd and kubelet, with this static pod.
    pub fn run_static_pod(&mut self, pod: &Value) {
        self.start_containerd();
        self.import(&image::write(&self.dir));
        let manifests = self.dir.join("manifests");
        fs::create_dir(&manifests).expect("a folder for static pods");
        fs::write(manifests.join("pod.json"), pod.to_string()).expect("a static pod");
        self.start_kubelet();
    }

    fn new(lab: &Lab, plan: &Plan, cluster: Option<Cluster>) -> Self {
        let dir = lab.dir().join("node");
        fs::create_dir(&dir).expect("the node's folder");
        let node = Self {
            machine: Machine::start(&lab.node, &dir),
            daemons: Vec::new(),
            host: lab.node.clone(),
            plan: *plan,
            kubeconfig: cluster
                .as_ref()
                .map(Cluster::kubeconfig)
                .unwrap_or_default(),
            cluster,
            dir,
        };
        node.prepare_pod_network(plan);
        node
    }

    /// Ends all that runs on the node, and keeps only its disk. Its devices and firewall rules stay.
    pub fn reboot(&mut self) {
        let pods = self.host.run("ip -brief link show type veth");
        let devices = pods.lines().filter_map(|it| it.split('@').next());
        self.machine.cut_power();
        self.daemons.clear();
        for device in devices.filter(|it| it.starts_with("veth")) {
            // It may have gone with its pod.
            let _ = outcome(self.host.command("ip").args(["link", "delete", device]));
        }
        self.host
            .run("rm -rf /run/byway /run/containerd /run/netns /run/nri");
        self.host.run("conntrack --flush");
        self.machine = Machine::start(&self.host, &self.dir);
        self.machine.mount_bpffs();
        self.start_controllers();
        self.start_containerd();
        self.start_kubelet();
        self.start_kube_proxy();
    }

    fn prepare_pod_network(&self, plan: &Plan) {
        let plugin = match plan.cni {
            Cni::Bridge => {
                self.host.sysctl("bridge/bridge-nf-call-iptables", "1");
                json!({"type": "bridge", "isGateway": true, "hairpinMode": true})
            }
            Cni::Ptp => json!({"type": "ptp"}),
        };
        self.set_cni(plugin, json!({"subnet": plan.pods}));
        self.host.nft(&format!(
            "add rule inet masquerading postrouting oifname eth0 ip saddr {} masquerade",
            plan.pods
        ));
    }

    /// Gives containerd an image archive, the way that kind and k3s do.
    pub fn import(&self, archive: &Path) {
        let mut ctr = self.machine.command("ctr");
        run(
            ctr.args(["-n", "k8s.io", "images", "import"]).arg(archive),
            "",
        );
    }

    /// A program on the node that acts as the cluster's administrator.
    pub fn client(&self, program: impl AsRef<Path>) -> Command {
        crate::needs::require(program.as_ref());
        let mut command = self.machine.command(program.as_ref());
        command.env("KUBECONFIG", &self.kubeconfig);
        command.env("HOME", &self.dir);
        command
    }

    /// Runs kubectl with `arguments`, split at white space. It must succeed.
    #[track_caller]
    pub fn kubectl(&self, arguments: &str) -> String {
        run(
            self.client("kubectl").args(arguments.split_whitespace()),
            "",
        )
    }

    pub fn try_kubectl(&self, arguments: &str) -> Result<String, String> {
        outcome(self.client("kubectl").args(arguments.split_whitespace()))
    }

    #[track_caller]
    pub fn apply(&self, manifest: &Value) {
        let arguments = ["apply", "--validate=false", "-f", "-"];
        run(
            self.client("kubectl").args(arguments),
            &manifest.to_string(),
        );
    }

    /// Waits until pods can be made in it.
    pub fn create_namespace(&self, name: &str) {
        self.kubectl(&format!("create namespace {name}"));
        self.wait_until("the namespace has its account", || {
            let query = format!("-n {name} get serviceaccount default");
            self.try_kubectl(&query).is_ok()
        });
    }

    #[track_caller]
    pub fn wait_for<T>(&self, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(found) = probe() {
                return found;
            }
            assert!(
                start.elapsed() < PATIENCE,
                "waited {PATIENCE:?} in vain: {what}"
            );
            thread::sleep(PAUSE);
        }
    }

    #[track_caller]
    pub fn wait_until(&self, what: &str, mut holds: impl FnMut() -> bool) {
        self.wait_for(what, || holds().then_some(()));
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if !thread::panicking() {
            return;
        }
        let show = |title: &str, text: &str| show_tail(title, text, LOG_LINES_SHOWN);
        for (name, daemon) in &self.daemons {
            show(name, &daemon.log());
        }
        for query in [
            "get pods --all-namespaces -o wide",
            "get events --all-namespaces --sort-by=.lastTimestamp",
            "-n byway logs --selector=app.kubernetes.io/name=byway --all-containers --tail=25",
            "-n byway exec --pod-running-timeout=1s daemonset/byway -- byway status",
        ] {
            show(query, &self.try_kubectl(query).unwrap_or_else(|text| text));
        }
    }
}

/// What a command printed, with its diagnostics too if it failed.
pub fn outcome(command: &mut Command) -> Result<String, String> {
    crate::needs::require(command.get_program());
    // Not an `Err`, which a test that expects a refusal would take for one.
    let output = command.output();
    let output = output.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
    let printed = String::from_utf8_lossy(&output.stdout).into_owned();
    if output.status.success() {
        return Ok(printed);
    }
    Err(printed + &String::from_utf8_lossy(&output.stderr))
}

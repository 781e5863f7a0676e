//! The programs that make a node of the machine, and a cluster of the API server.

use std::{env, fs, path::PathBuf};

use serde_json::{Value, json};

use super::{CLUSTER_DNS, Node, image, outcome};
use crate::kube::NODE_NAME;
use crate::lab::addresses::{NODE, RESOLVER};
use crate::lab::find_program;

const CONTROLLERS: &str = "daemonset,endpointslice,garbagecollector,job,nodelifecycle,\
                           root-ca-cert-publisher,serviceaccount";

impl Node {
    pub(super) fn start_controllers(&mut self) {
        let authority = self.cluster.as_ref().expect("a cluster").certificate();
        let shared = [
            format!("--kubeconfig={}", self.kubeconfig.display()),
            "--leader-elect=false".to_owned(),
            "--secure-port=0".to_owned(),
        ];
        self.start_daemon("kube-scheduler", &shared);
        let own = [
            format!("--controllers={CONTROLLERS}"),
            format!("--root-ca-file={}", authority.display()),
        ];
        self.start_daemon("kube-controller-manager", &[&shared[..], &own].concat());
    }

    pub(super) fn start_containerd(&mut self) {
        let plugins = find_program("containerd").with_file_name("../lib/cni");
        let config = format!(
            r#"
            version = 2
            disabled_plugins = ["io.containerd.internal.v1.opt"]
            [plugins."io.containerd.grpc.v1.cri"]
            sandbox_image = "{}"
            # The node's cgroup has no controllers to set limits with.
            disable_cgroup = true
            # A profile would be loaded into the machine's kernel.
            disable_apparmor = true
            # Lowering the score takes CAP_SYS_RESOURCE, which a sandbox may withhold.
            restrict_oom_score_adj = true
            cni = {{ bin_dir = {plugins:?}, conf_dir = {:?} }}
            registry = {{ config_path = {:?} }}
            [plugins."io.containerd.nri.v1.nri"]
            disable = false
            "#,
            image::NAME,
            self.dir.join("cni"),
            self.dir.join("registries"),
        );
        self.start_configured("containerd", &config, &[]);
        self.wait_until("containerd answers", || {
            outcome(self.machine.command("ctr").arg("version")).is_ok()
        });
    }

    pub fn trust_registry(&self, name: &str, certificate: &str) {
        let folder = self.dir.join("registries").join(name);
        fs::create_dir_all(&folder).expect("a folder for the registry");
        fs::write(folder.join("ca.crt"), certificate).expect("a certificate");
    }

    /// Takes effect for new pods. `plugin` is a CNI plugin's configuration without its `ipam`.
    pub fn set_cni(&self, mut plugin: Value, range: Value) {
        plugin["ipam"] = json!({
            "type": "host-local",
            "ranges": [[range]],
            "routes": [{"dst": "0.0.0.0/0"}],
        });
        let network = json!({"cniVersion": "1.0.0", "name": plugin["type"], "plugins": [plugin]});
        let folder = self.dir.join("cni");
        fs::create_dir_all(&folder).expect("a folder for CNI");
        // In place, since containerd overlooks a file that is moved in.
        fs::write(folder.join("pods.conflist"), network.to_string()).expect("a CNI configuration");
    }

    pub(super) fn start_kubelet(&mut self) {
        let config = json!({
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            // Only the lab can reach it.
            "authentication": {"anonymous": {"enabled": true}, "webhook": {"enabled": false}},
            "authorization": {"mode": "AlwaysAllow"},
            "cgroupsPerQOS": false,
            "enforceNodeAllocatable": [],
            "localStorageCapacityIsolation": false,
            "evictionHard": {"memory.available": "1Mi"},
            "failSwapOn": false,
            "oomScoreAdj": 0,
            // There is no registry to pull a collected image from.
            "imageGCHighThresholdPercent": 100,
            "crashLoopBackOff": {"maxContainerRestartPeriod": "2s"},
            "featureGates": {"KubeletCrashLoopBackOffMax": true},
            "clusterDNS": [CLUSTER_DNS],
            "clusterDomain": "cluster.local",
            "volumePluginDir": "/var/lib/volume-plugins",
        });
        let pods = match self.cluster {
            Some(_) => format!("--kubeconfig={}", self.kubeconfig.display()),
            None => format!("--pod-manifest-path={}/manifests", self.dir.display()),
        };
        let flags = [pods, format!("--node-ip={}", NODE.v4)];
        self.start_configured("kubelet", &config.to_string(), &flags);
    }

    pub(super) fn start_kube_proxy(&mut self) {
        let plan = self.plan;
        let config = json!({
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": self.kubeconfig},
            "hostnameOverride": NODE_NAME,
            "mode": plan.proxy_mode,
            "clusterCIDR": plan.pods,
            "oomScoreAdj": 0,
            // Zero leaves the machine's settings alone.
            "conntrack": {"maxPerCore": 0, "tcpEstablishedTimeout": "0s", "tcpCloseWaitTimeout": "0s"},
        });
        self.start_configured("kube-proxy", &config.to_string(), &[]);
    }

    /// It knows the cluster's Services, and asks the lab's resolver for the rest.
    pub(super) fn start_coredns(&self) {
        let corefile = format!(
            ".:53 {{\n errors\n ready\n kubernetes cluster.local\n forward . {}\n}}\n",
            RESOLVER.v4
        );
        fs::write(self.dir.join("Corefile"), corefile).expect("a Corefile");
        let mounts = [
            (find_program("coredns"), "/coredns"),
            (self.dir.join("Corefile"), "/Corefile"),
        ];
        let mut pod = super::pod::manifest("kube-system", "coredns", &mounts);
        pod["metadata"]["labels"] = json!({"k8s-app": "kube-dns"});
        pod["spec"]["serviceAccountName"] = json!("coredns");
        pod["spec"]["tolerations"] = json!([{"key": "byway/not-ready", "operator": "Exists"}]);
        let container = &mut pod["spec"]["containers"][0];
        container["command"] = json!(["/coredns", "-conf", "/Corefile"]);
        container["readinessProbe"] =
            json!({"httpGet": {"path": "/ready", "port": 8181}, "periodSeconds": 1});
        let metadata = json!({"name": "coredns", "namespace": "kube-system"});
        self.apply(&json!({"apiVersion": "v1", "kind": "List", "items": [
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata},
            {
                "apiVersion": "rbac.authorization.k8s.io/v1",
                "kind": "ClusterRoleBinding",
                "metadata": {"name": "coredns"},
                "roleRef": {"kind": "ClusterRole", "name": "cluster-admin"},
                "subjects": [{"kind": "ServiceAccount", "name": "coredns", "namespace": "kube-system"}],
            },
            {
                "apiVersion": "v1",
                "kind": "Service",
                "metadata": {"name": "kube-dns", "namespace": "kube-system"},
                "spec": {
                    "clusterIP": CLUSTER_DNS,
                    "selector": {"k8s-app": "kube-dns"},
                    "ports": [{"name": "udp", "port": 53, "protocol": "UDP"}, {"name": "tcp", "port": 53}],
                },
            },
            pod,
        ]}));
    }

    fn start_configured(&mut self, program: &'static str, config: &str, flags: &[String]) {
        let file = self.dir.join(format!("{program}.conf"));
        fs::write(&file, config).expect("a file in the node's folder");
        let config = [format!("--config={}", file.display())];
        self.start_daemon(program, &[&config, flags].concat());
    }

    fn start_daemon(&mut self, program: &'static str, arguments: &[String]) {
        let mut command = self.machine.command(program);
        if program == "containerd" && self.plan.has_nri {
            let tools = env::var_os("BYWAY_TOOLS").expect("BYWAY_TOOLS, from `cargo xtask test`");
            command = self
                .machine
                .command(PathBuf::from(tools).join("containerd-1.7/usr/bin/containerd"));
        }
        command.args(arguments);
        self.daemons
            .push((program, self.host.spawn(program, command)));
    }
}

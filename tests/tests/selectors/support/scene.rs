//! The set-up that every case starts from.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use byway_tests::{kube, vm};

use super::{relay::Relay, *};

/// Where every [`Scene`]'s servers listen.
pub const PORT: u16 = 80;

/// Like [`PUBLIC`], each has a server on the internet and one behind the exit.
pub const SECOND: Dual = PUBLIC.sibling(8);
pub const THIRD: Dual = PUBLIC.sibling(9);

/// The API server as the node sees it: on the internet, and within 100.64.0.0/10.
pub const API_SERVER: Ipv4Addr = Ipv4Addr::new(100, 70, 0, 1);

/// A node of the shared cluster, with the exit `exit0` and a server at [`PRIVATE`] behind it.
pub struct Scene {
    // First, so that on a failure it reports while the rest still stands.
    pub byway: Byway,
    pub exit: Exit,
    pub api: Arc<ControlPlane>,
    /// Also the name of the operator's namespace.
    pub node_name: String,
    /// Two namespaces for pods.
    pub blue: String,
    pub green: String,
    pub cni_results: PathBuf,
    relay: Option<Relay>,
    _servers: Vec<Server>,
    pub lab: Lab,
}

/// A Pod in the API server.
pub struct PodObject {
    /// `namespace/name`.
    pub id: String,
    pub path: String,
    pub uid: String,
}

fn unique(prefix: &str) -> String {
    static MADE: AtomicU32 = AtomicU32::new(0);
    let place = if vm::is_guest() { "guest-" } else { "" };
    format!("{place}{prefix}{}", MADE.fetch_add(1, Ordering::Relaxed))
}

impl Scene {
    /// With no pod and no agent yet.
    pub fn new(network: PodNetwork) -> Self {
        let (api, lab) = (ControlPlane::shared(), Lab::new(network));
        let [node_name, blue, green] = ["node", "blue", "green"].map(unique);
        for namespace in [&node_name, &blue, &green] {
            api.add_namespace(namespace);
        }
        api.apply(
            &format!("/api/v1/nodes/{node_name}"),
            json!({"apiVersion": "v1", "kind": "Node"}),
        );

        let exit = lab.exit(Ethernet, "exit0");
        let mut servers = vec![Server::start(&exit.servers, PRIVATE, PORT)];
        for address in [PUBLIC, SECOND, THIRD] {
            let hosts = [&lab.internet, &exit.servers];
            servers.extend(hosts.map(|host| Server::start(host, address, PORT)));
        }
        lab.internet.ip(&format!("address add {API_SERVER} dev lo"));

        let cni_results = lab.dir().join("cni/results");
        fs::create_dir(lab.dir().join("cni")).unwrap();
        let mut byway = lab.byway(&[
            "--kube",
            &format!("--namespace={node_name}"),
            &format!("--node-name={node_name}"),
            &format!("--cni-results={}", cni_results.display()),
        ]);
        byway.launcher = kube::launcher(&write_kubeconfig(&api, &lab));
        let mut scene = Self {
            byway,
            exit,
            api,
            node_name,
            blue,
            green,
            cni_results,
            relay: None,
            _servers: servers,
            lab,
        };
        scene.restore_api_server();
        scene
    }

    #[track_caller]
    pub fn start(&mut self, config: &str) {
        self.api.apply_routes(&self.node_name, "operator", config);
        self.byway.start();
    }

    /// Changes the operator's ConfigMap, and waits until that is in the kernel.
    #[track_caller]
    pub fn edit(&self, config: &str) {
        self.api.apply_routes(&self.node_name, "operator", config);
        self.wait_for_configmaps();
    }

    /// A watch keeps its order, so once a new ConfigMap shows, so do all earlier writes.
    #[track_caller]
    pub fn wait_for_configmaps(&self) {
        let name = unique("marker");
        let marker = format!("routes: [{{name: {name}, match: 203.0.113.1, via: direct}}]");
        self.api.apply_routes(&self.node_name, "marker", &marker);
        wait_until("the ConfigMaps are in the kernel", || {
            self.route(&name).is_some()
        });
    }

    pub fn route(&self, name: &str) -> Option<report::Route> {
        let mut routes = self.byway.routes().into_iter();
        routes.find(|route| route.name == name)
    }

    pub fn take_api_server_down(&mut self) {
        self.relay = None;
    }

    pub fn restore_api_server(&mut self) {
        let address = SocketAddr::from((API_SERVER, 6443));
        self.relay = Some(Relay::start(&self.lab.internet, address, &self.api));
    }

    pub fn patch_node(&self, change: Value) {
        let path = format!("/api/v1/nodes/{}", self.node_name);
        self.api.patch(&path, change);
    }

    /// A Pod with the label `app`, bound to this node, that has no address yet.
    pub fn schedule(&self, namespace: &str, app: &str) -> PodObject {
        let name = unique("pod");
        let path = format!("/api/v1/namespaces/{namespace}/pods/{name}");
        self.api.apply(
            &path,
            json!({
                "apiVersion": "v1", "kind": "Pod",
                "metadata": {"labels": {"app": app}},
                "spec": {"nodeName": self.node_name, "containers": [{"name": "a", "image": "a"}]},
            }),
        );
        let stored = self.api.patch(&path, json!({}));
        PodObject {
            id: format!("{namespace}/{name}"),
            uid: stored["metadata"]["uid"].as_str().unwrap().to_owned(),
            path,
        }
    }

    /// Schedules a Pod, and writes the status that a kubelet would once `pod`'s network is up.
    pub fn declare(&self, pod: &Pod, namespace: &str, app: &str) -> PodObject {
        let object = self.schedule(namespace, app);
        let now = run(Command::new("date").args(["-u", "+%FT%TZ"]), "");
        let addresses = pod.reported_addresses();
        let status = json!({
            "phase": "Running",
            "podIP": addresses[0],
            "podIPs": addresses.iter().map(|ip| json!({"ip": ip})).collect::<Value>(),
            "conditions": [{
                "type": "PodReadyToStartContainers", "status": "True",
                "lastTransitionTime": now.trim(),
            }],
        });
        let path = format!("{}/status", object.path);
        self.api.patch(&path, json!({"status": status}));
        object
    }

    /// Caches a CNI's `result` as libcni does for the container runtime.
    pub fn record(&self, object: &PodObject, result: Value) {
        let (namespace, name) = object.id.split_once('/').unwrap();
        let record = json!({
            "kind": "cniCacheV1",
            "containerId": name,
            "config": "e30=",
            "ifName": "eth0",
            "networkName": "pods",
            "cniArgs": [
                ["IgnoreUnknown", "1"],
                ["K8S_POD_NAMESPACE", namespace],
                ["K8S_POD_NAME", name],
                ["K8S_POD_INFRA_CONTAINER_ID", name],
                ["K8S_POD_UID", object.uid],
            ],
            "result": result,
        });
        fs::create_dir_all(&self.cni_results).unwrap();
        let file = self.cni_results.join(format!("pods-{name}-eth0"));
        fs::write(file, record.to_string()).unwrap();
    }

    /// A running pod that the agent has identified.
    #[track_caller]
    pub fn pod(&self, namespace: &str, app: &str) -> (Pod, PodObject) {
        let pod = self.lab.pod();
        let object = self.declare(&pod, namespace, app);
        self.wait_for_identity(&pod, &object);
        (pod, object)
    }

    /// That of all the pod's interfaces.
    pub fn identity_of(&self, pod: &Pod) -> Option<String> {
        let mut own = self.byway.status().interfaces;
        own.retain(|it| {
            pod.address
                .both()
                .iter()
                .any(|own| it.addresses.contains(own))
        });
        own.dedup_by_key(|it| it.pod.clone());
        own.pop().filter(|_| own.is_empty())?.pod
    }

    #[track_caller]
    pub fn wait_for_identity(&self, pod: &Pod, object: &PodObject) {
        self.byway.wait_for_pod(pod);
        wait_until(&format!("{} is known as {}", pod.name(), object.id), || {
            self.identity_of(pod).as_ref() == Some(&object.id)
        });
    }

    /// TCP and UDP, in both families, go through the exit.
    #[track_caller]
    pub fn assert_routed(&self, sender: &Host, to: Dual) -> Vec<Connection> {
        let mut open = Vec::new();
        for (family, transport) in families_and_transports() {
            let connection = through(&self.exit, sender, transport, to.at(family, PORT));
            connection.echo(1000).unwrap();
            open.push(connection);
        }
        open
    }

    /// TCP and UDP, in both families, leave by the uplink.
    #[track_caller]
    pub fn assert_direct(&self, sender: &Host, to: Dual) -> Vec<Connection> {
        let mut open = Vec::new();
        for (family, transport) in families_and_transports() {
            let connection = direct(sender, transport, to.at(family, PORT));
            connection.echo(1000).unwrap();
            open.push(connection);
        }
        open
    }

    /// Waits until new connections to `to` arrive at `host`.
    #[track_caller]
    pub fn wait_for_path(&self, sender: &Host, to: Dual, host: &Host) {
        for family in Family::BOTH {
            wait_until(
                &format!("{} reaches {}", sender.name(), host.name()),
                || {
                    let connection = sender.connect(Tcp, to.at(family, PORT));
                    connection.is_ok_and(|connection| connection.seen.host == host.name())
                },
            );
        }
    }

    /// `send` sends so many packets, and each is dropped for want of an identity.
    #[track_caller]
    pub fn assert_held<T>(&self, packets: u64, send: impl FnOnce() -> T) -> T {
        self.assert_dropped("unidentified_pod", packets, send)
    }

    #[track_caller]
    pub fn assert_dropped<T>(&self, reason: &str, packets: u64, send: impl FnOnce() -> T) -> T {
        let before = self.byway.drops(reason);
        let sent = send();
        wait_until(&format!("the packets are dropped as {reason}"), || {
            self.byway.drops(reason) >= before + packets
        });
        sent
    }

    #[track_caller]
    pub fn assert_no_leak(&self) {
        self.lab.assert_no_leak();
    }
}

/// The route `git`, for [`PUBLIC`] and [`PRIVATE`], with more `fields`.
pub fn git_route(fields: &str) -> String {
    let matches = [PUBLIC.both(), PRIVATE.both()].concat();
    config(&[&format!(
        "name: git, match: {}, via: tunnel, {fields}",
        json!(matches)
    )])
}

/// [`git_route`] for the pods labelled `app=git`.
pub fn for_git_pods() -> String {
    git_route("from: {labels: app=git}")
}

fn write_kubeconfig(api: &ControlPlane, lab: &Lab) -> PathBuf {
    let original = fs::read(&api.kubeconfig).unwrap();
    let mut kubeconfig: Value = serde_json::from_slice(&original).unwrap();
    let cluster = &mut kubeconfig["clusters"][0]["cluster"];
    cluster["server"] = format!("https://{API_SERVER}:6443").into();
    cluster["tls-server-name"] = "kubernetes.default.svc".into();
    let path = lab.dir().join("kubeconfig");
    fs::write(&path, kubeconfig.to_string()).unwrap();
    path
}

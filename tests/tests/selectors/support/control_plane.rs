//! One API server for all cases, in a lab of its own. Each case has its own Node and namespaces.

use std::{
    env,
    net::{Ipv4Addr, TcpStream},
    path::PathBuf,
    process::Command,
    sync::{Arc, Mutex},
};

use byway_tests::{
    harness::Guest,
    http,
    kube::{Cluster, KUBECTL_PROXY},
    vm,
};

use super::*;

/// A Service range and a pod range that lie within 100.64.0.0/10.
pub const SHARED_SPACE_SERVICES: &str = "100.71.0.0/16";
pub const SHARED_SPACE_PODS: &str = "100.72.0.0/16";

/// The two ends of the wire to a guest, which uses the API server of the test that booted it.
const GUEST_LINK: [Ipv4Addr; 2] = [Ipv4Addr::new(10, 8, 0, 1), Ipv4Addr::new(10, 8, 0, 2)];
const KUBECONFIG: &str = "BYWAY_TEST_KUBECONFIG";

static SHARED: Mutex<Option<Arc<ControlPlane>>> = Mutex::new(None);

pub struct ControlPlane {
    pub kubeconfig: PathBuf,
    /// `kubectl proxy`, the cluster and its lab. A guest has none.
    own: Option<(Process, Cluster, Lab)>,
}

impl ControlPlane {
    pub fn shared() -> Arc<Self> {
        extern "C" fn stop() {
            drop(SHARED.lock().map(|mut shared| shared.take()));
        }
        let mut shared = SHARED.lock().expect("the API server did not start");
        Arc::clone(shared.get_or_insert_with(|| {
            // SAFETY: `stop` takes no argument, and is part of the program until it ends.
            assert_eq!(unsafe { libc::atexit(stop) }, 0);
            Arc::new(if vm::is_guest() {
                Self::join()
            } else {
                Self::start()
            })
        }))
    }

    fn start() -> Self {
        let lab = Lab::default();
        let cluster = Cluster::start(&lab);
        let api = Self {
            kubeconfig: cluster.kubeconfig(),
            own: Some((cluster.start_proxy(&["--address=0.0.0.0"]), cluster, lab)),
        };
        api.apply(
            "/apis/networking.k8s.io/v1/servicecidrs/more",
            json!({
                "apiVersion": "networking.k8s.io/v1", "kind": "ServiceCIDR",
                "spec": {"cidrs": [SHARED_SPACE_SERVICES, SERVICE_NET.v6]},
            }),
        );
        api.apply(
            "/api/v1/namespaces/kube-system/configmaps/kube-proxy",
            json!({
                "apiVersion": "v1", "kind": "ConfigMap",
                "data": {"config.conf": format!("clusterCIDR: {SHARED_SPACE_PODS}")},
            }),
        );
        api
    }

    fn join() -> Self {
        let address = format!("ip address add {}/24 dev eth0", GUEST_LINK[1]);
        for line in ["modprobe virtio_net", &address, "ip link set eth0 up"] {
            run_line(line, |program| Command::new(program));
        }
        Self {
            kubeconfig: env::var_os(KUBECONFIG).expect(KUBECONFIG).into(),
            own: None,
        }
    }

    pub fn boot(&self, guest: Guest, kernel: vm::Kernel) {
        let (.., lab) = self.own.as_ref().expect("a guest boots no other");
        let tap = vm::Tap::new(&lab.node, &format!("{}/24", GUEST_LINK[0]));
        let path = self.kubeconfig.display().to_string();
        guest.boot(kernel, &tap, &[(KUBECONFIG, &path)]);
    }

    /// To a port of the API server's host.
    pub fn connect(&self, port: u16) -> TcpStream {
        let connected = match &self.own {
            Some((.., lab)) => lab.node.enter(|| TcpStream::connect(NODE.at(V4, port))),
            None => TcpStream::connect((GUEST_LINK[0], port)),
        };
        connected.unwrap()
    }

    /// Creates the object at `path`, or makes it so.
    #[track_caller]
    pub fn apply(&self, path: &str, mut object: Value) {
        object["metadata"]["name"] = path.rsplit('/').next().into();
        let request = format!("PATCH {path}?fieldManager=test&force=true");
        self.ask(&request, "application/apply-patch+yaml", &object);
    }

    #[track_caller]
    pub fn patch(&self, path: &str, change: Value) -> Value {
        let request = format!("PATCH {path}");
        self.ask(&request, "application/merge-patch+json", &change)
    }

    #[track_caller]
    pub fn delete(&self, path: &str) {
        let at_once = json!({"gracePeriodSeconds": 0});
        self.ask(&format!("DELETE {path}"), "application/json", &at_once);
    }

    /// With the ServiceAccount that a controller would add, without which no pod is admitted.
    pub fn add_namespace(&self, name: &str) {
        let path = format!("/api/v1/namespaces/{name}");
        self.apply(&path, json!({"apiVersion": "v1", "kind": "Namespace"}));
        self.apply(
            &format!("{path}/serviceaccounts/default"),
            json!({"apiVersion": "v1", "kind": "ServiceAccount"}),
        );
    }

    pub fn apply_routes(&self, namespace: &str, name: &str, text: &str) {
        self.apply(
            &format!("/api/v1/namespaces/{namespace}/configmaps/{name}"),
            json!({
                "apiVersion": "v1", "kind": "ConfigMap",
                "metadata": {"labels": {"byway/routes": "true"}},
                "data": {"routes.yaml": text},
            }),
        );
    }

    #[track_caller]
    fn ask(&self, request: &str, content_type: &str, body: &Value) -> Value {
        let stream = self.connect(KUBECTL_PROXY.port());
        let answer = http::send_as(stream, request, content_type, &body.to_string()).unwrap();
        assert!((200..210).contains(&answer.status), "{request}: {answer:?}");
        serde_json::from_str(&answer.body).unwrap()
    }
}

//! One API server for all cases, in a lab of its own. Each case has its own Node and namespaces.

use std::sync::{Arc, Mutex};

use byway_tests::{
    http,
    kube::{Cluster, KUBECTL_PROXY},
};

use super::*;

/// A Service range and a pod range that lie within 100.64.0.0/10.
pub const SHARED_SPACE_SERVICES: &str = "100.71.0.0/16";
pub const SHARED_SPACE_PODS: &str = "100.72.0.0/16";

static SHARED: Mutex<Option<Arc<ControlPlane>>> = Mutex::new(None);

pub struct ControlPlane {
    _proxy: Process,
    pub cluster: Cluster,
    pub lab: Lab,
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
            Arc::new(Self::start())
        }))
    }

    fn start() -> Self {
        let lab = Lab::default();
        let cluster = Cluster::start(&lab);
        let api = Self {
            _proxy: cluster.start_proxy(&[]),
            cluster,
            lab,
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
        let stream = http::connect(&self.lab.node, KUBECTL_PROXY).unwrap();
        let answer = http::send_as(stream, request, content_type, &body.to_string()).unwrap();
        assert!((200..210).contains(&answer.status), "{request}: {answer:?}");
        serde_json::from_str(&answer.body).unwrap()
    }
}

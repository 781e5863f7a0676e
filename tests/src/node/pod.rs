//! Pods that kubelet runs.

use std::fs::File;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use nix::sched::{CloneFlags, setns};
use serde_json::{Value, json};
use socket2::{Domain, Socket};

use super::{Node, image};
use crate::lab::{Connection, PATIENCE, Transport};

/// Each pod has its own name in this variable, which is how its process is found.
const MARKER: &str = "LAB_POD";

/// A pod that sleeps, with the machine's `/usr` and each of `mounts` at the path beside it.
pub fn manifest(namespace: &str, name: &str, mounts: &[(PathBuf, &str)]) -> Value {
    let all = [&[("/usr".into(), "/usr")], mounts].concat();
    let (volumes, mounts): (Vec<Value>, Vec<Value>) = all
        .iter()
        .enumerate()
        .map(|(index, (from, to))| {
            let name = format!("mount{index}");
            (
                json!({"name": name, "hostPath": {"path": from}}),
                json!({"name": name, "mountPath": to, "readOnly": true}),
            )
        })
        .unzip();
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"namespace": namespace, "name": name},
        "spec": {
            "terminationGracePeriodSeconds": 0,
            "volumes": volumes,
            "containers": [{
                "name": "main",
                "image": image::NAME,
                "env": [{"name": MARKER, "value": format!("{namespace}/{name}")}],
                "volumeMounts": mounts,
            }],
        },
    })
}

/// The network of a running pod.
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub address: IpAddr,
    network: File,
}

impl Node {
    /// Waits until the pod runs and the API knows its address.
    #[track_caller]
    pub fn running(&self, namespace: &str, name: &str) -> Pod {
        let marker = format!("{MARKER}={namespace}/{name}");
        let process = self.wait_for(&format!("{name} runs"), || {
            self.machine.process_with("environ", &marker)
        });
        let address = self.wait_for(&format!("{name} has an address"), || {
            let query = format!("-n {namespace} get pod {name} -o jsonpath={{.status.podIP}}");
            self.kubectl(&query).parse().ok()
        });
        Pod {
            namespace: namespace.to_owned(),
            name: name.to_owned(),
            address,
            network: File::open(process.join("ns/net")).expect("the pod's network"),
        }
    }

    /// Runs a bash script with `kubectl exec`. Gives what it printed, or what it complained of.
    pub fn exec(&self, pod: &Pod, script: &str) -> Result<String, String> {
        let mut kubectl = self.client("kubectl");
        kubectl.args(["-n", &pod.namespace, "exec", &pod.name, "--"]);
        super::outcome(kubectl.args(["timeout", "60", "bash", "-ec", script]))
    }
}

impl Pod {
    /// Runs `job` on a thread in the pod's network. A socket made there stays in the pod.
    pub fn enter<T: Send>(&self, job: impl FnOnce() -> T + Send) -> T {
        let inside = || {
            setns(&self.network, CloneFlags::CLONE_NEWNET).expect("the pod's network");
            job()
        };
        std::thread::scope(|scope| scope.spawn(inside).join()).expect("a job in a pod")
    }

    /// Opens a connection to a [`Server`](crate::lab::Server).
    pub fn connect(&self, transport: Transport, to: SocketAddr) -> io::Result<Connection> {
        self.connect_within(PATIENCE, transport, to)
    }

    pub fn connect_within(
        &self,
        patience: Duration,
        transport: Transport,
        to: SocketAddr,
    ) -> io::Result<Connection> {
        let domain = Domain::for_address(to);
        let socket = self.enter(|| Socket::new(domain, transport.socket_type(), None))?;
        socket.set_read_timeout(Some(patience))?;
        socket.set_write_timeout(Some(patience))?;
        Connection::open(socket, to)
    }
}

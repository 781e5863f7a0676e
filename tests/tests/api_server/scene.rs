//! A node with a pod and a tunnel, in a cluster where byway is installed.

use std::fs;
use std::io::ErrorKind;
use std::path::PathBuf;

use byway_tests::in_cluster::{self, NAMESPACE, Request};
use byway_tests::kube::Cluster;
use byway_tests::lab::addresses::{ANY, PRIVATE};
use byway_tests::lab::{Byway, Dual, Exit, ExitKind, Family, Lab, Pod, Server, Transport};
use serde_json::Value;

pub const PORT: u16 = 7;
pub const EXITS: &str = "exits:\n  tunnel: {interface: tunnel0}\n";

pub struct Scene {
    /// Not started.
    pub byway: Byway,
    pub cluster: Cluster,
    pub pod: Pod,
    audit_log: PathBuf,
    _server: Server,
    tunnel: Exit,
    pub lab: Lab,
}

impl Scene {
    pub fn new() -> Self {
        Self::with_flags(Vec::new())
    }

    /// With more flags for kube-apiserver.
    pub fn with_flags(flags: Vec<String>) -> Self {
        let lab = Lab::default();
        let (pod, tunnel) = (lab.pod(), lab.exit(ExitKind::Ethernet, "tunnel0"));
        let audit_log = lab.dir().join("audit.log");
        let flags = [flags, in_cluster::audit_flags(&audit_log)].concat();
        let cluster = Cluster::start_with(&lab, flags);
        in_cluster::install(&lab, &cluster);
        cluster.apply_routes(NAMESPACE, "exits", &[("exits", EXITS)]);
        Self {
            byway: in_cluster::byway(&lab),
            _server: Server::start(
                &tunnel.servers,
                Dual {
                    v4: ANY.v4,
                    ..PRIVATE
                },
                PORT,
            ),
            cluster,
            pod,
            audit_log,
            tunnel,
            lab,
        }
    }

    /// Unless an earlier scenario has left one running.
    pub fn ensure_agent(&mut self) {
        if !self.byway.is_started() {
            self.byway.start();
        }
    }

    pub fn ensure_no_agent(&mut self) {
        if self.byway.is_started() {
            self.byway.stop();
        }
    }

    /// Makes the ConfigMap `name` hold one route.
    pub fn route(&self, name: &str, matching: impl ToString) {
        let matching = matching.to_string();
        let text = format!("routes:\n  - {{name: only, match: {matching}, via: tunnel}}\n");
        self.cluster
            .apply_routes(NAMESPACE, name, &[("routes", &text)]);
    }

    pub fn delete(&self, name: &str) {
        self.cluster
            .kubectl(&format!("delete configmap {name} --namespace {NAMESPACE}"));
    }

    /// Whether a connection to an address behind the tunnel goes through it, or is left alone.
    #[track_caller]
    pub fn is_routed(&self, server: Dual) -> bool {
        match self
            .pod
            .connect(Transport::Tcp, server.at(Family::V4, PORT))
        {
            Ok(connection) => connection.seen.from.ip() == self.tunnel.address.v4,
            Err(error) if error.kind() == ErrorKind::NetworkUnreachable => false,
            // Its route has gone just as it opened.
            Err(error) if error.kind() == ErrorKind::ConnectionReset => {
                let again = self
                    .pod
                    .connect(Transport::Tcp, server.at(Family::V4, PORT));
                let again = again.expect_err("reset, though still routed");
                assert_eq!(again.kind(), ErrorKind::NetworkUnreachable);
                false
            }
            Err(error) => panic!("{}: {error}", server.v4),
        }
    }

    /// Of the first few hosts behind the tunnel.
    pub fn routed_hosts(&self) -> Vec<u8> {
        (1..=5)
            .filter(|host| self.is_routed(PRIVATE.sibling(*host)))
            .collect()
    }

    pub fn stored_view(&self) -> Value {
        let text = fs::read_to_string(self.byway.state_dir.join("cluster.json"));
        text.unwrap().parse().unwrap()
    }

    pub fn requests(&self, action: &str) -> Vec<Request> {
        let requests = in_cluster::requests(&self.audit_log).into_iter();
        requests
            .filter(|request| request.action == action)
            .collect()
    }
}

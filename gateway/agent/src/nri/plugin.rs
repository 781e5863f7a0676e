//! What the plugin does when the runtime starts it, a pod or a container.
//!
//! It must never be in an unrelated pod's way. So it answers within the runtime's two seconds, and
//! takes each failure of its own for a reason to do nothing.

use std::{
    collections::BTreeMap,
    fs::{DirBuilder, File},
    io,
    os::unix::{fs::DirBuilderExt, net::UnixStream, process::CommandExt},
    path::PathBuf,
    process::{Child, Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;
use byway_api::{
    basis::Definitions,
    report::Report,
    stored::{Sandboxes, Standby},
};
use byway_config::{Mode, Route, Via};
use byway_core::endpoints::pods::Pod;
use byway_io::{clock, data::DataDir, state::STANDBY_LOG};
use prost::Message;

use super::{
    NAME,
    ttrpc::{Connection, Request, Status},
};
use crate::views::Node;

const RUN_POD_SANDBOX: i32 = 1;
const STOP_POD_SANDBOX: i32 = 2;
const CREATE_CONTAINER: i32 = 4;
const UNIMPLEMENTED: i32 = 12;
const UNAVAILABLE: i32 = 14;

const LONGEST_ANSWER: Duration = Duration::from_millis(1200);
/// For so long after its start, it holds back the pods that a route selects.
const LONGEST_HOLD: Duration = Duration::from_secs(120);
/// With no agent for this long, byway has been removed, and the next boot starts without its routes.
const ABANDONED_AFTER_SECONDS: u64 = 24 * 3600;

#[derive(Message)]
struct Registration {
    #[prost(string, tag = 1)]
    name: String,
    #[prost(string, tag = 2)]
    index: String,
}

#[derive(Message)]
struct Subscription {
    #[prost(int32, tag = 2)]
    events: i32,
}

#[derive(Message)]
struct Synchronize {
    #[prost(bool, tag = 3)]
    has_more: bool,
}

#[derive(Message)]
struct Synchronized {
    #[prost(bool, tag = 2)]
    wants_more: bool,
}

#[derive(Message)]
struct StateChange {
    #[prost(int32, tag = 1)]
    event: i32,
    #[prost(message, required, tag = 2)]
    pod: Sandbox,
}

#[derive(Message)]
struct CreateContainer {
    #[prost(message, required, tag = 1)]
    pod: Sandbox,
}

#[derive(Message)]
struct Sandbox {
    #[prost(string, tag = 2)]
    name: String,
    #[prost(string, tag = 3)]
    uid: String,
    #[prost(string, tag = 4)]
    namespace: String,
    #[prost(btree_map = "string, string", tag = 5)]
    labels: BTreeMap<String, String>,
    #[prost(message, required, tag = 8)]
    linux: Linux,
}

#[derive(Message)]
struct Linux {
    #[prost(message, repeated, tag = 5)]
    namespaces: Vec<Namespace>,
}

#[derive(Message)]
struct Namespace {
    #[prost(string, tag = 1)]
    kind: String,
}

impl Sandbox {
    /// `None` on the host's network, as the agent's own pod is.
    fn into_pod(mut self) -> Option<Pod> {
        self.labels
            .retain(|key, _| !key.starts_with("io.kubernetes.pod."));
        let has_network = self.linux.namespaces.iter().any(|it| it.kind == "network");
        has_network.then(|| Pod {
            uid: self.uid,
            namespace: self.namespace,
            name: self.name,
            labels: self.labels,
            ..Pod::default()
        })
    }
}

struct Plugin {
    /// As installed, which an upgrade replaces.
    program: PathBuf,
    node: Node,
    data: DataDir,
    started_at: Instant,
    standby: Option<Child>,
}

/// Returns when the runtime stops.
pub fn serve(socket: UnixStream, program: PathBuf, node: Node, data: DataDir) -> io::Result<()> {
    let (index, name) = NAME.split_once('-').unwrap_or_default();
    let mut connection = Connection::new(socket);
    connection.call(&Request {
        service: "nri.pkg.api.v1alpha1.Runtime".to_owned(),
        method: "RegisterPlugin".to_owned(),
        payload: Registration {
            name: name.to_owned(),
            index: index.to_owned(),
        }
        .encode_to_vec(),
    })?;
    let mut plugin = Plugin {
        program,
        node,
        data,
        started_at: Instant::now(),
        standby: None,
    };
    connection.serve(|request| plugin.answer(request))
}

impl Plugin {
    fn answer(&mut self, request: &Request) -> Result<Vec<u8>, Status> {
        let (payload, deadline) = (&request.payload[..], Instant::now() + LONGEST_ANSWER);
        match &*request.method {
            "Configure" => {
                let events =
                    [RUN_POD_SANDBOX, STOP_POD_SANDBOX, CREATE_CONTAINER].map(|it| 1 << (it - 1));
                return Ok(Subscription {
                    events: events.iter().sum(),
                }
                .encode_to_vec());
            }
            "Synchronize" => {
                let _ = self.ensure_agent();
                let wants_more = Synchronize::decode(payload).is_ok_and(|it| it.has_more);
                return Ok(Synchronized { wants_more }.encode_to_vec());
            }
            "StateChange" => {
                let StateChange { event, pod } = StateChange::decode(payload).unwrap_or_default();
                if let Some(pod) = pod.into_pod() {
                    let _ = self.note(&pod, event == RUN_POD_SANDBOX);
                    if event == RUN_POD_SANDBOX {
                        self.wait_for_routes(&pod, deadline);
                    }
                }
            }
            "CreateContainer" => {
                let pod = CreateContainer::decode(payload)
                    .unwrap_or_default()
                    .pod
                    .into_pod();
                if pod.is_some_and(|pod| {
                    !self.wait_for_routes(&pod, deadline) && self.may_be_routed(&pod)
                }) {
                    let message = "byway's routes are not in force yet".to_owned();
                    return Err(Status {
                        code: UNAVAILABLE,
                        message,
                    });
                }
            }
            "Shutdown" => {}
            // A newer runtime then falls back on `StateChange`.
            other => {
                return Err(Status {
                    code: UNIMPLEMENTED,
                    message: other.to_owned(),
                });
            }
        }
        Ok(Vec::new())
    }

    fn note(&self, pod: &Pod, is_running: bool) -> Result<()> {
        if self.data.read::<Standby>()?.arguments.is_empty() {
            return Ok(());
        }
        self.node.state.update(|sandboxes: &mut Sandboxes| {
            sandboxes.pods.retain(|it| it.uid != pod.uid);
            sandboxes.pods.extend(is_running.then(|| pod.clone()));
        })
    }

    /// False if they are not in force yet, and soon will be.
    fn wait_for_routes(&mut self, pod: &Pod, deadline: Instant) -> bool {
        let _ = self.ensure_agent();
        loop {
            let (is_in_force, has_standby) = (
                self.node.pins.are_in_use().unwrap_or(true),
                self.has_standby(),
            );
            let is_coming = (has_standby || self.node.state.is_agent_running())
                && self.started_at.elapsed() < LONGEST_HOLD;
            let is_done = match is_in_force {
                // The kernel would hold the pod's first packets until then.
                true => !has_standby || self.is_identified(pod),
                false => !is_coming,
            };
            if is_done || Instant::now() >= deadline {
                return is_done || is_in_force;
            }
            sleep(Duration::from_millis(20));
        }
    }

    fn has_standby(&mut self) -> bool {
        self.standby
            .take_if(|it| !matches!(it.try_wait(), Ok(None)));
        self.standby.is_some()
    }

    fn is_identified(&self, pod: &Pod) -> bool {
        let (report, name) = (
            self.node.state.read::<Report>().unwrap_or_default(),
            Some(pod.full_name()),
        );
        report.interfaces.iter().any(|it| it.pod == name)
    }

    fn may_be_routed(&self, pod: &Pod) -> bool {
        let selects = |route: &Route| {
            route.mode == Mode::Enforce
                && route.via != Via::Direct
                && route.from.may_select(&pod.namespace, &pod.labels)
        };
        self.data
            .read::<Definitions>()
            .is_ok_and(|it| it.routes.iter().any(selects))
    }

    fn ensure_agent(&mut self) -> Result<()> {
        let (state, now) = (self.node.state.clone(), clock::unix_seconds());
        if self.has_standby() || state.is_agent_running() {
            return Ok(());
        }
        let mut standby: Standby = self.data.read()?;
        let since = standby.needed_since.unwrap_or(now);
        let is_abandoned = now > since + ABANDONED_AFTER_SECONDS && !self.node.pins.are_in_use()?;
        if standby.arguments.is_empty() || is_abandoned {
            return Ok(());
        }
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(state.path())?;
        let mut command = Command::new(&self.program);
        command
            .arg0("byway")
            .args(&standby.arguments)
            .arg("--standby");
        command
            .env_clear()
            .env("NODE_NAME", &standby.node_name)
            .stdin(Stdio::null())
            .stderr(File::create(state.path().join(STANDBY_LOG))?);
        self.standby = Some(command.spawn()?);
        if standby.needed_since.replace(since).is_none() {
            // A slow disk must not hold the answer up.
            let data = self.data.clone();
            std::thread::spawn(move || data.write(&standby));
        }
        Ok(())
    }
}

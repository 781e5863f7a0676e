//! The watches that tell the key controller which nodes to look at. It acts only on fresh reads.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use byway_core::cluster::Condition;
use byway_kube::watch::Watch;
use k8s_openapi::api::core::v1 as api;

use super::{
    FORBIDDEN_FIX, Places,
    objects::{self, TailscaledPod},
};
use crate::decisions::{History, Node, Presence, State};

/// `None` stands for what has not been listed yet. Maps are by node.
#[derive(Default)]
pub struct Watched {
    nodes: Option<BTreeSet<String>>,
    pods: Option<BTreeMap<String, TailscaledPod>>,
    states: Option<BTreeMap<String, State>>,
    history: Option<History>,
    /// What each failing watch follows, and the cause.
    pub failures: BTreeMap<&'static str, String>,
}

impl Watched {
    /// Every node that has a record or a tailscaled.
    pub fn known(&self) -> Option<(&History, Vec<Node>)> {
        let (nodes, pods) = (self.nodes.as_ref()?, self.pods.as_ref()?);
        let (states, history) = (self.states.as_ref()?, self.history.as_ref()?);
        let names: BTreeSet<&String> = history.names().chain(pods.keys()).collect();
        let node = |name: &String| Node {
            name: name.clone(),
            presence: presence(nodes.contains(name), pods.contains_key(name)),
            key: history.keys.get(name).cloned(),
            state: states.get(name).cloned().unwrap_or_default(),
        };
        Some((history, names.into_iter().map(node).collect()))
    }

    pub fn pod(&self, node: &str) -> Option<TailscaledPod> {
        self.pods.as_ref()?.get(node).cloned()
    }
}

pub(super) fn presence(exists: bool, has_pod: bool) -> Presence {
    match (exists, has_pod) {
        (false, _) => Presence::Deleted,
        (true, false) => Presence::WithoutTailscaled,
        (true, true) => Presence::WithTailscaled,
    }
}

/// Never ends.
pub async fn follow(places: &Places, watched: &RefCell<Watched>) {
    let watch = |what: &'static str, path: String| {
        Watch::at(path, move |condition| {
            let failures = &mut watched.borrow_mut().failures;
            match condition {
                Condition::InSync => failures.remove(what),
                Condition::Forbidden(why) => {
                    failures.insert(what, format!("{why}; {FORBIDDEN_FIX}"))
                }
                Condition::Failing(why) => failures.insert(what, why),
            };
        })
    };
    let path = |namespace, kind| format!("/api/v1/namespaces/{namespace}/{kind}");
    let own = |kind| path(&places.namespace, kind);
    let name = |id: &String| id.rsplit('/').next().unwrap_or_default().to_owned();

    let nodes = watch("Nodes", "/api/v1/nodes".to_owned()).run(
        |_: api::Node| Some(()),
        async |all, _| watched.borrow_mut().nodes = Some(all.keys().map(name).collect()),
    );
    let pods = watch("tailscaled pods", own("pods")).labels(places.pod_selector.clone());
    let pods = pods.run(objects::pod, async |all, _| {
        let by_node = all.values().map(|pod| (pod.node.clone(), pod.clone()));
        watched.borrow_mut().pods = Some(by_node.collect());
    });
    let states = watch("state Secrets", path(&places.state_namespace, "secrets")).run(
        |secret: api::Secret| Some(objects::state(&secret)),
        async |all, _| {
            let by_node = all.iter().map(|(id, state)| (name(id), state.clone()));
            watched.borrow_mut().states = Some(by_node.collect());
        },
    );
    // A history that is missing or unreadable counts as empty here. The fresh read then says why.
    let history = watch("keys' Secret", own("secrets"));
    let history = history.fields(format!("metadata.name={}", places.secret));
    let history = history.run(
        |secret: api::Secret| objects::history(&secret),
        async |all, _| {
            watched.borrow_mut().history = Some(all.values().next().cloned().unwrap_or_default());
        },
    );
    tokio::join!(nodes, pods, states, history);
}

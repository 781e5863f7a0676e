//! Turning the agents' DaemonSet into one that cleans each node.
//!
//! A pod cannot tell its DaemonSet's deletion from a rollout, and a crashing agent runs no hook of its
//! own. So the clean-up is a rollout too, to pods that are ready only once it has succeeded.
//! It changes only fields that the manifests set, so applying those again undoes all of it.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Container, ContainerStatus, Pod, PodSpec},
};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::{
    Api,
    api::{ListParams, Patch, PatchParams},
    core::Selector,
};
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::{
    client::{self, answer},
    leases, node_ranges, route_sets,
};

pub(super) const AGENT: &str = "agent";
const CLEANUP: &str = "cleanup";
const HEALTH_PORT: i32 = 9942;
pub(super) const NOT_STOPPED: &str = "its agent's pod has not stopped; is the node down?";
pub(super) const POLL: Duration = Duration::from_secs(1);
/// The selectors that say where the image can run at all.
pub(super) const PLATFORM_LABELS: [&str; 2] = ["kubernetes.io/os", "kubernetes.io/arch"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Nodes {
    /// Also those that the DaemonSet no longer selects.
    All,
    Selected,
}

#[derive(Serialize)]
pub struct Outcome {
    pub finished: bool,
    pub nodes: usize,
    pub cleaned: usize,
    pub unfinished: Vec<Unfinished>,
    /// What could not be tidied up in the cluster.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub warnings: Vec<String>,
}

#[derive(Serialize)]
pub struct Unfinished {
    pub node: String,
    pub reason: String,
}

/// Running it again carries on where it stopped.
pub async fn clean_nodes(
    namespace: Option<&str>,
    name: &str,
    nodes: Nodes,
    time_limit: Duration,
) -> Result<Outcome> {
    let client = client::connect().await?;
    let namespace = namespace.unwrap_or(client.default_namespace());
    let place = format!("DaemonSet {namespace}/{name}");
    let sets: Api<DaemonSet> = Api::namespaced(client.clone(), namespace);
    let agents = answer(sets.get_opt(name))
        .await
        .with_context(|| format!("cannot read the {place}"))?
        .with_context(|| {
            format!("found no {place}, so no node was cleaned; see --namespace and --daemonset")
        })?;
    let switch = switch_to_cleanup(&agents, nodes)
        .with_context(|| format!("the {place} does not run `byway agent`; see --daemonset"))?;
    let mut set = answer(sets.patch(name, &PatchParams::default(), &Patch::Merge(switch)))
        .await
        .with_context(|| format!("cannot change the {place}"))?;

    let rollout = async {
        while !is_rolled_out(&set) {
            sleep(POLL).await;
            // The API server may be back before the time is up.
            if let Ok(newer) = answer(sets.get(name)).await {
                set = newer;
            }
        }
    };
    let finished = timeout(time_limit, rollout).await.is_ok();
    let wanted = set.status.map_or(0, |it| it.desired_number_scheduled);
    let count = usize::try_from(wanted)?;
    let mut outcome = Outcome {
        finished,
        nodes: count,
        cleaned: count,
        unfinished: Vec::new(),
        warnings: Vec::new(),
    };
    let mut cleaned: Option<BTreeSet<String>> = None;
    if !finished || nodes == Nodes::Selected {
        let selector = Selector::try_from(set.spec.unwrap_or_default().selector)?;
        let pods: Api<Pod> = Api::namespaced(client.clone(), namespace);
        let pods = answer(pods.list(&ListParams::default().labels_from(&selector)))
            .await
            .with_context(|| format!("cannot list the pods of the {place}"))?;
        let done = pods
            .iter()
            .filter(|pod| finished || unfinished(pod).is_none());
        cleaned = Some(done.filter_map(node_of).cloned().collect());
        if !finished {
            outcome.unfinished = pods.iter().filter_map(unfinished).collect();
            outcome.cleaned = pods.items.len() - outcome.unfinished.len();
        }
    }
    // A node that was not cleaned may still be using its key.
    leases::release_all(client.clone(), namespace, cleaned.as_ref())
        .await
        .context("cannot remove the Leases of WireGuard keys")?;
    if finished {
        for label in [node_ranges::LEASE_LABEL, route_sets::LEASE_LABEL] {
            leases::delete_all(client.clone(), namespace, label)
                .await
                .context("cannot remove the agents' Leases")?;
        }
    }
    Ok(outcome)
}

/// The agent's container with another command. It keeps the image, mounts and capabilities.
pub(super) fn in_agents_place(pod: &PodSpec, arguments: &[&str]) -> Option<Container> {
    let is_ours = |container: &&Container| {
        let command = container.args.iter().flatten().next();
        container.name == AGENT && command.is_some_and(|word| word == "agent" || word == CLEANUP)
    };
    Some(Container {
        args: Some(
            [CLEANUP]
                .iter()
                .chain(arguments)
                .map(|it| (*it).to_owned())
                .collect(),
        ),
        // With no request, it also fits on a node that is full.
        resources: None,
        liveness_probe: None,
        readiness_probe: None,
        startup_probe: None,
        ..pod.containers.iter().find(is_ours)?.clone()
    })
}

/// A merge patch.
fn switch_to_cleanup(agents: &DaemonSet, nodes: Nodes) -> Option<Value> {
    let pod = agents.spec.as_ref()?.template.spec.as_ref()?;
    let probe = pod
        .containers
        .iter()
        .find(|it| it.name == AGENT)?
        .readiness_probe
        .as_ref();
    let port = match probe.and_then(|it| it.http_get.as_ref()).map(|it| &it.port) {
        Some(IntOrString::Int(port)) => *port,
        _ => HEALTH_PORT,
    };
    let mut container = json!(in_agents_place(
        pod,
        &[&format!("--then-serve=127.0.0.1:{port}")]
    )?);
    container["readinessProbe"] = json!({
        "httpGet": {"host": "127.0.0.1", "port": port, "path": "/readyz"},
        "periodSeconds": 1,
    });
    let mut changes = json!({"containers": [container]});
    if nodes == Nodes::All {
        let narrowing = pod.node_selector.iter().flat_map(|labels| labels.keys());
        changes["nodeSelector"] = narrowing
            .filter(|label| !PLATFORM_LABELS.contains(&label.as_str()))
            .map(|label| (label.clone(), Value::Null))
            .collect();
        changes["affinity"] = Value::Null;
        changes["tolerations"] = json!([{"operator": "Exists"}]);
    }
    Some(json!({
        // New on each run, so that the controller counts the nodes again: deleting one does not make it.
        "metadata": {"annotations": {"byway/uninstalling-from": agents.metadata.resource_version}},
        "spec": {
            "minReadySeconds": 0,
            // All at once, so that a node that is down holds up no other.
            "updateStrategy": {
                "type": "RollingUpdate",
                "rollingUpdate": {"maxUnavailable": "100%", "maxSurge": 0},
            },
            "template": {"spec": changes},
        },
    }))
}

fn is_rolled_out(set: &DaemonSet) -> bool {
    set.status.as_ref().is_some_and(|status| {
        let wanted = status.desired_number_scheduled;
        status.observed_generation >= set.metadata.generation
            && status.updated_number_scheduled.unwrap_or(0) == wanted
            && status.number_ready == wanted
    })
}

fn unfinished(pod: &Pod) -> Option<Unfinished> {
    let mut containers = pod.spec.iter().flat_map(|it| &it.containers);
    let reason = if containers.any(|it| {
        it.args
            .iter()
            .flatten()
            .next()
            .is_some_and(|word| word == CLEANUP)
    }) {
        let statuses = pod.status.iter().flat_map(|it| &it.container_statuses);
        let status = statuses.flatten().find(|it| it.name == AGENT);
        why_not_clean(status).filter(|_| !status.is_some_and(|it| it.ready))?
    } else {
        NOT_STOPPED.to_owned()
    };
    let node = node_of(pod).or(pod.metadata.name.as_ref());
    Some(Unfinished {
        node: node.cloned().unwrap_or_default(),
        reason,
    })
}

/// `status` is that of the container that runs `cleanup`.
pub(super) fn why_not_clean(status: Option<&ContainerStatus>) -> Option<String> {
    let Some(status) = status else {
        return Some("the clean-up has not started; is the node down?".to_owned());
    };
    let states = || status.state.iter().chain(&status.last_state);
    let reason = match states().find_map(|state| state.terminated.as_ref()) {
        Some(end) if end.exit_code == 0 => return None,
        Some(end) => end.message.as_ref().or(end.reason.as_ref()),
        None => states().find_map(|state| state.waiting.as_ref()?.reason.as_ref()),
    };
    Some(reason.map_or("still running", |it| it.trim()).to_owned())
}

/// Until it is scheduled, a DaemonSet's pod names its node only in its affinity.
pub(super) fn node_of(pod: &Pod) -> Option<&String> {
    let spec = pod.spec.as_ref()?;
    spec.node_name.as_ref().or_else(|| {
        let affinity = spec.affinity.as_ref()?.node_affinity.as_ref()?;
        let required = &affinity.required_during_scheduling_ignored_during_execution;
        let term = required.as_ref()?.node_selector_terms.first()?;
        let name = term.match_fields.as_ref()?.first()?;
        name.values.as_ref()?.first()
    })
}

//! Which node has which agent, and which node runs a pod.

use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use byway_api::DEFAULT_PORT;
use k8s_openapi::api::core::v1::{ContainerStatus, Node, Pod};
use kube::{Api, ResourceExt, api::ListParams};

use super::{AgentsClient, Failure, PAUSED};
use crate::{
    agents::SELECTOR,
    uninstall::{AGENT, node_of},
};

pub struct NodeList {
    /// By node.
    pub members: Vec<Member>,
    /// Why nodes with no agent may be missing.
    pub gap: Option<String>,
    /// New agents that do not run, on nodes where an older one still does.
    pub failed_successors: Vec<String>,
}

#[derive(Clone)]
pub struct Member {
    pub node: String,
    /// Or why it has none.
    pub agent: Result<Agent, String>,
}

#[derive(Clone)]
pub struct Agent {
    pub namespace: String,
    pub pod: String,
    pub image: String,
    pub is_ready: bool,
    pub(super) port: u16,
    /// Why it is no use asking.
    pub(super) trouble: Option<String>,
}

pub struct Placed {
    pub node: String,
    pub pod: String,
    pub is_on_host_network: bool,
}

impl AgentsClient {
    /// The nodes in `only`, or else every node that has an agent or could have one.
    pub async fn node_list(&self, only: &[String]) -> Result<NodeList> {
        let (nodes, gap) = match self.node_labels().await {
            Ok(nodes) => (nodes, None),
            Err(failure) => {
                let gap = format!("nodes with no agent are not shown: {failure}");
                (BTreeMap::new(), Some(gap))
            }
        };
        let is_any_paused = nodes.values().any(|labels| labels.contains_key(PAUSED));
        let are_all_paused =
            is_any_paused && nodes.values().all(|labels| labels.contains_key(PAUSED));
        let mut pods = self.find::<Pod>(SELECTOR, are_all_paused, |_| true).await?;
        ensure!(!pods.is_empty() || is_any_paused, self.found_none("agent"));

        let mut agents = BTreeMap::new();
        for (node, labels) in &nodes {
            let why = if labels.contains_key(PAUSED) {
                format!("paused; resume with `kubectl label node {node} {PAUSED}-`")
            } else {
                "it has no agent; see the DaemonSet's nodeSelector, affinity and tolerations".into()
            };
            let is_linux = labels
                .get("kubernetes.io/os")
                .is_none_or(|it| it == "linux");
            if is_linux || only.contains(node) {
                agents.insert(node.clone(), Err(why));
            }
        }
        // Of a node's pods, the last wins: the newest of those that run.
        pods.sort_by_key(|pod| (trouble(pod).is_none(), pod.creation_timestamp()));
        let mut failed_successors = Vec::new();
        for (node, agent) in pods
            .iter()
            .filter_map(|pod| Some((node_of(pod)?, Agent::of(pod))))
        {
            let is_running = agent.trouble.is_none();
            if let Some(Ok(Agent {
                pod,
                trouble: Some(why),
                ..
            })) = agents.insert(node.clone(), Ok(agent))
                && is_running
                && (only.is_empty() || only.contains(node))
            {
                failed_successors.push(format!("{node} has a second pod, {pod}, and {why}"));
            }
        }
        for node in only {
            if !agents.contains_key(node) {
                ensure!(gap.is_some(), no_such_node(node));
                agents.insert(node.clone(), Err("it has no agent".to_owned()));
            }
        }
        agents.retain(|node, _| only.is_empty() || only.contains(node));
        let member = |(node, agent)| Member { node, agent };
        Ok(NodeList {
            members: agents.into_iter().map(member).collect(),
            gap: gap.filter(|_| only.is_empty()),
            failed_successors,
        })
    }

    pub(super) async fn node_labels(
        &self,
    ) -> Result<BTreeMap<String, BTreeMap<String, String>>, Failure> {
        let (api, all) = (Api::<Node>::all(self.client.clone()), ListParams::default());
        let nodes = self.in_time(api.list_metadata(&all)).await?;
        let labelled = nodes.iter().map(|it| (it.name_any(), it.labels().clone()));
        Ok(labelled.collect())
    }

    /// The pod of that name, or else a running one whose name goes on from there with a `-`.
    pub async fn place_of(&self, namespace: &str, name: &str) -> Result<Placed> {
        let api = Api::<Pod>::namespaced(self.client.clone(), namespace);
        let lookup = async {
            if let Some(pod) = api.get_opt(name).await? {
                return Ok::<_, kube::Error>(Some(pod));
            }
            let running = ListParams::default().fields("status.phase=Running");
            let (mut pods, start) = (api.list(&running).await?.into_iter(), format!("{name}-"));
            Ok(pods.find(|pod| pod.name_any().starts_with(&start)))
        };
        let pod = self.in_time(lookup).await.map_err(|failure| {
            anyhow!("cannot find the node of {namespace}/{name}: {failure}; name it with --node")
        })?;
        let pod = pod.with_context(|| {
            format!("the namespace {namespace} has no pod {name}, and no running pod {name}-*")
        })?;
        let (name, spec) = (pod.name_any(), pod.spec.unwrap_or_default());
        let Some(node) = spec.node_name else {
            bail!("{namespace}/{name} is on no node yet");
        };
        Ok(Placed {
            node,
            pod: name,
            is_on_host_network: spec.host_network == Some(true),
        })
    }
}

pub(super) fn no_such_node(node: &str) -> String {
    format!("the cluster has no node {node}; see `kubectl get nodes`")
}

impl Agent {
    fn of(pod: &Pod) -> Self {
        let mut containers = pod.spec.iter().flat_map(|it| &it.containers);
        let container = containers.find(|it| it.name == AGENT);
        let args = container.and_then(|it| it.args.as_deref());
        Self {
            namespace: pod.namespace().unwrap_or_default(),
            pod: pod.name_any(),
            image: (container.and_then(|it| it.image.clone())).unwrap_or_default(),
            is_ready: status_of(pod).is_some_and(|it| it.ready),
            port: port_in(args.unwrap_or_default()).unwrap_or(DEFAULT_PORT),
            trouble: trouble(pod),
        }
    }
}

fn port_in(args: &[String]) -> Option<u16> {
    let mut words = args.iter().flat_map(|arg| arg.splitn(2, '='));
    words.find(|word| *word == "--listen")?;
    words.next()?.rsplit_once(':')?.1.parse().ok()
}

pub(super) fn status_of(pod: &Pod) -> Option<&ContainerStatus> {
    let mut statuses = pod.status.as_ref()?.container_statuses.iter().flatten();
    statuses.find(|it| it.name == AGENT)
}

fn trouble(pod: &Pod) -> Option<String> {
    let Some(status) = status_of(pod) else {
        return Some("its agent has not started; is the node down or full?".to_owned());
    };
    let state = status.state.clone().unwrap_or_default();
    if state.running.is_some() {
        return None;
    }
    let last_end = status.last_state.clone().and_then(|it| it.terminated);
    let end = state.terminated.or(last_end).unwrap_or_default();
    let reason = state.waiting.and_then(|it| it.reason).or(end.reason);
    // The chart has the end of the log put there.
    let log = end.message.unwrap_or_default();
    let error = log.lines().rfind(|line| line.starts_with("error: "));
    let last_line = error.or(log.trim().lines().next_back());
    Some(format!(
        "its agent is not running ({}){}",
        reason.as_deref().unwrap_or("no reason given"),
        last_line.map(|it| format!(": {it}")).unwrap_or_default()
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_port_is_that_of_listen_however_it_is_written() {
        for (args, port) in [
            ("agent --health-listen=:9942", None),
            (
                "agent --listen=127.0.0.1:9000 --health-listen=:1",
                Some(9000),
            ),
            ("agent --health-listen :1 --listen [::1]:9001", Some(9001)),
            ("agent --listen=:9002", Some(9002)),
            ("agent --listen", None),
        ] {
            let words: Vec<_> = args.split(' ').map(str::to_owned).collect();
            assert_eq!(port_in(&words), port, "{args}");
        }
    }
}

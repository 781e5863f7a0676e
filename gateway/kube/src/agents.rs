//! Finding the agents' pods.

use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::ListParams};

use crate::client::Connection;

/// The chart's labels.
pub(crate) const SELECTOR: &str = "app.kubernetes.io/name=byway,app.kubernetes.io/component=agent";

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct AgentPod {
    pub node: String,
    pub pod: String,
}

/// At most `limit`, by node.
pub async fn list(namespace: &str, limit: u32) -> Result<Vec<AgentPod>, String> {
    let query = ListParams::default().labels(SELECTOR).limit(limit);
    let list = async move |api: Api<Pod>| api.list(&query).await;
    let pods = Connection::default().ask_in(namespace, list).await;
    let pods = pods.map_err(|failure| failure.message)?.into_iter();
    let placed = pods.filter_map(|pod| pod.spec?.node_name.zip(pod.metadata.name));
    let mut agents: Vec<_> = placed.map(|(node, pod)| AgentPod { node, pod }).collect();
    agents.sort();
    Ok(agents)
}

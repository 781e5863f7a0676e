//! Finding the agents' pods.

use k8s_openapi::api::core::v1::Pod;
use kube::{Api, api::ListParams};

use crate::client::Connection;

/// The chart's labels.
pub const SELECTOR: &str = "app.kubernetes.io/name=byway,app.kubernetes.io/component=agent";

#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub struct AgentPod {
    pub node: String,
    pub pod: String,
}

/// At most `limit`, by node.
pub async fn list(namespace: &str, limit: u32) -> Result<Vec<AgentPod>, String> {
    let (namespace, query) = (
        namespace.to_owned(),
        ListParams::default().labels(SELECTOR).limit(limit),
    );
    let request = async move |client| {
        Api::<Pod>::namespaced(client, &namespace)
            .list(&query)
            .await
    };
    let pods = Connection::default().ask(request).await;
    let placed = pods
        .map_err(|failure| failure.message)?
        .into_iter()
        .filter_map(|pod| {
            Some(AgentPod {
                node: pod.spec?.node_name?,
                pod: pod.metadata.name?,
            })
        });
    let mut agents: Vec<_> = placed.collect();
    agents.sort();
    Ok(agents)
}

//! What gateway exits need of the cluster: the Nodes that each selects, and one key for all agents.

use std::collections::BTreeMap;

use byway_config::LabelSelector;
use byway_core::{cluster::Condition, exits::gateway::Member};
use k8s_openapi::{
    ByteString,
    api::core::v1::{Node, Secret},
};
use kube::{Api, ResourceExt, api::PostParams};

use crate::{
    client::{Connection, Failure},
    watch::Watch,
};

pub const KEY_SECRET: &str = "byway-gateway";
pub const KEY_ENTRY: &str = "key";

/// Never returns. The API server sends only the selected Nodes, so the cost follows their number.
pub async fn follow(selector: &LabelSelector, publish: impl Fn(Result<Vec<Member>, String>)) {
    let on_condition = |condition| match condition {
        Condition::Failing(cause) | Condition::Forbidden(cause) => publish(Err(cause)),
        Condition::InSync => {}
    };
    let take = async |all: &BTreeMap<_, Member>, _| publish(Ok(all.values().cloned().collect()));
    let watch = Watch::at("/api/v1/nodes", on_condition).labels(selector.to_string());
    watch.run(member, take).await;
}

fn member(node: Node) -> Option<Member> {
    let mut addresses = Vec::from_iter(node.status.iter().flat_map(|it| &it.addresses).flatten());
    addresses.sort_by_key(|it| it.type_ != "InternalIP");
    Some(Member {
        node: node.name_any(),
        node_addresses: addresses
            .iter()
            .filter_map(|it| it.address.parse().ok())
            .collect(),
        is_cordoned: node
            .spec
            .as_ref()
            .is_some_and(|it| it.unschedulable == Some(true)),
    })
}

/// Unless another agent has been first. The chart makes the Secret, since the right to create one would
/// let an agent ask for any account's token.
pub async fn store_key(namespace: &str, key: &[u8]) -> Result<(), Failure> {
    let store = async |api: Api<Secret>| {
        let found = api.get_opt(KEY_SECRET).await?;
        let mut secret = found.clone().unwrap_or_default();
        secret.metadata.name = Some(KEY_SECRET.to_owned());
        let entries = secret.data.get_or_insert_default();
        entries
            .entry(KEY_ENTRY.to_owned())
            .or_insert(ByteString(key.to_vec()));
        match found {
            Some(_) => {
                api.replace(KEY_SECRET, &PostParams::default(), &secret)
                    .await
            }
            None => api.create(&PostParams::default(), &secret).await,
        }
    };
    match Connection::default().ask_in(namespace, store).await {
        Ok(_)
        | Err(Failure {
            code: Some(409), ..
        }) => Ok(()),
        Err(failure) => Err(failure),
    }
}

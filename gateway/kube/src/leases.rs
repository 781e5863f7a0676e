//! The Leases by which nodes claim WireGuard keys. Each belongs to its Node, and is never renewed.

use std::collections::{BTreeMap, BTreeSet};

use byway_config::ids::id_of;
use byway_core::{
    cluster::Condition,
    exits::wireguard::{Holder, Holders, KeyId},
};
use k8s_openapi::{
    api::{
        coordination::v1::{Lease, LeaseSpec},
        core::v1::Node,
    },
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, ListParams, PostParams, Preconditions},
};

use crate::{
    backoff::Backoff,
    client::{Connection, Failure, answer},
    watch::Watch,
};

const NAME_PREFIX: &str = "byway-wg-";
/// Its value is a hash of the holder's name, which may itself be too long for a label.
const NODE_LABEL: &str = "byway/wireguard-node";
const EXIT_ANNOTATION: &str = "byway/exit";
const FORBIDDEN: &str =
    "the agent may not use Leases; list the Secret in the chart's `secrets`, which grants that";

/// Where the agent is, in the cluster.
#[derive(Clone)]
pub struct Home {
    pub namespace: String,
    pub node_name: String,
}

pub enum Claim {
    Won,
    Lost {
        to: String,
    },
    /// There is no Node for the Lease to belong to.
    NoNode,
}

/// Its errors are ready for the user.
pub struct KeyLeases<'a> {
    home: &'a Home,
    connection: Connection,
    backoff: Backoff,
    failure: Option<Failure>,
}

impl<'a> KeyLeases<'a> {
    pub fn new(home: &'a Home) -> Self {
        Self {
            home,
            connection: Connection::default(),
            backoff: Backoff::default(),
            failure: None,
        }
    }

    /// Goes by what the API server has now, never by its cache. `vacated_by` is a Node known to be gone.
    pub async fn claim(
        &mut self,
        key: KeyId,
        exit: &str,
        vacated_by: Option<&Holder>,
    ) -> Result<Claim, String> {
        let name = name_of(key);
        let old = self.ask(async |api| api.get_opt(&name).await).await?;
        let holder = old.as_ref().map(holder_of);
        let node = self.home.node_name.clone();
        if let Some(other) = holder
            .as_ref()
            .filter(|it| it.node != node && Some(*it) != vacated_by)
        {
            let to = other.node.clone();
            return Ok(Claim::Lost { to });
        }
        let Some(node_uid) = self.uid_of_node(&node).await? else {
            return Ok(Claim::NoNode);
        };
        let exit = exit.to_owned();
        let us = Holder {
            node,
            node_uid,
            exit,
        };
        if holder.as_ref() == Some(&us) {
            return Ok(Claim::Won);
        }
        let mut new = lease_of(key, us);
        let params = PostParams::default();
        let written = self.ask(async |api| match old {
            Some(old) => {
                new.metadata.resource_version = old.metadata.resource_version;
                api.replace(&name, &params, &new).await
            }
            None => api.create(&params, &new).await,
        });
        written.await.map(|_| Claim::Won)
    }

    /// Leaves a Lease that has meanwhile become another's.
    pub async fn release(&mut self, key: KeyId) -> Result<(), String> {
        let (name, node) = (name_of(key), &self.home.node_name);
        let release = async |api: Api<Lease>| match api.get_opt(&name).await? {
            Some(lease) if holder_of(&lease).node == *node => delete(&api, &lease).await,
            _ => Ok(()),
        };
        self.ask(release).await
    }

    /// Of every node, from the API server's cache.
    pub async fn holders(&mut self) -> Result<Holders, String> {
        let params = ListParams::default().labels(NODE_LABEL).match_any();
        let leases = self.ask(async |api| api.list(&params).await).await?;
        Ok(leases.into_iter().filter_map(digest).collect())
    }

    /// By a list, which the agent's role allows, where it does not allow a get.
    pub async fn uid_of_node(&mut self, name: &str) -> Result<Option<String>, String> {
        let params = ListParams::default().fields(&format!("metadata.name={name}"));
        let list = async |client| Api::<Node>::all(client).list_metadata(&params).await;
        let nodes = self.connection.ask(list).await;
        let nodes = nodes.map_err(|failure| self.failure.insert(failure));
        let nodes = nodes.map_err(|why| format!("cannot look up the Node {name}: {why}"))?;
        Ok(nodes.into_iter().find_map(|node| node.metadata.uid))
    }

    /// Call it after a round in which something failed.
    pub async fn back_off(&mut self) {
        if let Some(failure) = self.failure.take() {
            self.backoff.wait_after(&failure).await;
        }
    }

    pub fn forget_failures(&mut self) {
        self.backoff = Backoff::default();
    }

    async fn ask<T>(
        &mut self,
        request: impl AsyncFnOnce(Api<Lease>) -> kube::Result<T>,
    ) -> Result<T, String> {
        let answer = self.connection.ask_in(&self.home.namespace, request).await;
        answer.map_err(|failure| explain(Condition::from(&*self.failure.insert(failure))))
    }
}

/// Follows this node's Leases. Never returns.
pub async fn follow_own(home: &Home, publish: impl Fn(Result<Holders, String>)) {
    let on_condition = |condition| {
        if condition != Condition::InSync {
            publish(Err(explain(condition)));
        }
    };
    let own = format!("{NODE_LABEL}={}", label_of(&home.node_name));
    let watch = Watch::at(Lease::url_path(&(), Some(&home.namespace)), on_condition);
    let take = async |own: &BTreeMap<_, _>, _| publish(Ok(own.values().cloned().collect()));
    watch.labels(own).run(digest, take).await;
}

/// For an uninstall, once the devices of `nodes` are gone. `None` is every node.
pub(super) async fn release_all(
    client: Client,
    namespace: &str,
    nodes: Option<&BTreeSet<String>>,
) -> anyhow::Result<()> {
    let api: Api<Lease> = Api::namespaced(client, namespace);
    for lease in answer(labelled(&api, NODE_LABEL)).await? {
        if nodes.is_none_or(|nodes| nodes.contains(&holder_of(&lease).node)) {
            answer(delete(&api, &lease)).await?;
        }
    }
    Ok(())
}

/// Empty if listing is forbidden: the chart allows it only where the agents could make such Leases.
pub(super) async fn labelled(api: &Api<Lease>, label: &str) -> kube::Result<Vec<Lease>> {
    match api.list(&ListParams::default().labels(label)).await {
        Err(kube::Error::Api(status)) if status.code == 403 => Ok(Vec::new()),
        listed => Ok(listed?.items),
    }
}

async fn delete(api: &Api<Lease>, lease: &Lease) -> kube::Result<()> {
    let unchanged = DeleteParams::default().preconditions(Preconditions {
        resource_version: lease.resource_version(),
        uid: lease.uid(),
    });
    delete_if_there(api, lease, &unchanged).await
}

async fn delete_if_there(api: &Api<Lease>, lease: &Lease, how: &DeleteParams) -> kube::Result<()> {
    match api.delete(&lease.name_any(), how).await {
        Err(kube::Error::Api(status)) if status.code == 404 => Ok(()),
        deleted => deleted.map(drop),
    }
}

fn explain(condition: Condition) -> String {
    match condition {
        Condition::Failing(cause) => cause,
        Condition::Forbidden(_) | Condition::InSync => FORBIDDEN.to_owned(),
    }
}

fn name_of(key: KeyId) -> String {
    format!("{NAME_PREFIX}{key}")
}

fn label_of(node: &str) -> String {
    format!("{:016x}", id_of(node))
}

fn digest(lease: Lease) -> Option<(KeyId, Holder)> {
    let key = lease.name_any().strip_prefix(NAME_PREFIX)?.parse().ok()?;
    Some((key, holder_of(&lease)))
}

fn holder_of(lease: &Lease) -> Holder {
    let node = (lease.spec.as_ref()).and_then(|it| it.holder_identity.clone());
    let node_uid = lease.owner_references().first().map(|it| it.uid.clone());
    let exit = lease.annotations().get(EXIT_ANNOTATION).cloned();
    Holder {
        node: node.unwrap_or_default(),
        node_uid: node_uid.unwrap_or_default(),
        exit: exit.unwrap_or_default(),
    }
}

fn lease_of(key: KeyId, holder: Holder) -> Lease {
    Lease {
        metadata: ObjectMeta {
            name: Some(name_of(key)),
            labels: Some([(NODE_LABEL.to_owned(), label_of(&holder.node))].into()),
            annotations: Some([(EXIT_ANNOTATION.to_owned(), holder.exit)].into()),
            owner_references: Some(vec![OwnerReference {
                api_version: "v1".to_owned(),
                kind: "Node".to_owned(),
                name: holder.node.clone(),
                uid: holder.node_uid,
                ..OwnerReference::default()
            }]),
            ..ObjectMeta::default()
        },
        spec: Some(LeaseSpec {
            holder_identity: Some(holder.node),
            ..LeaseSpec::default()
        }),
    }
}

/// For an uninstall, once the agents have stopped.
pub(crate) async fn delete_all(client: Client, namespace: &str, label: &str) -> anyhow::Result<()> {
    let api: Api<Lease> = Api::namespaced(client, namespace);
    for lease in answer(labelled(&api, label)).await? {
        answer(delete_if_there(&api, &lease, &DeleteParams::default())).await?;
    }
    Ok(())
}

//! A cluster's agents, as the kubectl plugin reaches them: through the API server, with the user's RBAC permissions.

mod forward;
mod node_list;
mod pause;

use std::{collections::BTreeSet, fmt::Debug, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use byway_config::problem::Problem;
use k8s_openapi::{NamespaceResourceScope, api::core::v1::Pod};
use kube::{Api, Client, Resource, ResourceExt, api::ListParams};
use serde::de::DeserializeOwned;
use tokio::time::timeout;

pub use self::node_list::{Agent, Member, NodeList};
pub use crate::client::{Choice, Failure};
use crate::{agents, client, unlabelled};

/// A node that has this label runs no agent.
pub const PAUSED: &str = "byway/paused";
/// How many nodes are dealt with at once.
pub const AT_ONCE: usize = 16;
const USUAL_NAMESPACE: &str = "byway";

pub struct AgentsClient {
    client: Client,
    /// The agents', if the user named it.
    namespace: Option<String>,
    /// For each request.
    time_limit: Duration,
}

impl AgentsClient {
    pub async fn connect(
        choice: &Choice,
        namespace: Option<String>,
        time_limit: Duration,
    ) -> Result<Self> {
        Ok(Self {
            client: client::connect_to(choice).await?,
            namespace,
            time_limit,
        })
    }

    async fn in_time<T, E: Into<Failure>>(
        &self,
        request: impl Future<Output = Result<T, E>>,
    ) -> Result<T, Failure> {
        let late = |_| {
            let seconds = self.time_limit.as_secs();
            Failure::other(format!("no answer in {seconds} s; see --request-timeout"))
        };
        let answer = timeout(self.time_limit, request).await.map_err(late)?;
        answer.map_err(Into::into)
    }

    /// byway's own objects, all of one namespace. Anyone can copy labels, so the usual places go first,
    /// and if there `may_be_none`, the search ends with those.
    async fn find<K>(
        &self,
        selector: &str,
        may_be_none: bool,
        is_wanted: impl Fn(&K) -> bool,
    ) -> Result<Vec<K>>
    where
        K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
        K: Clone + Debug + DeserializeOwned,
    {
        let own = self.client.default_namespace();
        let mut places = match &self.namespace {
            Some(namespace) => vec![Some(namespace.as_str())],
            None => vec![Some(USUAL_NAMESPACE), Some(own), None],
        };
        places.dedup();
        places.retain(|place| place.is_some() || !may_be_none);
        let mut has_looked = false;
        let (kind, mut refusal) = (K::plural(&()), None);
        for place in places {
            let api: Api<K> = match place {
                Some(namespace) => Api::namespaced(self.client.clone(), namespace),
                None => Api::all(self.client.clone()),
            };
            let query = ListParams::default().labels(selector);
            let mut found = match self.in_time(api.list(&query)).await {
                Ok(list) => list.items,
                Err(failure) if failure.is_forbidden() => {
                    refusal.get_or_insert(failure);
                    continue;
                }
                Err(failure) => bail!("cannot ask the API server for {kind}: {failure}"),
            };
            has_looked = true;
            found.retain(&is_wanted);
            let namespaces: BTreeSet<_> = found.iter().filter_map(K::namespace).collect();
            ensure!(
                namespaces.len() <= 1,
                "several namespaces have {kind} with byway's labels: {}; choose one with -n",
                Vec::from_iter(namespaces).join(", ")
            );
            if !found.is_empty() {
                return Ok(found);
            }
        }
        match refusal.filter(|_| !(may_be_none && has_looked)) {
            Some(failure) => bail!(
                "cannot find the agents: {failure}; this takes `list` on {kind} in byway's namespace, which -n names"
            ),
            None => Ok(Vec::new()),
        }
    }

    /// Those of byway's own namespace.
    pub async fn unlabelled_configmaps(&self) -> Result<Vec<Problem>> {
        let agents = self.find::<Pod>(agents::SELECTOR, false, |_| true).await?;
        let namespace = agents.first().and_then(Pod::namespace);
        let namespace = namespace.with_context(|| self.found_none("agent"))?;
        unlabelled::find(self.client.clone(), &namespace).await
    }

    fn found_none(&self, what: &str) -> String {
        match &self.namespace {
            Some(namespace) => {
                format!("found no {what} in the namespace {namespace}; -n names byway's own")
            }
            None => format!("found no {what} in this cluster; is byway installed? See --context"),
        }
    }
}

//! The API server. This is the only module that uses kube.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use anyhow::{Context, Result};
use byway_core::config::{CONFIGMAP_LABEL, CONFIGMAP_LABEL_VALUE, Origin, Source};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, Service};
use kube::{
    Api, Client, ResourceExt,
    runtime::{WatchStreamExt, watcher},
};
use serde::{Deserialize, Serialize};

/// A watch that the network drops in silence is noticed when it fails to end on time.
const WATCH_SECONDS: u32 = 25;
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(3);

/// The text of the labelled ConfigMaps, by `namespace/name` and key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ConfigMaps {
    pub keys: BTreeMap<String, BTreeMap<String, String>>,
    /// False until the API server has listed them once.
    pub is_listed: bool,
}

impl ConfigMaps {
    pub fn sources(&self) -> Vec<Source> {
        let mut sources = Vec::new();
        for (id, keys) in &self.keys {
            let (namespace, name) = id.split_once('/').unwrap_or(("", id));
            sources.extend(keys.iter().map(|(key, text)| Source {
                origin: Origin::ConfigMap {
                    namespace: namespace.to_owned(),
                    name: name.to_owned(),
                    key: key.clone(),
                },
                text: text.clone(),
            }));
        }
        sources
    }
}

pub enum Update {
    ApiServer(Vec<IpAddr>),
    ClusterDns(IpAddr),
    ConfigMaps(ConfigMaps),
    Failed(String),
}

pub struct Cluster {
    client: Client,
    namespace: String,
    host: String,
}

impl Cluster {
    pub async fn connect(namespace: Option<String>) -> Result<Self> {
        let mut config = kube::Config::infer()
            .await
            .context("found no cluster: set KUBECONFIG, or run the agent in a pod")?;
        config.connect_timeout = Some(Duration::from_secs(5));
        config.read_timeout = Some(Duration::from_secs(u64::from(WATCH_SECONDS) + 5));
        let namespace = namespace.unwrap_or_else(|| config.default_namespace.clone());
        let host = config
            .cluster_url
            .host()
            .unwrap_or_default()
            .trim_matches(['[', ']'])
            .to_owned();
        Ok(Self {
            client: Client::try_from(config).context("cannot use the cluster's credentials")?,
            namespace,
            host,
        })
    }

    /// Runs for ever: it retries whatever fails.
    pub async fn follow(self, deliver: impl Fn(Update)) {
        self.discover(&deliver).await;
        let api: Api<ConfigMap> = Api::namespaced(self.client.clone(), &self.namespace);
        let settings = watcher::Config::default()
            .labels(&format!("{CONFIGMAP_LABEL}={CONFIGMAP_LABEL_VALUE}"))
            .timeout(WATCH_SECONDS);
        let mut events = watcher(api, settings).default_backoff().boxed();
        let (mut known, mut listing) = (ConfigMaps::default(), BTreeMap::new());
        while let Some(event) = events.next().await {
            match event {
                Ok(watcher::Event::Init) => listing.clear(),
                Ok(watcher::Event::InitApply(object)) => listing.extend([entry_of(object)]),
                Ok(watcher::Event::InitDone) => {
                    if !known.is_listed {
                        self.discover(&deliver).await;
                    }
                    known = ConfigMaps {
                        keys: std::mem::take(&mut listing),
                        is_listed: true,
                    };
                    deliver(Update::ConfigMaps(known.clone()));
                }
                Ok(watcher::Event::Apply(object)) => {
                    known.keys.extend([entry_of(object)]);
                    deliver(Update::ConfigMaps(known.clone()));
                }
                Ok(watcher::Event::Delete(object)) => {
                    known.keys.remove(&entry_of(object).0);
                    deliver(Update::ConfigMaps(known.clone()));
                }
                Err(error) => deliver(Update::Failed(error.to_string())),
            }
        }
    }

    async fn discover(&self, deliver: &impl Fn(Update)) {
        if let Ok(addresses) = tokio::net::lookup_host((self.host.as_str(), 0)).await {
            deliver(Update::ApiServer(
                addresses.map(|address| address.ip()).collect(),
            ));
        }
        let services: Api<Service> = Api::namespaced(self.client.clone(), "kube-system");
        if let Ok(Ok(service)) =
            tokio::time::timeout(DISCOVERY_TIMEOUT, services.get("kube-dns")).await
            && let Some(address) = service.spec.and_then(|spec| spec.cluster_ip?.parse().ok())
        {
            deliver(Update::ClusterDns(address));
        }
    }
}

/// `kubectl create configmap --from-file` puts a file that is not UTF-8 under `binaryData`.
fn entry_of(object: ConfigMap) -> (String, BTreeMap<String, String>) {
    let id = format!(
        "{}/{}",
        object.namespace().unwrap_or_default(),
        object.name_any()
    );
    let binary = object
        .binary_data
        .into_iter()
        .flatten()
        .map(|(key, bytes)| (key, String::from_utf8_lossy(&bytes.0).into_owned()));
    (
        id,
        object.data.into_iter().flatten().chain(binary).collect(),
    )
}

//! All that the agent knows of the cluster, as one plain value.

use std::{collections::BTreeMap, net::IpAddr};

use byway_config::{Origin, Service, ServiceSettings, Services, Source};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Announced, Condition, Subject};
use crate::endpoints::pods::Pod;

/// Stored, so that an agent that starts with the API server down carries on from it.
/// `None` stands for what has never been listed.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ClusterView {
    /// The labelled ConfigMaps of the agent's own namespace.
    pub configmaps: Option<ConfigMaps>,
    pub team_configmaps: ConfigMaps,
    pub route_sets: RouteSets,
    /// The annotated ExternalName Services.
    pub services: Services,
    /// This node's.
    pub pods: Option<Vec<Pod>>,
    /// Their labels, by name. They are followed once a route selects by them, and stored only with the pods.
    #[serde(skip)]
    pub namespaces: Option<Namespaces>,
    /// Empty if the cluster has no such Node.
    pub node: Option<NodeFacts>,
    /// The addresses and pod ranges of all nodes, aggregated.
    pub node_ranges: Vec<IpNet>,
    #[serde(flatten)]
    pub discovery: Discovery,
    /// What the agent dials to reach the API server, a proxy included.
    pub api_server: Vec<IpAddr>,
    /// The host names of those, in lower case with no trailing dot. An address has none.
    pub api_names: Vec<String>,
    /// The pods of cluster DNS. They are followed only where pods may dial them in the Service's place.
    #[serde(skip)]
    pub dns_endpoints: Vec<IpAddr>,

    /// The cloud's metadata and DNS servers. Each agent finds them anew, also without a cluster.
    #[serde(skip)]
    pub cloud_services: Vec<IpAddr>,
    /// The resource version at which each watch last changed this view.
    pub versions: BTreeMap<Subject, String>,
}

/// Each as a ConfigMap with one key, and with its generation for a version.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RouteSets {
    pub own: ConfigMaps,
    pub teams: ConfigMaps,
    /// The resource version. Earlier releases could not read it among the others.
    pub version: String,
}

impl RouteSets {
    pub fn is_empty(&self) -> bool {
        self.own.is_empty() && self.teams.is_empty()
    }
}

pub type Namespaces = BTreeMap<String, BTreeMap<String, String>>;

/// By `namespace/name`.
pub type ConfigMaps = BTreeMap<String, ConfigMap>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct ConfigMap {
    pub uid: String,
    pub version: String,
    pub keys: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeFacts {
    pub labels: BTreeMap<String, String>,
    /// Its pod ranges and its addresses.
    pub ranges: Vec<IpNet>,
    /// `shared` or `local`, on a node of OVN-Kubernetes.
    pub ovn_gateway_mode: Option<String>,
}

/// The part of the view that is read now and then, and not watched.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Discovery {
    pub service_ranges: Vec<IpNet>,
    pub pod_ranges: Vec<IpNet>,
    /// Where the `kubernetes` Service leads.
    pub api_endpoints: Vec<IpAddr>,
    pub cluster_dns: Option<IpAddr>,
    /// The hosts by which kubelets reach the API server, in lower case, with their addresses.
    pub control_plane: BTreeMap<String, Vec<IpAddr>>,
    /// Those in the API server's certificate, of which a kubelet's must be one.
    pub certified_names: Vec<String>,
}

impl ClusterView {
    pub fn take_content(&mut self, content: Content, version: String) -> Subject {
        let subject = match content {
            Content::ConfigMaps { own, teams } => {
                (self.configmaps, self.team_configmaps) = (Some(own), teams);
                Subject::ConfigMaps
            }
            Content::Services { own, teams } => {
                (self.services.own, self.services.teams) = (own, teams);
                Subject::Services
            }
            Content::Pods(pods) => {
                let earlier = self.pods.replace(pods);
                self.complete_pods(&earlier.unwrap_or_default());

                Subject::Pods
            }
            Content::Node(node) => {
                self.node = Some(node);
                Subject::Node
            }
        };
        self.versions.insert(subject, version);
        subject
    }

    /// Returns whether that changes a pod.
    pub fn take_namespaces(&mut self, namespaces: Namespaces) -> bool {
        let earlier = self.pods.clone();
        self.namespaces = Some(namespaces);
        self.complete_pods(earlier.as_deref().unwrap_or_default());
        self.pods != earlier
    }

    /// What the API server has not told this agent, the pods that the last one stored may.
    fn complete_pods(&mut self, earlier: &[Pod]) {
        for pod in self.pods.iter_mut().flatten() {
            let mut neighbours = earlier.iter().filter(|it| it.namespace == pod.namespace);
            let same = neighbours.clone().find(|it| it.uid == pod.uid);
            pod.service_account = pod
                .service_account
                .take()
                .or_else(|| same?.service_account.clone());
            pod.namespace_labels = match &self.namespaces {
                Some(all) => all.get(&pod.namespace).cloned(),
                None => neighbours.find_map(|it| it.namespace_labels.clone()),
            };
        }
    }

    /// Labels that nothing follows would be stale by the time that a route needs them.
    pub fn forget_unfollowed_labels(&mut self) {
        if self.namespaces.is_none() {
            self.pods
                .iter_mut()
                .flatten()
                .for_each(|it| it.namespace_labels = None);
        }
    }

    /// After a boot, other pods may have those addresses.
    pub fn forget_pod_addresses(&mut self) {
        for pod in self.pods.iter_mut().flatten() {
            (pod.addresses, pod.network_ready_at) = (Vec::new(), None);
        }
    }

    /// This agent's flags count, and not those of the one that stored the view.
    pub fn take_service_settings(&mut self, settings: Option<&ServiceSettings>) {
        match settings {
            Some(settings) => self.services.settings = settings.clone(),
            None => self.services = Services::default(),
        }
    }

    pub fn sources(&self) -> Vec<Source> {
        self.configmaps
            .iter()
            .chain([&self.route_sets.own])
            .flat_map(sources_of)
            .collect()
    }

    pub fn team_sources(&self) -> Vec<Source> {
        [&self.team_configmaps, &self.route_sets.teams]
            .into_iter()
            .flat_map(sources_of)
            .collect()
    }

    /// The cluster's Service and pod ranges.
    pub fn ranges(&self) -> impl Iterator<Item = IpNet> {
        let found = &self.discovery;
        found
            .service_ranges
            .iter()
            .chain(&found.pod_ranges)
            .copied()
    }

    /// The nodes' ranges, and every address of the API server and of the cloud's own servers.
    pub fn protected(&self) -> impl Iterator<Item = IpNet> {
        let api_server = self.api_server.iter().chain(&self.discovery.api_endpoints);
        let of_kubelets = self.discovery.control_plane.values().flatten();
        let servers = api_server
            .chain(of_kubelets)
            .chain(&self.cloud_services)
            .copied();
        let node = self.node.iter().flat_map(|node| &node.ranges);
        let nodes = node.chain(&self.node_ranges).copied();
        nodes.chain(servers.map(IpNet::from))
    }
}

fn sources_of(configmaps: &ConfigMaps) -> impl Iterator<Item = Source> {
    configmaps.iter().flat_map(|(id, configmap)| {
        let (namespace, name) = id.split_once('/').unwrap_or(("", id));
        configmap.keys.iter().map(move |(key, text)| Source {
            origin: Origin::ConfigMap {
                namespace: namespace.to_owned(),
                name: name.to_owned(),
                key: key.clone(),
            },
            text: text.clone(),
        })
    })
}

pub enum Update {
    /// Content, with the resource version at which a watch saw it. Only sent when it has changed.
    Watched(Content, String),
    Discovery(Discovery),
    /// The addresses and pod ranges of all nodes.
    NodeRanges(Vec<IpNet>),
    /// The addresses that the agent dials: the API server's, and its proxy's.
    Dialled(Vec<IpAddr>),
    /// The names of those that are given by name.
    DialledNames(Vec<String>),
    DnsEndpoints(Vec<IpAddr>),
    Namespaces(Namespaces),
    RouteSets(RouteSets),
    Condition(Subject, Condition),
    /// To be stored for the next agent.
    Announced(Announced),
}

pub enum Content {
    ConfigMaps {
        own: ConfigMaps,
        teams: ConfigMaps,
    },
    Services {
        own: Vec<Service>,
        teams: Vec<Service>,
    },
    Pods(Vec<Pod>),
    Node(NodeFacts),
}

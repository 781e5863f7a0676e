//! The API server.
//!
//! [`Cluster`] works on another thread, so that nothing the API server does can hold up the agent's loop.

pub mod agents;
pub mod agents_client;
mod backoff;
mod certificate;
pub mod client;
mod discovery;
pub mod events;
pub mod gateways;
mod kubeconfig;
pub mod leases;
mod node_ranges;
mod objects;
mod pools;
pub mod proxy;
pub mod removal;
mod route_sets;
pub mod secret;
mod taint;
pub mod uninstall;
pub mod unlabelled;
pub mod watch;

use std::{cell::Cell, time::Duration};

use anyhow::Result;
use byway_config::{CONFIGMAP_LABEL, CONFIGMAP_LABEL_VALUE, ServiceSettings};
use byway_core::cluster::{
    Announced, ClusterView, Condition, ConfigMaps, Content, Kind, Subject, Update, Verdict,
};
use byway_core::reconcile::Report;
use byway_core::reconcile::update;
use byway_io::runtime::Thread;
use k8s_openapi::api::core::v1 as api;
use tokio::{
    sync::{
        mpsc,
        watch::{Receiver, Sender, channel},
    },
    time::timeout,
};

use self::{objects::OwnNode, watch::Watch};

/// How long the first ConfigMaps wait for the ranges that their routes must not capture.
const DISCOVERY_WAIT: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Settings {
    /// If not the agent's own.
    pub namespace: Option<String>,
    pub node_name: String,
    /// The key of the taint that a ready agent removes.
    pub not_ready_taint: String,
    /// Whether to follow the labelled ConfigMaps of every namespace.
    pub teams: bool,
    /// `None`: ExternalName Services are not followed.
    pub services: Option<ServiceSettings>,
}

type Deliver<'a> = &'a dyn Fn(Update);

/// What the agent tells the cluster. Nothing here waits.
pub struct Cluster {
    pub home: leases::Home,
    is_ready: Sender<bool>,
    wants_dns_endpoints: Sender<bool>,
    wants_namespaces: Sender<bool>,
    route_sets: Sender<route_sets::Own>,
    verdicts: mpsc::UnboundedSender<Vec<Verdict>>,
}

impl Cluster {
    /// Fails if there are no credentials. Whatever fails later is retried for ever.
    pub async fn follow(
        settings: Settings,
        known: ClusterView,
        announced: Announced,
        deliver: impl Fn(Update) + Send + 'static,
    ) -> Result<Self> {
        let namespace = client::connect().await?.default_namespace().to_owned();
        let namespace = settings.namespace.clone().unwrap_or(namespace);
        let (verdicts, to_announce) = mpsc::unbounded_channel();
        let is_ready = Sender::new(false);
        let readiness = is_ready.subscribe();
        let wants_dns_endpoints = Sender::new(false);
        let dns_is_wanted = wants_dns_endpoints.subscribe();
        let (wants_namespaces, namespaces_are_wanted) = channel(false);
        let (route_sets, own_route_sets) = channel(route_sets::Own::default());
        let cluster = Self {
            route_sets,

            wants_namespaces,

            wants_dns_endpoints,
            home: leases::Home {
                namespace: namespace.clone(),
                node_name: settings.node_name.clone(),
            },
            is_ready,
            verdicts,
        };
        let home = cluster.home.clone();
        Thread::Sources.run(async move || {
            let (knows_nodes, knows_route_sets) = (Sender::new(false), Sender::new(false));
            let (is_discovered, taints) = (Sender::new(false), Sender::new(Vec::new()));
            let node_name = &settings.node_name;
            tokio::join!(
                discovery::repeat(known.discovery.clone(), &is_discovered, &deliver),
                discovery::follow_dialled(&deliver),
                discovery::follow_dns_endpoints(dns_is_wanted, &deliver),
                node_ranges::follow(&home, &known.node_ranges, &knows_nodes, &deliver),
                configmaps(
                    &settings,
                    &namespace,
                    &known,
                    [&is_discovered, &knows_nodes, &knows_route_sets],
                    &deliver
                ),
                services(&settings, &namespace, &known, &deliver),
                namespaces(namespaces_are_wanted, &known, &deliver),
                route_sets::follow(
                    &namespace,
                    settings.teams,
                    &known,
                    &knows_route_sets,
                    &deliver
                ),
                route_sets::report(&home, settings.teams, own_route_sets, &deliver),
                pods(node_name, &known, &deliver),
                node(node_name, &known, &taints, &deliver),
                taint::remove_when_ready(&settings, taints.subscribe(), readiness, &deliver),
                events::announce(announced, to_announce, &deliver),
            );
        })?;
        Ok(cluster)
    }

    /// A ready agent takes the not-ready taint off its node.
    pub fn report(&self, report: &Report) {
        self.route_sets.send_modify(|it| {
            it.blocker = report.blocked_by.first().map(|it| it.message.clone());
            it.degraded_by.clone_from(&report.degraded_by);
        });
        let is_ready = report.blockers.is_empty();
        self.is_ready.send_if_modified(|was| update(was, is_ready));
    }

    pub fn follow_dns_endpoints(&self) {
        self.wants_dns_endpoints.send_replace(true);
    }

    pub fn follow_namespaces(&self) {
        self.wants_namespaces.send_replace(true);
    }

    /// Takes a verdict for every object. A RouteSet's goes into its status, and any other that is new makes an Event.
    pub fn announce(&self, mut verdicts: Vec<Verdict>) {
        let sets = verdicts.extract_if(.., |it| it.kind == Kind::RouteSet);
        let sets = sets.map(|it| (it.object.clone(), it)).collect();
        self.route_sets.send_modify(|it| it.verdicts = sets);
        let _ = self.verdicts.send(verdicts);
    }
}

async fn configmaps(
    settings: &Settings,
    namespace: &str,
    known: &ClusterView,
    awaited: [&Sender<bool>; 3],
    deliver: Deliver<'_>,
) {
    let scope = if settings.teams {
        kube::core::Request::new("/api/v1/configmaps")
    } else {
        kube::core::Request::new(format!("/api/v1/namespaces/{namespace}/configmaps"))
    };
    let watch = Watch::new(Subject::ConfigMaps, scope, known, deliver)
        .labels(format!("{CONFIGMAP_LABEL}={CONFIGMAP_LABEL_VALUE}"));
    let own_prefix = format!("{namespace}/");
    let is_first = Cell::new(true);
    let publish = async |all: &ConfigMaps, version: String| {
        if is_first.take() {
            let ranges = async {
                for is_known in awaited {
                    let _ = is_known.subscribe().wait_for(|is| *is).await;
                }
            };
            let _ = timeout(DISCOVERY_WAIT, ranges).await;
        }
        let (own, teams) = all
            .clone()
            .into_iter()
            .partition(|(id, _)| id.starts_with(&own_prefix));
        deliver(Update::Watched(Content::ConfigMaps { own, teams }, version));
    };
    watch
        .run::<api::ConfigMap, _>(objects::configmap, publish)
        .await;
}

async fn services(settings: &Settings, namespace: &str, known: &ClusterView, deliver: Deliver<'_>) {
    if settings.services.is_none() {
        return;
    }
    let scope = kube::core::Request::new("/api/v1/services");
    Watch::new(Subject::Services, scope, known, deliver)
        // Kubernetes 1.31 is the first that selects Services by type.
        .fields_if_supported("spec.type=ExternalName".to_owned())
        .run::<api::Service, _>(objects::service, async |all, version| {
            let (own, teams) = all
                .values()
                .cloned()
                .partition(|it| it.namespace == namespace);
            deliver(Update::Watched(Content::Services { own, teams }, version));
        })
        .await;
}

async fn namespaces(mut is_wanted: Receiver<bool>, known: &ClusterView, deliver: Deliver<'_>) {
    if is_wanted.wait_for(|it| *it).await.is_err() {
        return;
    }
    let scope = kube::core::Request::new("/api/v1/namespaces");
    let labels =
        |it: api::Namespace| Some((it.metadata.name?, it.metadata.labels.unwrap_or_default()));
    Watch::new(Subject::Namespaces, scope, known, deliver)
        .run(labels, async |all, _| {
            deliver(Update::Namespaces(all.values().cloned().collect()))
        })
        .await;
}

async fn pods(node_name: &str, known: &ClusterView, deliver: Deliver<'_>) {
    let scope = kube::core::Request::new("/api/v1/pods");
    Watch::new(Subject::Pods, scope, known, deliver)
        .fields(format!("spec.nodeName={node_name}"))
        .run::<api::Pod, _>(objects::pod, async |pods, version| {
            let pods = Content::Pods(pods.values().cloned().collect());
            deliver(Update::Watched(pods, version));
        })
        .await;
}

async fn node(name: &str, known: &ClusterView, taints: &Sender<Vec<String>>, deliver: Deliver<'_>) {
    let scope = kube::core::Request::new("/api/v1/nodes");
    Watch::new(Subject::Node, scope, known, deliver)
        .fields(format!("metadata.name={name}"))
        .run::<api::Node, _>(objects::node, async |nodes, version| {
            let node = nodes.values().next().cloned();
            let condition = match node {
                Some(_) => Condition::InSync,
                None => Condition::Failing(format!(
                    "the cluster has no Node named {name}, so its labels and pods are not known"
                )),
            };
            deliver(Update::Condition(Subject::NodeName, condition));
            let OwnNode { facts, taint_keys } = node.unwrap_or_default();
            taints.send_replace(taint_keys);
            deliver(Update::Watched(Content::Node(facts), version));
        })
        .await;
}

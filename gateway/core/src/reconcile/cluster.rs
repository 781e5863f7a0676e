//! What the agent knows of the cluster, and what it tells it. From files, it knows only the cloud.

use std::mem::take;

use byway_config::{Accepted, Service, Standing, ids::id_of, problem::Place};

use super::{Document, configuration::Configuration};
use crate::{
    cluster::{Announced, ClusterView, Contact, Content, Kind, Subject, Update, Verdict},
    endpoints::pods::Pod,
};

pub struct Cluster {
    pub view: ClusterView,
    pub contact: Contact,
    pub exists: bool,
    has_new_text: bool,
    announced: Option<Announced>,
}

/// What an update bears on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    ConfigMaps,
    Services,
    Pods,
    /// Its labels or its ranges.
    Node,
    /// What is never captured, or cluster DNS.
    Addresses,
    Announced,
    Condition,
}

impl Cluster {
    pub fn resume(view: ClusterView, contact: Contact, exists: bool) -> Self {
        Self {
            view,
            contact,
            exists,
            has_new_text: false,
            announced: None,
        }
    }

    pub fn take(&mut self, update: Update, unix_seconds: u64) -> Change {
        let change = match update {
            Update::Watched(content, version) => {
                let change = match content {
                    Content::ConfigMaps { .. } => Change::ConfigMaps,
                    Content::Services { .. } => Change::Services,
                    Content::Pods(_) => Change::Pods,
                    Content::Node(_) => Change::Node,
                };
                self.view.take_content(content, version);
                change
            }
            Update::Discovery(discovery) => {
                self.view.take_discovery(discovery);
                Change::Addresses
            }
            Update::NodeRanges(ranges) => {
                self.view.node_ranges = ranges;
                Change::Addresses
            }
            Update::Dialled(addresses) => {
                self.view.api_server = addresses;
                Change::Addresses
            }
            Update::DialledNames(names) => {
                self.view.api_names = names;
                Change::Addresses
            }
            Update::Condition(subject, condition) => {
                self.contact.note(subject, condition, unix_seconds);
                Change::Condition
            }
            Update::Announced(announced) => {
                self.announced = Some(announced);
                Change::Announced
            }
        };
        self.has_new_text |= matches!(change, Change::ConfigMaps | Change::Services);
        change
    }

    /// Once the ConfigMaps and Services that last came from the API server are loaded.
    pub fn verdicts(&mut self, configuration: &Configuration) -> Option<Vec<Verdict>> {
        if !configuration.is_synced || !take(&mut self.has_new_text) {
            return None;
        }
        let own = self.view.configmaps.iter().flatten();
        let verdicts = own.chain(&self.view.team_configmaps).map(|(id, it)| {
            let problems = configuration.problems.iter();
            let problems = problems.filter(|it| it.place.configmap.as_ref() == Some(id));
            Verdict {
                kind: Kind::ConfigMap,
                object: id.clone(),
                uid: it.uid.clone(),
                version: it.version.clone(),
                accepted: configuration.accepted.get(id).copied().unwrap_or_default(),
                problems: problems.cloned().collect(),
            }
        });
        let services = &self.view.services;
        let on_services = (services.own.iter().chain(&services.teams))
            .filter(|service| service.asks_for_route(&services.settings))
            .map(|service| verdict_on(service, configuration));
        Some(verdicts.chain(on_services).collect())
    }

    pub fn document(&self) -> Document {
        Document::Cluster(Box::new(self.view.clone()), self.announced.clone())
    }

    pub fn pods(&self) -> &[Pod] {
        self.view.pods.as_deref().unwrap_or_default()
    }

    /// Whether a first listing is still to come, with nothing stored to stand in for it.
    pub fn is_unknown(&self) -> bool {
        self.blockers().next().is_some() && (self.view.pods.is_none() || self.view.node.is_none())
    }

    /// The ConfigMaps are not named here, since the configuration has a blocker of its own.
    pub fn blockers(&self) -> impl Iterator<Item = String> {
        self.contact
            .awaited()
            .filter(|subject| self.exists && *subject != Subject::ConfigMaps)
            .map(|subject| format!("the API server has not listed {subject} yet"))
    }
}

fn verdict_on(service: &Service, configuration: &Configuration) -> Verdict {
    let id = service.id();
    let is_its = |place: &Place| place.service.as_ref() == Some(&id);
    let routes = configuration.config.routes.iter();
    let routes = routes.filter(|route| is_its(&route.place) && route.standing == Standing::Current);
    let problems = configuration.problems.iter().filter(|it| is_its(&it.place));
    let annotations = service.annotations.iter();
    let text: Vec<_> = annotations
        .map(|(key, value)| format!("{key}={value}"))
        .collect();
    Verdict {
        kind: Kind::Service,
        uid: service.uid.clone(),
        version: id_of(&text.join("\n")).to_string(),
        accepted: Accepted {
            routes: routes.count(),
            exits: 0,
        },
        problems: problems.cloned().collect(),
        object: id,
    }
}

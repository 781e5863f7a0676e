//! What the agent knows of the cluster, and what it tells it. From files, it knows only the cloud.

use std::mem::take;

use byway_config::{Accepted, Service, Standing, ids::id_of, problem::Place};

use super::{
    Document,
    configuration::Configuration,
    effect::Now,
    schedule::Step::{self, *},
};
use crate::{
    cluster::{Announced, ClusterView, Contact, Kind, Subject, Update, Verdict},
    endpoints::pods::Pod,
};

pub struct Cluster {
    pub view: ClusterView,
    pub contact: Contact,
    pub exists: bool,
    has_new_text: bool,
    announced: Option<Announced>,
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

    /// Gives the steps that it makes due.
    pub fn take(
        &mut self,
        update: Update,
        configuration: &mut Configuration,
        now: Now,
    ) -> &'static [Step] {
        match update {
            Update::Watched(content, version) => {
                let subject = self.view.take_content(content, version);
                if let Subject::ConfigMaps | Subject::Services = subject {
                    self.has_new_text = true;
                    configuration.take_view(&self.view, subject == Subject::ConfigMaps);
                }
                return match subject {
                    Subject::Pods => &[Judge, StoreCluster],
                    Subject::Node => &[Load, Compile, StoreCluster],
                    _ => &[Load, Announce, StoreCluster],
                };
            }
            Update::Condition(subject, condition) => {
                self.contact.note(subject, condition, now.unix_seconds);
                return &[];
            }
            Update::Announced(announced) => {
                self.announced = Some(announced);
                return &[StoreCluster];
            }
            Update::DnsEndpoints(addresses) => {
                self.view.dns_endpoints = addresses;
                return &[Judge];
            }
            Update::Namespaces(all) => {
                let has_changed = self.view.take_namespaces(all);
                return if has_changed {
                    &[Judge, StoreCluster]
                } else {
                    &[]
                };
            }
            Update::RouteSets(sets) => {
                (self.view.route_sets, self.has_new_text) = (sets, true);
                configuration.take_view(&self.view, false);
                return &[Load, Announce, StoreCluster];
            }
            Update::Discovery(discovery) => self.view.discovery = discovery,
            Update::NodeRanges(ranges) => self.view.node_ranges = ranges,
            Update::Dialled(addresses) => self.view.api_server = addresses,
            Update::DialledNames(names) => self.view.api_names = names,
        }
        &[Compile, StoreCluster]
    }

    /// Once the ConfigMaps and Services that last came from the API server are loaded.
    pub fn verdicts(&mut self, configuration: &Configuration) -> Option<Vec<Verdict>> {
        if !configuration.is_synced || !take(&mut self.has_new_text) {
            return None;
        }
        let own = self.view.configmaps.iter().flatten();
        let configmaps = own
            .chain(&self.view.team_configmaps)
            .map(|it| (Kind::ConfigMap, it));
        let sets = &self.view.route_sets;
        let sets = sets
            .own
            .iter()
            .chain(&sets.teams)
            .map(|it| (Kind::RouteSet, it));
        let verdicts = configmaps.chain(sets).map(|(kind, (id, it))| {
            let routes = configuration
                .config
                .routes
                .iter()
                .take_while(|_| kind == Kind::RouteSet);
            let routes = routes.filter(|it| it.place.configmap.as_ref() == Some(id));
            let problems = configuration.problems.iter();
            let problems = problems.filter(|it| it.place.configmap.as_ref() == Some(id));
            Verdict {
                kind,
                nodes: routes.map(|it| it.nodes.clone()).collect(),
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
        let awaited = self.contact.awaited();
        let awaited = awaited.filter(|it| self.exists && *it != Subject::ConfigMaps);
        awaited.map(|subject| format!("the API server has not listed {subject} yet"))
    }
}

fn verdict_on(service: &Service, configuration: &Configuration) -> Verdict {
    let id = service.id();
    let is_its = |place: &Place| place.service.as_ref() == Some(&id);
    let routes = configuration.config.routes.iter();
    let routes = routes.filter(|route| is_its(&route.place) && route.standing == Standing::Current);
    let problems = configuration.problems.iter().filter(|it| is_its(&it.place));
    let annotations = service.annotations.iter();
    let text = Vec::from_iter(annotations.map(|(key, value)| format!("{key}={value}")));
    Verdict {
        kind: Kind::Service,
        nodes: Vec::new(),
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

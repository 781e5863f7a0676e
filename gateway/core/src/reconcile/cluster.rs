//! What the agent knows of the cluster, and what it tells it. From files, it knows only the cloud.

use anyhow::Result;
use byway_api::report::Report;
use byway_config::{
    Accepted, Service, Standing,
    ids::id_of,
    problem::{Place, Problem},
};
use byway_core::{
    cluster::{Announced, ClusterView, Contact, Content, Kind, Subject, Update, Verdict},
    endpoints::pods::Pod,
};
use byway_io::{clock, state::StateDir};

use super::{Event, Events, Input, configuration::Configuration};

#[derive(Default)]
pub struct Cluster {
    pub view: ClusterView,
    contact: Contact,
    api: Option<byway_kube::Cluster>,
    has_new_view: bool,
    has_new_text: bool,
    to_store: Option<Announced>,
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
    OnlyTheReport,
}

impl Cluster {
    /// With the API server down, an agent carries on from what the last one saw.
    pub(super) async fn follow(input: &Input, state: &StateDir, events: Events) -> Result<Self> {
        let Input::Cluster(settings) = input else {
            let mut none = Self::default();
            none.view.cloud_services = crate::sources::cloud::service_addresses();
            return Ok(none);
        };
        let mut view: ClusterView = state.read_or_set_aside();
        view.cloud_services = crate::sources::cloud::service_addresses();
        view.take_service_settings(settings.services.as_ref());
        let deliver = move |update| drop(events.send(Event::Cluster(update)));
        let announced = state.read_or_set_aside();
        let api =
            byway_kube::Cluster::follow(settings.clone(), view.clone(), announced, deliver).await?;
        Ok(Self {
            view,
            contact: Contact::resume(
                state.read_or_set_aside::<Report>().last_sync_at,
                settings.services.is_some(),
                settings.not_ready_taint.clone(),
            ),
            api: Some(api),
            ..Self::default()
        })
    }

    pub fn take(&mut self, update: Update) -> Change {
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
                self.contact.note(subject, condition, clock::unix_seconds());
                Change::OnlyTheReport
            }
            Update::Announced(announced) => {
                self.to_store = Some(announced);
                Change::OnlyTheReport
            }
        };
        self.has_new_view |= change != Change::OnlyTheReport;
        self.has_new_text |= matches!(change, Change::ConfigMaps | Change::Services);
        change
    }

    /// Once the ConfigMaps and Services that last came from the API server are loaded.
    pub fn announce(&mut self, configuration: &Configuration) {
        if !configuration.is_synced {
            return;
        }
        let (Some(api), true) = (&self.api, std::mem::take(&mut self.has_new_text)) else {
            return;
        };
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
        api.announce(verdicts.chain(on_services).collect());
    }

    pub fn namespace(&self) -> Option<String> {
        self.home().map(|home| home.namespace)
    }

    pub fn home(&self) -> Option<byway_kube::leases::Home> {
        self.api.as_ref().map(|api| api.home.clone())
    }

    pub fn set_ready(&self, is_ready: bool) {
        if let Some(api) = &self.api {
            api.set_ready(is_ready);
        }
    }

    pub fn store(&mut self, state: &StateDir) -> Result<()> {
        if self.has_new_view {
            state.write(&self.view)?;
            self.has_new_view = false;
        }
        if let Some(announced) = &self.to_store {
            state.write(announced)?;
            self.to_store = None;
        }
        Ok(())
    }

    pub fn pods(&self) -> &[Pod] {
        self.view.pods.as_deref().unwrap_or_default()
    }

    /// Whether a first listing is still to come, with nothing stored to stand in for it.
    pub fn is_unknown(&self) -> bool {
        self.blockers().next().is_some() && (self.view.pods.is_none() || self.view.node.is_none())
    }

    pub fn last_sync(&self) -> Option<u64> {
        self.contact.last_sync()
    }

    /// The ConfigMaps are not named here, since the configuration has a blocker of its own.
    pub fn blockers(&self) -> impl Iterator<Item = String> {
        self.contact
            .awaited()
            .filter(|subject| self.api.is_some() && *subject != Subject::ConfigMaps)
            .map(|subject| format!("the API server has not listed {subject} yet"))
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let warnings = self.contact.warnings();
        warnings.map(|message| Problem::warning(Default::default(), Place::default(), message))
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

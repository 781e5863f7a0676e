//! The configuration in force, from files or from the cluster.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::replace,
    sync::Arc,
};

use byway_config::{
    Accepted, Config, Diagnostic, LastGood, Loader, Origin, Route, Service, Services, Source,
    problem::{Place, Problem},
};

use super::Document;
use crate::{
    cluster::{ClusterView, NodeFacts},
    names::{Mentions, NameIndex, Scope},
};

#[derive(Default, PartialEq)]
struct Text {
    own: Vec<Source>,
    unreadable: Vec<(Origin, Diagnostic)>,
    teams: Vec<Source>,
    services: Services,
}

#[derive(Default)]
pub struct Configuration {
    pub config: Arc<Config>,
    /// Those of `config` whose `nodes` takes this node.
    pub routes: Arc<[Route]>,
    /// Whether any of those selects only some pods.
    pub tells_pods_apart: bool,
    /// The administrator's routes before the last edit, until that edit's names are resolved.
    pub outgoing: Vec<Route>,
    /// Of `routes` and `outgoing`.
    mentions: Arc<Mentions>,
    /// Those of the text alone, which are the same on every node.
    pub problems: Vec<Problem>,
    /// By ConfigMap.
    pub accepted: BTreeMap<String, Accepted>,
    last_good: LastGood,
    loader: Loader,
    /// Freeing it takes milliseconds, which can wait until the kernel is served.
    replaced: Option<(Arc<Config>, LastGood)>,
    node_labels: BTreeMap<String, String>,
    /// The text that `config` came from. `None` until there is any.
    text: Option<Text>,
    /// Text that has arrived and is not loaded yet.
    arrived: Option<Text>,
    /// Whether this agent has read the source itself, and not only what the last one stored.
    pub is_synced: bool,
}

impl Configuration {
    /// With the API server down, an agent carries on from the ConfigMaps that the last one saw.
    pub fn resume(last_good: LastGood, view: &ClusterView) -> Self {
        Self {
            last_good,
            arrived: view.configmaps.is_some().then(|| text_of(view)),
            ..Self::default()
        }
    }

    pub fn take_files(&mut self, own: Vec<Source>, unreadable: Vec<(Origin, Diagnostic)>) {
        self.arrived = Some(Text {
            own,
            unreadable,
            ..Text::default()
        });
        self.is_synced = true;
    }

    /// Before the first ConfigMaps, there are no exits to hold Services against.
    pub fn take_view(&mut self, view: &ClusterView, has_listed_configmaps: bool) {
        self.arrived = view.configmaps.is_some().then(|| text_of(view));
        self.is_synced |= has_listed_configmaps;
    }

    /// Whether an error in the administrator's own text has left it with no route.
    pub fn has_lost_every_route(&self) -> bool {
        if self.config.routes.iter().any(|route| route.team.is_none()) {
            return false;
        }
        let sources = self.text.iter().flat_map(|text| &text.teams);
        let teams = BTreeSet::from_iter(sources.filter_map(|it| it.origin.place().configmap));
        let services = self.text.iter().flat_map(|text| &text.services.teams);
        let services: BTreeSet<String> = services.map(Service::id).collect();
        let is_a_teams = |place: &Place| {
            place.configmap.iter().any(|it| teams.contains(it))
                || place.service.iter().any(|it| services.contains(it))
        };
        let mut errors = self.problems.iter().filter(|it| it.is_error());
        errors.any(|error| !is_a_teams(&error.place))
    }

    pub fn has_text(&self) -> bool {
        self.text.is_some() || self.arrived.is_some()
    }

    /// Returns whether there was changed text to load, or the node's labels changed the routes.
    pub fn load(&mut self, node: Option<&NodeFacts>) -> bool {
        let arrived = self.arrived.take();
        let text = arrived.filter(|text| self.text.as_ref() != Some(text));
        let no_labels = BTreeMap::new();
        let labels = node.map_or(&no_labels, |node| &node.labels);
        if text.is_none() && *labels == self.node_labels {
            return false;
        }
        self.node_labels = labels.clone();
        let has_new_text = text.is_some();
        if let Some(text) = text {
            let loaded = self.loader.load(
                &text.own,
                &text.unreadable,
                &text.teams,
                &text.services,
                &self.last_good,
            );
            self.replaced = Some((
                replace(&mut self.config, Arc::new(loaded.config)),
                replace(&mut self.last_good, loaded.last_good),
            ));
            (self.accepted, self.problems) = (loaded.accepted, loaded.problems);
            self.text = Some(text);
        }
        let routes = self.config.routes.iter();
        let here = routes.filter(|route| route.nodes.matches(labels));
        let before = replace(&mut self.routes, here.cloned().collect());
        self.tells_pods_apart = self.routes.iter().any(|it| it.from.tells_pods_apart());
        let has_changed = has_new_text || before != self.routes;
        // Through several quick edits, the routes to fall back on are those from before the first.
        if has_changed && self.outgoing.is_empty() {
            let own = before.iter().filter(|route| route.team.is_none());
            self.outgoing = own.cloned().collect();
        }
        self.mentions = Mentions::of(self.routes.iter().chain(&self.outgoing)).into();
        has_changed
    }

    /// Lets go of the outgoing routes.
    pub fn settle(&mut self) {
        self.outgoing = Vec::new();
        self.mentions = Mentions::of(&*self.routes).into();
    }

    pub fn index<'a>(&'a self, scope: &'a Scope) -> NameIndex<'a> {
        NameIndex::with(self.mentions.clone(), &self.routes, &self.outgoing, scope)
    }

    /// Those of the last load, also if an earlier agent made it.
    pub fn routes_by_name(&self) -> Vec<Route> {
        let stored = self.text.is_none().then(|| self.last_good.routes());
        let stored = stored.into_iter().flatten().filter(Route::matches_names);
        let loaded = self.routes.iter().filter(|it| it.matches_names());
        stored.chain(loaded.cloned()).collect()
    }

    /// Adds the warnings.
    pub fn lint(&mut self) {
        self.replaced = None;
        if let Some(problems) = self.loader.lint(&self.config) {
            self.problems = problems;
        }
    }

    pub fn document(&self) -> Document {
        Document::Configuration(self.last_good.clone(), self.config.clone())
    }
}

fn text_of(view: &ClusterView) -> Text {
    Text {
        own: view.sources(),
        unreadable: Vec::new(),
        teams: view.team_sources(),
        services: view.services.clone(),
    }
}

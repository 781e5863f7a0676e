//! The configuration in force, from files or from the cluster.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::replace,
};

use anyhow::Result;
use byway_api::basis::Definitions;
use byway_config::{
    Accepted, Config, LastGood, Loader, Route, Service, Services, Source,
    problem::{Problem, Severity},
};
use byway_core::cluster::{ClusterView, NodeFacts};
use byway_io::state::StateDir;

use crate::sources::files::Files;

#[derive(PartialEq)]
struct Text {
    own: Files,
    teams: Vec<Source>,
    services: Services,
}

#[derive(Default)]
pub struct Configuration {
    pub config: Config,
    /// Those of `config` whose `nodes` takes this node.
    pub routes: Vec<Route>,
    /// The administrator's routes before the last edit, until that edit's names are resolved.
    pub outgoing: Vec<Route>,
    /// Those of the text alone, which are the same on every node.
    pub problems: Vec<Problem>,
    /// By ConfigMap.
    pub accepted: BTreeMap<String, Accepted>,
    last_good: LastGood,
    loader: Loader,
    /// Freeing it takes milliseconds, which can wait until the kernel is served.
    replaced: Option<(Config, LastGood)>,
    node_labels: BTreeMap<String, String>,
    /// The text that `config` came from. `None` until there is any.
    text: Option<Text>,
    /// Text that has arrived and is not loaded yet.
    arrived: Option<Text>,
    /// Whether this agent has read the source itself, and not only what the last one stored.
    pub is_synced: bool,
    needs_storing: bool,
}

impl Configuration {
    /// With the API server down, an agent carries on from the ConfigMaps that the last one saw.
    pub fn resume(state: &StateDir, view: &ClusterView) -> Self {
        Self {
            last_good: state.read_or_set_aside(),
            arrived: view.configmaps.is_some().then(|| text_of(view)),
            ..Self::default()
        }
    }

    pub fn take_files(&mut self, own: Files) {
        let (teams, services) = Default::default();
        (self.arrived, self.is_synced) = (
            Some(Text {
                own,
                teams,
                services,
            }),
            true,
        );
    }

    pub fn take_configmaps(&mut self, view: &ClusterView) {
        (self.arrived, self.is_synced) = (Some(text_of(view)), true);
    }

    /// Before the first ConfigMaps there are no exits to hold them against.
    pub fn take_services(&mut self, view: &ClusterView) {
        if view.configmaps.is_some() {
            self.arrived = Some(text_of(view));
        }
    }

    /// Whether an error in the administrator's own text has left it with no route.
    pub fn has_lost_every_route(&self) -> bool {
        if self.config.routes.iter().any(|route| route.team.is_none()) {
            return false;
        }
        let teams = self
            .text
            .iter()
            .flat_map(|text| &text.teams)
            .filter_map(|source| source.origin.place().configmap);
        let teams: BTreeSet<String> = teams.collect();
        let services = self.text.iter().flat_map(|text| &text.services.teams);
        let services: BTreeSet<String> = services.map(Service::id).collect();
        let mut errors = self
            .problems
            .iter()
            .filter(|problem| problem.severity == Severity::Error);
        errors.any(|error| {
            let place = &error.place;
            place
                .configmap
                .as_ref()
                .is_none_or(|it| !teams.contains(it))
                && place
                    .service
                    .as_ref()
                    .is_none_or(|it| !services.contains(it))
        })
    }

    pub fn is_loaded(&self) -> bool {
        self.text.is_some()
    }

    /// Returns whether there was changed text to load, or the node's labels changed the routes.
    pub fn load(&mut self, node: Option<&NodeFacts>) -> bool {
        let text = self
            .arrived
            .take()
            .filter(|text| self.text.as_ref() != Some(text));
        let no_labels = BTreeMap::new();
        let labels = node.map_or(&no_labels, |node| &node.labels);
        if text.is_none() && *labels == self.node_labels {
            return false;
        }
        self.node_labels = labels.clone();
        let has_new_text = text.is_some();
        if let Some(text) = text {
            let Text {
                own,
                teams,
                services,
            } = &text;
            let loaded = self.loader.load(
                &own.sources,
                &own.unreadable,
                teams,
                services,
                &self.last_good,
            );
            self.replaced = Some((
                replace(&mut self.config, loaded.config),
                replace(&mut self.last_good, loaded.last_good),
            ));
            (self.accepted, self.problems) = (loaded.accepted, loaded.problems);
            (self.text, self.needs_storing) = (Some(text), true);
        }
        let here = self
            .config
            .routes
            .iter()
            .filter(|route| route.nodes.matches(labels));
        let before = replace(&mut self.routes, here.cloned().collect());
        let has_changed = has_new_text || before != self.routes;
        // Through several quick edits, the routes to fall back on are those from before the first.
        if has_changed && self.outgoing.is_empty() {
            self.outgoing = before
                .into_iter()
                .filter(|route| route.team.is_none())
                .collect();
        }
        has_changed
    }

    /// Adds the warnings. With many routes that takes a while, so the kernel is served first.
    pub fn lint(&mut self) {
        self.replaced = None;
        if let Some(problems) = self.loader.lint(&self.config) {
            self.problems = problems;
        }
    }

    pub fn store(&mut self, state: &StateDir) -> Result<()> {
        if self.needs_storing {
            state.write(&self.last_good)?;
            state.write(&byway_api::report::Labels::from(&self.config))?;
            state.write(&Definitions::from(&self.config))?;
            self.needs_storing = false;
        }
        Ok(())
    }
}

fn text_of(view: &ClusterView) -> Text {
    let own = Files {
        sources: view.sources(),
        unreadable: Vec::new(),
    };
    Text {
        own,
        teams: view.team_sources(),
        services: view.services.clone(),
    }
}

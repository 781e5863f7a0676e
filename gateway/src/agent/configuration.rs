//! The configuration in force, from files or from the cluster.

use std::collections::BTreeMap;

use anyhow::Result;
use byway_core::{
    config::{self, Accepted, Config, LastGood, Route, Source},
    problem::Problem,
};

use crate::{files::Files, kube::ClusterView, state::StateDir};

#[derive(PartialEq)]
struct Text {
    own: Files,
    teams: Vec<Source>,
}

#[derive(Default)]
pub struct Configuration {
    pub config: Config,
    /// The routes before the last edit, until that edit's names are resolved.
    pub outgoing: Vec<Route>,
    /// Those of the text alone, which are the same on every node.
    pub problems: Vec<Problem>,
    /// By ConfigMap.
    pub accepted: BTreeMap<String, Accepted>,
    last_good: LastGood,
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
        let teams = Vec::new();
        (self.arrived, self.is_synced) = (Some(Text { own, teams }), true);
    }

    pub fn take_configmaps(&mut self, view: &ClusterView) {
        (self.arrived, self.is_synced) = (Some(text_of(view)), true);
    }

    pub fn is_loaded(&self) -> bool {
        self.text.is_some()
    }

    /// Returns whether there was changed text to load.
    pub fn load(&mut self) -> bool {
        let Some(text) = self
            .arrived
            .take()
            .filter(|text| self.text.as_ref() != Some(text))
        else {
            return false;
        };
        let Text { own, teams } = &text;
        let loaded = config::load_with_teams(&own.sources, &own.unreadable, teams, &self.last_good);
        self.accepted = loaded.accepted;
        let before = std::mem::replace(&mut self.config, loaded.config);
        // Through several quick edits, the routes to fall back on are those from before the first.
        if self.outgoing.is_empty() {
            self.outgoing = before.routes;
        }
        (self.problems, self.last_good, self.text) =
            (loaded.problems, loaded.last_good, Some(text));
        self.needs_storing = true;
        true
    }

    pub fn store(&mut self, state: &StateDir) -> Result<()> {
        if self.needs_storing {
            state.write(&self.last_good)?;
            state.write(&crate::report::Labels::from(&self.config))?;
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
    }
}

//! The configuration in force, from files or from the cluster.

use anyhow::Result;
use byway_core::{
    config::{self, Config, LastGood, Route},
    problem::{Place, Problem},
};

use crate::{files::Files, kube::ConfigMaps, state::StateDir};

#[derive(Default)]
pub struct Configuration {
    pub config: Config,
    /// The routes before the last edit, until that edit's names are resolved.
    pub outgoing: Vec<Route>,
    problems: Vec<Problem>,
    last_good: LastGood,
    /// The text that `config` came from. `None` until there is any.
    text: Option<Files>,
    /// Text that has arrived and is not loaded yet.
    arrived: Option<Files>,
    configmaps: ConfigMaps,
    /// Whether this agent has read the source itself, and not only what the last one stored.
    pub is_synced: bool,
    api_failure: Option<String>,
    needs_storing: bool,
}

impl Configuration {
    /// With the API server down, an agent carries on from the ConfigMaps that the last one saw.
    pub fn resume(state: &StateDir, is_in_cluster: bool) -> Self {
        let configmaps: ConfigMaps = if is_in_cluster {
            state.read_or_set_aside()
        } else {
            ConfigMaps::default()
        };
        Self {
            last_good: state.read_or_set_aside(),
            arrived: configmaps.is_listed.then(|| text_of(&configmaps)),
            configmaps,
            ..Self::default()
        }
    }

    pub fn take_files(&mut self, files: Files) {
        self.arrived = Some(files);
        self.is_synced = true;
    }

    pub fn take_configmaps(&mut self, configmaps: ConfigMaps) {
        self.take_files(text_of(&configmaps));
        self.configmaps = configmaps;
        self.api_failure = None;
    }

    pub fn take_api_failure(&mut self, failure: String) {
        self.api_failure = Some(failure);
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
        let loaded = config::load(&text.sources, &text.unreadable, &self.last_good);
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
            state.write(&self.configmaps)?;
            state.write(&crate::report::Labels::from(&self.config))?;
            self.needs_storing = false;
        }
        Ok(())
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        let unreachable = self.api_failure.iter().map(|failure| {
            Problem::warning(
                Place::default(),
                format!(
                    "cannot follow the ConfigMaps, so the last routes stay in force: {failure}"
                ),
            )
        });
        self.problems.iter().cloned().chain(unreachable)
    }
}

fn text_of(configmaps: &ConfigMaps) -> Files {
    Files {
        sources: configmaps.sources(),
        unreadable: Vec::new(),
    }
}

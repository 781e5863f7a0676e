//! From what users wrote to the configuration in force.
//!
//! `yaml` parses text into a tree, `read` turns the tree into entries, valid or broken, `merge`
//! decides what is in force, and `lint` warns about what is valid but probably not meant.
//! `teams` then does the same for each team's namespace, within what the administrator delegates.

#[macro_use]
mod diagnostic;

mod accepted;
pub mod codes;
mod exit;
pub mod ids;
mod labels;
mod last_good;
pub mod limits;
mod lint;
pub mod matching;
mod merge;
mod model;
pub mod problem;
mod ranges;
mod read;
mod report;
pub mod schema;
mod services;
mod source;
mod teams;
pub mod wording;
mod yaml;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::take,
};

pub use accepted::Accepted;
pub use diagnostic::Diagnostic;
pub use exit::*;
pub use labels::{LabelSelector, is_qualified_name};
pub use last_good::LastGood;
pub use model::*;
pub use problem::ROUTE_SET_PREFIX;
pub use read::{
    CONFIGMAP_LABEL, CONFIGMAP_LABEL_VALUE, check_exit_name, parse_name, parse_namespace,
    parse_secret_name, parse_target,
};
use read::{ParseCache, TeamText, Written};
use report::Report;
pub use services::{Service, ServiceSettings, Services};
pub use source::{Origin, Source};

use crate::problem::Problem;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loaded {
    pub config: Config,
    /// Errors first, then by place.
    pub problems: Vec<Problem>,
    /// For the next call of [`load`].
    pub last_good: LastGood,
    /// For every ConfigMap that was read, by `namespace/name`. The same on every node.
    pub accepted: BTreeMap<String, Accepted>,
}

/// Reads and merges `sources`, whose order does not matter.
///
/// `unreadable` lists the sources that could not be fetched. They, and whatever is broken in the
/// others, are made up for from `last_good`.
pub fn load(
    sources: &[Source],
    unreadable: &[(Origin, Diagnostic)],
    last_good: &LastGood,
) -> Loaded {
    load_with_teams(sources, unreadable, &[], last_good)
}

/// As [`load`], with `team_sources`: the ConfigMaps of namespaces other than the administrator's.
pub fn load_with_teams(
    sources: &[Source],
    unreadable: &[(Origin, Diagnostic)],
    team_sources: &[Source],
    last_good: &LastGood,
) -> Loaded {
    let (mut loader, services) = (Loader::default(), Services::default());
    let loaded = loader.load(sources, unreadable, team_sources, &services, last_good);
    loader.with_warnings(loaded)
}

/// Judges manifests as a cluster would with byway in `namespace`: the labelled ConfigMaps that name
/// another are teams'.
pub fn load_as_cluster(
    sources: &[Source],
    unreadable: &[(Origin, Diagnostic)],
    namespace: &str,
) -> Loaded {
    let mut loader = Loader::default();
    loader.cache.administrator_namespace = Some(namespace.to_owned());
    let (services, last_good) = Default::default();
    let loaded = loader.load(sources, unreadable, &[], &services, &last_good);
    loader.with_warnings(loaded)
}

/// For one load after another. It parses only those of the administrator's sources that have changed.
#[derive(Default)]
pub struct Loader {
    cache: ParseCache,
    /// Of the last load, until it is linted.
    report: Option<Report>,
}

impl Loader {
    /// As [`load_with_teams`], with a route for each of `services` that asks for one, and without
    /// the warnings of [`lint`](Self::lint), which can wait.
    pub fn load(
        &mut self,
        sources: &[Source],
        unreadable: &[(Origin, Diagnostic)],
        team_sources: &[Source],
        services: &Services,
        last_good: &LastGood,
    ) -> Loaded {
        let mut load_after = |previous: &LastGood| {
            let mut report = Report::default();
            let mut written = self.cache.read(in_order(sources), &mut report);
            let places = sources.iter().chain(team_sources);
            let configmaps = places.filter_map(|it| it.origin.place().configmap);
            written.configmaps.extend(configmaps);
            for service in services.asking(&services.own) {
                let entry = read::service(service, &services.settings, &mut report);
                written.routes.push(entry);
            }
            for (origin, why) in in_order(unreadable) {
                report.error(origin.place(), why.clone());
                written.incomplete.add(&origin.place());
            }
            let loaded = merge_all(written, team_sources, services, previous, &mut report);
            (loaded, report)
        };
        let (mut loaded, report) = load_after(last_good);
        // History differs from node to node, and matters only where there is an error.
        let has_error = loaded.problems.iter().any(Problem::is_error);
        if has_error && !loaded.accepted.is_empty() && *last_good != LastGood::default() {
            loaded.accepted = load_after(&LastGood::default()).0.accepted;
        }
        self.report = Some(report);
        loaded
    }

    /// All the problems of the last load, which gave `config`. `None` if it has been asked already.
    pub fn lint(&mut self, config: &Config) -> Option<Vec<Problem>> {
        let mut report = self.report.take()?;
        lint::check(config, &mut report);
        Some(report.into_problems())
    }

    fn with_warnings(mut self, loaded: Loaded) -> Loaded {
        let problems = self.lint(&loaded.config).unwrap_or(loaded.problems);
        Loaded { problems, ..loaded }
    }
}

/// The administrator's configuration, and then the teams'.
fn merge_all(
    mut written: Written,
    team_sources: &[Source],
    services: &Services,
    previous: &LastGood,
    report: &mut Report,
) -> Loaded {
    let (mut config, mut last_good) = merge::merge(&mut written, previous, report);
    let mut texts: Vec<TeamText> = take(&mut written.team_texts);
    for source in in_order(team_sources) {
        texts.extend(TeamText::of(source, report));
    }
    let teams = teams::load(
        &texts,
        services,
        &config,
        &written.incomplete,
        previous,
        report,
    );
    config.routes.extend(teams.routes);
    config.routes.sort_by(|a, b| a.id.cmp(&b.id));
    last_good.teams = teams.history;
    Loaded {
        accepted: accepted::count(&written, &config),
        config,
        problems: report.clone().into_problems(),
        last_good,
    }
}

fn in_order<T: Ord>(items: &[T]) -> BTreeSet<&T> {
    items.iter().collect()
}

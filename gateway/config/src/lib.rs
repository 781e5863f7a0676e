//! From what users wrote to the configuration in force.
//!
//! `yaml` parses text into a tree, `read` turns the tree into entries, sound or broken, `merge`
//! decides what is in force, and `lint` warns about what is valid but probably not meant.
//! `teams` then does the same for each team's namespace, within what the administrator delegates.

mod accepted;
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
pub use exit::*;
pub use labels::{LabelSelector, is_qualified_name};
pub use last_good::LastGood;
pub use model::*;
pub use read::{
    CONFIGMAP_LABEL, CONFIGMAP_LABEL_VALUE, check_exit_name, parse_name, parse_namespace,
    parse_target, wireguard_device,
};
use read::{Memory, TeamText, Written};
use report::Report;
pub use services::{Service, ServiceSettings, Services};
pub use source::{Origin, Source};

use crate::problem::{Problem, Severity};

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
/// `unreadable` lists the sources that could not be fetched, each with the cause and the fix. They,
/// and whatever is broken in the others, are made up for from `last_good`.
pub fn load(sources: &[Source], unreadable: &[(Origin, String)], last_good: &LastGood) -> Loaded {
    load_with_teams(sources, unreadable, &[], last_good)
}

/// As [`load`], with `team_sources`: the ConfigMaps of namespaces other than the administrator's.
pub fn load_with_teams(
    sources: &[Source],
    unreadable: &[(Origin, String)],
    team_sources: &[Source],
    last_good: &LastGood,
) -> Loaded {
    load_with_services(
        sources,
        unreadable,
        team_sources,
        &Services::default(),
        last_good,
    )
}

/// As [`load_with_teams`], with a route for each of `services` that asks for one.
pub fn load_with_services(
    sources: &[Source],
    unreadable: &[(Origin, String)],
    team_sources: &[Source],
    services: &Services,
    last_good: &LastGood,
) -> Loaded {
    Input {
        sources,
        unreadable,
        team_sources,
        services,
        namespace: None,
    }
    .load_and_lint(last_good)
}

/// For one load after another. It parses only those of the administrator's sources that have changed.
#[derive(Default)]
pub struct Loader {
    memory: Memory,
    /// Of the last load, until it is linted.
    report: Option<Report>,
}

impl Loader {
    /// As [`load_with_services`], but without the warnings of [`lint`](Self::lint), which can wait.
    pub fn load(
        &mut self,
        sources: &[Source],
        unreadable: &[(Origin, String)],
        team_sources: &[Source],
        services: &Services,
        last_good: &LastGood,
    ) -> Loaded {
        Input {
            sources,
            unreadable,
            team_sources,
            services,
            namespace: None,
        }
        .load(last_good, self)
    }

    /// All the problems of the last load, which gave `config`. `None` if it has been asked already.
    pub fn lint(&mut self, config: &Config) -> Option<Vec<Problem>> {
        let mut report = self.report.take()?;
        lint::check(config, &mut report);
        Some(report.into_problems())
    }
}

/// Judges manifests as a cluster would with byway in `namespace`: the labelled ConfigMaps that name
/// another are teams'.
pub fn load_as_cluster(
    sources: &[Source],
    unreadable: &[(Origin, String)],
    namespace: &str,
) -> Loaded {
    Input {
        sources,
        unreadable,
        team_sources: &[],
        services: &Services::default(),
        namespace: Some(namespace),
    }
    .load_and_lint(&LastGood::default())
}

struct Input<'a> {
    sources: &'a [Source],
    unreadable: &'a [(Origin, String)],
    team_sources: &'a [Source],
    services: &'a Services,
    namespace: Option<&'a str>,
}

impl Input<'_> {
    fn load_and_lint(&self, last_good: &LastGood) -> Loaded {
        let mut loader = Loader::default();
        let loaded = self.load(last_good, &mut loader);
        Loaded {
            problems: loader.lint(&loaded.config).unwrap_or(loaded.problems),
            ..loaded
        }
    }

    fn load(&self, last_good: &LastGood, loader: &mut Loader) -> Loaded {
        let memory = &mut loader.memory;
        let (mut loaded, report) = self.load_once(last_good, memory);
        loader.report = Some(report);
        // History differs from node to node, and matters only where there is an error.
        let has_error = loaded
            .problems
            .iter()
            .any(|each| each.severity == Severity::Error);
        if has_error && !loaded.accepted.is_empty() && *last_good != LastGood::default() {
            loaded.accepted = self.load_once(&LastGood::default(), memory).0.accepted;
        }
        loaded
    }

    fn load_once(&self, previous: &LastGood, memory: &mut Memory) -> (Loaded, Report) {
        let mut report = Report::default();
        let mut written = self.read(memory, &mut report);
        let (mut config, mut last_good) = merge::merge(&mut written, previous, &mut report);

        let mut texts: Vec<TeamText> = take(&mut written.team_texts);
        for source in in_order(self.team_sources) {
            match TeamText::of(source) {
                Some(text) => texts.push(text),
                None => report.error(
                    source.origin.place(),
                    "a team's routes go in a ConfigMap; move them to one",
                ),
            }
        }
        let teams = teams::load(
            &texts,
            self.services,
            &config,
            &written.doubts,
            previous,
            &mut report,
        );
        config.routes.extend(teams.routes);
        config.routes.sort_by(|a, b| a.id.cmp(&b.id));
        last_good.teams = teams.history;
        let loaded = Loaded {
            accepted: accepted::count(&written, &config),
            config,
            problems: report.clone().into_problems(),
            last_good,
        };
        (loaded, report)
    }

    fn read(&self, memory: &mut Memory, report: &mut Report) -> Written {
        let all = self.sources.iter().chain(self.team_sources);
        let mut written = Written {
            configmaps: all
                .filter_map(|source| source.origin.place().configmap)
                .collect(),
            administrator_namespace: self.namespace.map(str::to_owned),
            ..Written::default()
        };
        memory.read(in_order(self.sources), &mut written, report);
        for service in self.services.asking(&self.services.own) {
            let entry = read::service(service, &self.services.settings, report);
            written.routes.push(entry);
        }
        for (origin, why) in in_order(self.unreadable) {
            report.error(origin.place(), why);
            written.doubts.add(&origin.place());
        }
        written
    }
}

fn in_order<T: Ord>(items: &[T]) -> BTreeSet<&T> {
    items.iter().collect()
}

//! From what users wrote to the configuration in force.
//!
//! `yaml` parses text into a tree, `read` turns the tree into entries, sound or broken, `merge`
//! decides what is in force, and `lint` warns about what is valid but probably not meant.

mod accepted;
mod labels;
mod last_good;
pub mod limits;
mod lint;
mod merge;
mod model;
mod ranges;
mod read;
mod report;
mod source;
mod wording;
mod yaml;

pub use accepted::Accepted;
pub use labels::LabelSelector;
pub use last_good::LastGood;
pub use model::*;
pub use read::{CONFIGMAP_LABEL, CONFIGMAP_LABEL_VALUE};
pub use source::{Origin, Source};

use std::collections::BTreeMap;

use crate::problem::Problem;
use read::Written;
use report::Report;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loaded {
    pub config: Config,
    /// Errors first, then by place.
    pub problems: Vec<Problem>,
    /// For the next call of [`load`].
    pub last_good: LastGood,
    /// For every ConfigMap that was read, by `namespace/name`.
    pub accepted: BTreeMap<String, Accepted>,
}

/// Reads and merges `sources`, whose order does not matter.
///
/// `unreadable` lists the sources that could not be fetched, each with the cause and the fix. They,
/// and whatever is broken in the others, are made up for from `last_good`.
pub fn load(sources: &[Source], unreadable: &[(Origin, String)], last_good: &LastGood) -> Loaded {
    load_with_teams(sources, unreadable, &[], last_good)
}

/// As [`load`], with `team_sources`: the ConfigMaps of namespaces other than the operator's.
pub fn load_with_teams(
    sources: &[Source],
    unreadable: &[(Origin, String)],
    team_sources: &[Source],
    last_good: &LastGood,
) -> Loaded {
    let mut accepted = BTreeMap::new();
    for source in sources.iter().chain(team_sources) {
        accepted::count(&mut accepted, &source.origin.place(), |_| {});
    }
    let mut written = Written::default();
    let mut report = Report::default();

    let mut sources: Vec<&Source> = sources.iter().collect();
    sources.sort();
    sources.dedup();
    for source in sources {
        read::source(source, &mut written, &mut report);
    }
    let mut unreadable: Vec<_> = unreadable.iter().collect();
    unreadable.sort();
    for (origin, why) in unreadable {
        report.error(origin.place(), why);
        written.doubts.add(&origin.place());
    }

    for source in team_sources {
        report.error(
            source.origin.place(),
            wording::unsupported("a team's ConfigMap", "remove it"),
        );
    }
    accepted::count_exits(&written, &mut accepted);
    let (config, last_good) = merge::merge(written, last_good, &mut report);
    lint::check(&config, &mut report);
    accepted::count_routes(&config, &mut accepted);
    Loaded {
        accepted,
        config,
        problems: report.into_problems(),
        last_good,
    }
}

//! From what users wrote to the configuration in force.
//!
//! `yaml` parses text into a tree, `read` turns the tree into entries, sound or broken, `merge`
//! decides what is in force, and `lint` warns about what is valid but probably not meant.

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

pub use last_good::LastGood;
pub use model::*;
pub use read::{CONFIGMAP_LABEL, CONFIGMAP_LABEL_VALUE};
pub use source::{Origin, Source};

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
}

/// Reads and merges `sources`, whose order does not matter.
///
/// `unreadable` lists the sources that could not be fetched, each with the cause and the fix. They,
/// and whatever is broken in the others, are made up for from `last_good`.
pub fn load(sources: &[Source], unreadable: &[(Origin, String)], last_good: &LastGood) -> Loaded {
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

    let (config, last_good) = merge::merge(written, last_good, &mut report);
    lint::check(&config, &mut report);
    Loaded {
        config,
        problems: report.into_problems(),
        last_good,
    }
}

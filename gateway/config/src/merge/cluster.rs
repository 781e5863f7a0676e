//! `cluster` is the union of what every source lists.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;

use crate::{LastGood, last_good::ClusterRanges, problem::Place, read::Written, report::Report};

/// A broken list keeps its last good ranges beside those that can still be read: to capture the
/// cluster's own traffic is the greater harm.
pub fn merge(written: &Written, previous: &LastGood, report: &mut Report) -> Vec<ClusterRanges> {
    let mut by_source: BTreeMap<&Place, BTreeSet<IpNet>> = BTreeMap::new();
    let mut broken = BTreeSet::new();
    for entry in &written.cluster {
        let ClusterRanges { place, ranges } = &entry.readable;
        by_source.entry(place).or_default().extend(ranges);
        if entry.is_broken {
            broken.insert(place);
        }
    }
    for ClusterRanges { place, ranges } in &previous.cluster {
        if broken.contains(place) || written.incomplete.covers(place) {
            let current = by_source.entry(place).or_default();
            let count_before = current.len();
            current.extend(ranges);
            if current.len() > count_before {
                let why = diagnostic!(
                    LAST_KNOWN_GOOD: "`cluster` keeps its last good ranges until the errors are \
                     fixed"
                );
                report.warning(place.clone(), why);
            }
        }
    }
    by_source
        .into_iter()
        .map(|(place, ranges)| ClusterRanges {
            place: place.clone(),
            ranges: ranges.into_iter().collect(),
        })
        .collect()
}

pub fn all_ranges(by_source: &[ClusterRanges]) -> Vec<IpNet> {
    let ranges = by_source.iter().flat_map(|source| &source.ranges);
    Vec::from_iter(BTreeSet::from_iter(ranges.copied()))
}

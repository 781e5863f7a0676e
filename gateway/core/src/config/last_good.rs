//! What one load leaves for the next to fall back on.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Destination, Exit, PortRange, Route, Selector, source::owner};
use crate::problem::Place;

/// The last good version of every entry.
///
/// Its JSON is a stored format that every later release must open. A field that is added here, or
/// to a type that this holds, needs `#[serde(default)]`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LastGood {
    pub(super) cluster: Vec<ClusterRanges>,
    pub(super) exits: BTreeMap<String, Exit>,
    /// Includes the routes that never were good, so that they go on rejecting when their source
    /// stops parsing.
    pub(super) routes: Vec<Route>,
    /// The broken entries that have no last good version, so that a route which is deleted later is
    /// not mistaken for it.
    pub(super) never_good: BTreeSet<Traffic>,
}

/// What one source adds to `cluster`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct ClusterRanges {
    pub place: Place,
    pub ranges: Vec<IpNet>,
}

/// What tells one entry from another when names do not.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Traffic {
    owner: String,
    matches: Vec<Destination>,
    ports: Vec<PortRange>,
    from: Selector,
}

impl Traffic {
    pub fn of(route: &Route) -> Self {
        Self {
            owner: owner(&route.place).to_owned(),
            matches: route.matches.clone(),
            ports: route.ports.clone(),
            from: route.from.clone(),
        }
    }
}

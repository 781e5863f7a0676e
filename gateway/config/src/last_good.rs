//! What one load leaves for the next to fall back on.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    Destination, Exit, LabelSelector, Mode, PortRange, Route, Selector, problem::Place,
    source::owner,
};

/// The last good version of every entry.
///
/// Its JSON is a stored format that every later release must open. A field that is added here, or
/// to a type that this holds, needs `#[serde(default)]`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LastGood {
    pub(super) cluster: Vec<ClusterRanges>,
    pub(super) exits: BTreeMap<String, Exit>,
    /// The administrator's.
    #[serde(flatten)]
    pub(super) history: RouteHistory,
    /// By namespace. These routes lack all that the namespace and its delegation add at each load.
    pub(super) teams: BTreeMap<String, RouteHistory>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct RouteHistory {
    /// Includes the routes that never were good, so that they go on rejecting when their source
    /// stops parsing.
    pub routes: Vec<Route>,
    /// The broken entries that have no last good version, so that a route which is deleted later is
    /// not mistaken for it.
    pub never_good: BTreeSet<Traffic>,
    /// The other broken entries, so that the next load does not guess again, and differently.
    pub fallbacks: Vec<Fallback>,
}

/// A broken entry, and the route that it fell back on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Fallback {
    pub name: String,
    pub traffic: Traffic,
    pub route_id: String,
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
    nodes: LabelSelector,
    mode: Mode,
}

impl Traffic {
    pub fn of(route: &Route) -> Self {
        Self {
            owner: owner(&route.place).to_owned(),
            matches: route.matches.clone(),
            ports: route.ports.clone(),
            from: route.from.clone(),
            nodes: route.nodes.clone(),
            mode: route.mode,
        }
    }
}

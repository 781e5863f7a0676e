//! What one load leaves for the next to fall back on.

use std::collections::BTreeMap;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Exit, Route, problem::Place};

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

impl LastGood {
    /// The administrator's and the teams', with what follows from their exits.
    pub fn routes(&self) -> impl Iterator<Item = Route> {
        let routes = self
            .teams
            .values()
            .chain([&self.history])
            .flat_map(|it| &it.routes);
        routes.map(|route| route.clone().with_exits(|name| self.exits.get(name)))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct RouteHistory {
    /// Includes the routes that never were good, so that they go on rejecting when their source
    /// stops parsing.
    pub routes: Vec<Route>,
}

/// What one source adds to `cluster`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct ClusterRanges {
    pub place: Place,
    pub ranges: Vec<IpNet>,
}

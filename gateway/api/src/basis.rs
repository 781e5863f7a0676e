//! What the agent stores, so that the kernel's verdicts can be explained without it.

use std::collections::BTreeMap;

use byway_config::{Config, Exit, Route};
pub use byway_core::reconcile::Bounds;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// A stored format.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Definitions {
    /// Also those of other nodes.
    pub routes: Vec<Route>,
    pub exits: BTreeMap<String, Exit>,
    pub cluster: Vec<IpNet>,
}

impl From<&Config> for Definitions {
    fn from(config: &Config) -> Self {
        Self {
            routes: config.routes.clone(),
            exits: config.exits.clone(),
            cluster: config.cluster.clone(),
        }
    }
}

//! What the agent stores, so that the kernel's verdicts can be explained without it.

use std::{collections::BTreeMap, net::SocketAddr};

use byway_config::{Config, Exit, Route};
use byway_core::names::{FailedOver, Scope};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// A stored format.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Definitions {
    /// Also those of other nodes.
    pub routes: Vec<Route>,
    pub exits: BTreeMap<String, Exit>,
}

/// A stored format. It changes with each pod, so it is kept apart from the routes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Bounds {
    pub never_captured: Vec<IpNet>,
    pub scope: Scope,
    pub node_labels: BTreeMap<String, String>,
    /// The agent's own.
    pub resolvers: Vec<SocketAddr>,
    /// Those that pods ask.
    pub cluster_dns: Vec<SocketAddr>,
    pub failed_over: FailedOver,
    /// That of the exits' Secrets.
    pub namespace: Option<String>,
}

impl From<&Config> for Definitions {
    fn from(config: &Config) -> Self {
        Self {
            routes: config.routes.clone(),
            exits: config.exits.clone(),
        }
    }
}

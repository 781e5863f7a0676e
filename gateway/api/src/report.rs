//! What the agent tells the CLI, through the state directory.

pub use byway_core::reconcile::{Interface, Report};
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// How the agent was started, as far as the doctor must know.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    pub version: String,
    pub uplinks: Vec<String>,
    pub virtual_pools: Vec<IpNet>,
}

//! What the node holds now, gathered once for the CLI, HTTP and the metrics.

mod cached;
pub mod events;
pub mod explain;
pub(crate) mod flows;
mod name_cache;
pub(crate) mod policy_by_name;
mod tables;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use anyhow::Result;
use byway_datapath::{Inspector, Pins};
use byway_io::state::StateDir;

pub(crate) use self::cached::Cached;
use self::{flows::FlowStats, name_cache::NameCache};
pub use self::{
    flows::flows,
    tables::{exits, names, routes, status},
};

/// The two directories that tie a command to one agent.
pub struct Node {
    pub state: StateDir,
    pub pins: Pins,
    flow_stats: Cached<FlowStats>,
    name_cache: Cached<NameCache>,
    /// Of every route and exit so far, by their numbers in the kernel.
    labels: Mutex<BTreeMap<u64, String>>,
}

impl Node {
    pub fn new(state: StateDir, pins: Pins) -> Self {
        Self {
            state,
            pins,
            flow_stats: Cached::default(),
            name_cache: Cached::default(),
            labels: Mutex::default(),
        }
    }

    fn name_cache(&self) -> Result<Arc<NameCache>> {
        self.name_cache.get_or_make(|| NameCache::gather(self))
    }

    /// Views that are gathered together share one walk of the flow table.
    pub(crate) fn flow_stats(&self) -> Result<Arc<FlowStats>> {
        self.flow_stats
            .get_or_make(|| FlowStats::take(&Inspector::open(&self.pins)?))
    }
}

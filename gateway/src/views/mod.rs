//! What the node holds now, gathered once for the CLI, HTTP and the metrics.
//!
//! The rows are the JSON that users see, and the plugin reads them from agents of other versions:
//! add fields with defaults, and rename or remove none.

mod cached;
pub mod census;
pub mod events;
pub mod exits;
pub mod explain;
pub mod flows;
pub mod names;
mod parties;
pub mod routes;
pub mod status;
pub mod traffic;

use std::sync::Arc;

use anyhow::Result;

pub use self::cached::Cached;
use self::{census::Census, parties::Parties};
use crate::{
    datapath::{Inspector, Pins},
    state::StateDir,
};

/// The two folders that tie a command to one agent.
pub struct Node {
    pub state: StateDir,
    pub pins: Pins,
    census: Cached<Census>,
    parties: Cached<Parties>,
}

impl Node {
    pub fn new(state: StateDir, pins: Pins) -> Self {
        Self {
            state,
            pins,
            census: Cached::default(),
            parties: Cached::default(),
        }
    }

    fn parties(&self) -> Result<Arc<Parties>> {
        self.parties.get_or_make(|| Parties::gather(self))
    }

    /// Views that are gathered together share one walk of the flow table.
    pub fn census(&self) -> Result<Arc<Census>> {
        self.census
            .get_or_make(|| Census::take(&Inspector::open(&self.pins)?))
    }
}

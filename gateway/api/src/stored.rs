//! The files of the state directory.
//!
//! Each is JSON, and a stored format: add fields with defaults, and rename or remove none.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use byway_config::LastGood;
pub use byway_core::names::{Leases, NameStore, Names, Record};
use byway_core::{
    cluster::{Announced, ClusterView},
    endpoints::identity::Identities,
    exits::Health,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    basis::{Bounds, Definitions},
    relay::Stats,
    report::{Report, Setup},
};

pub trait Stored: Default + Serialize + DeserializeOwned {
    const FILE: &str;
}

/// The changes since names.json and leases.json were written, with a JSON value on each line.
pub const NAMES_LOG: &str = "names-log.jsonl";

macro_rules! stored {
    ($($type:ty: $file:literal,)*) => {
        $(impl Stored for $type {
            const FILE: &str = $file;
        })*
        /// For `cleanup`. Earlier releases also wrote routes.json.
        pub const FILES: &[&str] = &["routes.json", NAMES_LOG, $($file,)*];
    };
}

stored! {
    LastGood: "last-good.json",
    Names: "names.json",
    Leases: "leases.json",
    ClusterView: "cluster.json",
    Announced: "events.json",
    Identities: "identities.json",
    NodeChanges: "node-changes.json",
    Report: "status.json",
    Setup: "setup.json",
    Health: "exits.json",
    Definitions: "definitions.json",
    Bounds: "bounds.json",
    Stats: "relay.json",
}

/// What `cleanup` must undo and cannot tell from looking at the node. Each is noted before it is done.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeChanges {
    pub pin_dir: Option<PathBuf>,
    pub added_clsact: BTreeSet<u32>,
    /// The ids of the programs that agents have attached by tcx, and that may still be there.
    pub programs: BTreeSet<u32>,
    pub rp_filter_before: BTreeMap<u32, u32>,
}

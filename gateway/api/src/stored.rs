//! The files of the state directory.
//!
//! Each is JSON, and a stored format: add fields with defaults, and rename or remove none.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

pub use byway_config::LastGood;
pub use byway_core::cluster::ClusterView;
pub use byway_core::names::{Leases, NameStore, Names, Record};
use byway_core::{
    cluster::Announced,
    endpoints::{identity::Identities, pods::Pod},
    exits::Health,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    basis::{Bounds, Definitions},
    flow_log::Progress,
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
    Progress: "flow-log.json",
    Sandboxes: "sandboxes.json",
    Standby: "standby.json",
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

/// The pods that the container runtime has told the NRI plugin of.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sandboxes {
    pub pods: Vec<Pod>,
}

/// How the NRI plugin is to start a standby agent. It is in the data directory.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Standby {
    /// Those of the last agent. With none, the plugin does nothing.
    pub arguments: Vec<String>,
    pub namespace: Option<String>,
    /// Which that agent may have had from its environment.
    pub node_name: String,
    /// When the plugin first had to start one after that agent, in Unix seconds.
    pub needed_since: Option<u64>,
}

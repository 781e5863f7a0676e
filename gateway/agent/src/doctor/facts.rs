//! All that the checks know of a node, as plain values.

use std::{collections::BTreeMap, net::IpAddr, path::PathBuf};

use byway_api::{
    basis::Definitions,
    report::{Report, Setup},
};
use byway_config::problem::Problem;
use byway_core::endpoints::{
    devices::{DeviceRoles, Role},
    network::{Link, Network},
};
use byway_datapath::Occupant;
use ipnet::IpNet;
use serde::Serialize;

pub struct Facts {
    pub system: System,
    pub agent: Agent,
    /// The agent's, or those of the files that the doctor was given.
    pub defined: Definitions,
    /// Those of such files.
    pub config_problems: Option<Vec<Problem>>,
    /// Each one's addresses, or why it is down. A proxy has none, and takes both families.
    /// Those that only an agent can try are left out.
    pub exits: BTreeMap<String, Result<Vec<IpAddr>, Problem>>,
    /// Empty if it could not be read.
    pub network: Network,
    pub devices: DeviceRoles,
    /// The pod and Service ranges that the API server told the agent.
    pub cluster_ranges: Vec<IpNet>,
    /// The addresses and pod ranges of its Node.
    pub node_ranges: Vec<IpNet>,
    /// Those on which byway belongs. None while nothing is installed.
    pub hooks: Vec<Hook>,
    /// Why parts of the node could not be read.
    pub unread: Vec<anyhow::Error>,
}

#[derive(Serialize)]
pub struct System {
    pub kernel_release: String,
    /// The doctor's effective ones, as bits. In the agent's pod they are the agent's too.
    pub capabilities: u64,
    pub is_in_user_namespace: bool,
    pub has_tcx: bool,
    pub programs: Programs,
    pub pin_dir: PathBuf,
    pub bpffs: Bpffs,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Programs {
    /// The running agent has loaded them.
    InUse,
    Accepted,
    Refused(String),
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Bpffs {
    Writable,
    ReadOnly,
    Absent,
}

pub struct Agent {
    pub is_running: bool,
    pub is_in_force: bool,
    /// The last one's, if none is running.
    pub report: Report,
    pub setup: Setup,
    pub used_pin_dir: Option<PathBuf>,
}

#[derive(Serialize)]
pub struct Hook {
    pub interface: String,
    pub role: Role,
    /// For each direction, in the order in which they run.
    pub occupants: BTreeMap<String, Vec<Occupant>>,
}

impl Facts {
    pub fn links(&self, role: Role) -> impl Iterator<Item = &Link> {
        let roles = self.devices.roles.iter().filter(move |it| *it.1 == role);
        roles.filter_map(|(index, _)| self.network.links.get(index))
    }
}

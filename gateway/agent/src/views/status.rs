//! Whether the agent is ready, and what is wrong.

use std::collections::BTreeMap;

use anyhow::Result;
use byway_api::{
    relay::{Cause, Stats, Tally},
    report::Report,
};
use byway_datapath::Inspector;
use byway_io::clock;
use serde::{Deserialize, Serialize};

use super::Node;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    pub running: bool,
    pub ready: bool,
    /// Whether the kernel holds a datapath, with or without an agent.
    pub in_force: bool,
    #[serde(flatten)]
    pub report: Report,
    pub last_sync_age_seconds: Option<u64>,
    pub drops: BTreeMap<String, u64>,
    pub flows: u64,
    pub max_flows: u32,
    /// Connections that the relay carries now, and how many it may.
    pub relayed: u64,
    pub max_relayed: u64,
    /// By exit.
    pub relay_failures: BTreeMap<String, BTreeMap<Cause, Tally>>,
    /// By reason.
    pub door_refusals: BTreeMap<String, u64>,
}

pub fn gather(node: &Node) -> Result<Status> {
    let (running, in_force) = (node.state.is_agent_running(), node.pins.are_in_use()?);
    let mut report: Report = node.state.read()?;
    if !running {
        let effect = if in_force {
            "the kernel carries on with its last routes"
        } else {
            "nothing is captured"
        };
        report.blockers = vec![format!(
            "no agent is running with {}; {effect}",
            node.state.path().display()
        )];
    } else if !in_force && report.blockers.is_empty() {
        report.blockers = vec![format!(
            "nothing is pinned in {}; give the --pin-dir that the agent uses",
            node.pins.root().display()
        )];
    }
    let ready = report.blockers.is_empty();
    let stats: Stats = node.state.read()?;
    let mut status = Status {
        running,
        ready,
        in_force,
        last_sync_age_seconds: report
            .last_sync_at
            .map(|at| clock::unix_seconds().saturating_sub(at)),
        report,
        drops: BTreeMap::new(),
        flows: 0,
        max_flows: 0,
        relayed: if running { stats.open } else { 0 },
        max_relayed: stats.slots,
        relay_failures: stats.failures,
        door_refusals: stats.door_refusals,
    };
    if in_force {
        let flow_stats = node.flow_stats()?;
        (status.flows, status.max_flows) = (flow_stats.open, flow_stats.max_flows);
        status.drops = Inspector::open(&node.pins)?
            .drops()?
            .into_iter()
            .map(|(reason, count)| (reason.name().to_owned(), count))
            .collect();
    }
    Ok(status)
}

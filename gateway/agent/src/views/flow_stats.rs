//! The sums that take a walk of the whole flow table.

use std::collections::BTreeMap;

use anyhow::Result;
use byway_datapath::{Inspector, has_expired};
use byway_ebpf::routing::RouteCounters;
use byway_io::clock;

use super::flows::Volume;

/// Routes and exits are known by the hashes of their names.
#[derive(Default)]
pub struct FlowStats {
    pub open: u64,
    pub max_flows: u32,
    pub routes: BTreeMap<u64, Tally>,
    pub open_by_exit: BTreeMap<u64, u64>,
}

#[derive(Default)]
pub struct Tally {
    /// The kernel's own, which lack the traffic of flows that are still in the table.
    pub counters: RouteCounters,
    pub open: u64,
    /// All of it. A flow that ends during the walk is missed until the next, and never counted twice.
    pub volume: Volume,
}

impl FlowStats {
    pub(super) fn take(kernel: &Inspector) -> Result<Self> {
        let (flows, now) = (kernel.flows()?, clock::now());
        let mut flow_stats = Self {
            max_flows: flows.header()?.max_flows,
            ..Self::default()
        };
        for (route, counters) in kernel.route_counters()? {
            let tally = flow_stats.routes.entry(route).or_default();
            tally.counters = counters;
            tally.volume.add(counters.out, counters.back);
        }
        flows.for_each(|_, flow| {
            let open = u64::from(!has_expired(flow, now));
            flow_stats.open += open;
            *flow_stats.open_by_exit.entry(flow.exit).or_default() += open;
            if let Some(tally) = flow_stats.routes.get_mut(&flow.route) {
                tally.open += open;
                tally.volume.add(flow.out, flow.back);
            }
        })?;
        Ok(flow_stats)
    }
}

//! The routes in the kernel, with their counters.

use std::collections::BTreeMap;

use anyhow::Result;
use byway_api::{basis::Definitions, report::RouteLabel};
use byway_config::ids::id_of;
use byway_datapath::Inspector;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Node, flow_stats::Tally, flows::Volume};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Row {
    #[serde(flatten)]
    pub label: RouteLabel,
    /// The prefixes at which the kernel holds the route.
    pub destinations: Vec<IpNet>,
    /// How many it has opened.
    pub flows: u64,
    pub refused: u64,
    #[serde(flatten)]
    pub volume: Volume,
}

pub fn gather(node: &Node) -> Result<Vec<Row>> {
    let mut destinations = Inspector::open(&node.pins)?.destinations()?;
    let Definitions { routes, .. } = node.state.read()?;
    let routes: BTreeMap<_, _> = routes.iter().map(|it| (id_of(&it.id), it)).collect();
    let row = |(route, tally): (&u64, &Tally)| Row {
        label: match routes.get(route) {
            Some(&known) => known.into(),
            None => RouteLabel {
                id: format!("{route:016x}"),
                ..RouteLabel::default()
            },
        },
        destinations: destinations.remove(route).into_iter().flatten().collect(),
        flows: tally.counters.flows,
        refused: tally.counters.refused,
        volume: tally.volume,
    };
    let mut rows: Vec<Row> = node.flow_stats()?.routes.iter().map(row).collect();
    rows.sort_by(|a, b| a.label.id.cmp(&b.label.id));
    Ok(rows)
}

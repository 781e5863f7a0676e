//! `byway routes`.

use std::{collections::BTreeMap, process::ExitCode};

use anyhow::Result;
use byway_core::{
    config::{Mode, Standing},
    ids::id_of,
};
use byway_ebpf::routing::RouteCounters;
use ipnet::IpNet;
use serde::Serialize;

use super::{
    Node,
    flows::Volume,
    output::{Format, print_rows, size, some_of},
};
use crate::{
    datapath::Inspector,
    report::{Labels, RouteLabel},
};

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    label: RouteLabel,
    /// The prefixes at which the kernel holds the route.
    destinations: Vec<IpNet>,
    /// How many it has opened.
    flows: u64,
    refused: u64,
    #[serde(flatten)]
    volume: Volume,
}

pub fn run(node: &Node, format: Format) -> Result<ExitCode> {
    let kernel = Inspector::open(&node.pins)?;
    let mut labels: BTreeMap<u64, RouteLabel> = node
        .state
        .read::<Labels>()?
        .routes
        .into_iter()
        .map(|label| (id_of(&label.id), label))
        .collect();
    let mut destinations = kernel.destinations()?;
    let row = |(route, counters): (u64, RouteCounters)| {
        let label = labels.remove(&route).unwrap_or_else(|| RouteLabel {
            id: format!("{route:016x}"),
            ..RouteLabel::default()
        });
        let destinations = destinations.remove(&route).into_iter().flatten().collect();
        let mut volume = Volume::default();
        volume.add(counters.out, counters.back);
        (
            route,
            Row {
                label,
                destinations,
                flows: counters.flows,
                refused: counters.refused,
                volume,
            },
        )
    };
    let mut rows: BTreeMap<u64, Row> = kernel.route_counters()?.into_iter().map(row).collect();
    kernel.flows()?.for_each(|_, flow| {
        rows.entry(flow.route)
            .and_modify(|row| row.volume.add(flow.out, flow.back));
    })?;
    let mut rows: Vec<Row> = rows.into_values().collect();
    rows.sort_by(|a, b| a.label.id.cmp(&b.label.id));

    let header = [
        "ROUTE",
        "MATCH",
        "IN THE KERNEL",
        "PORTS",
        "VIA",
        "FLOWS",
        "REFUSED",
        "OUT",
        "IN",
    ];
    print_rows(format, &rows, header, |row| {
        let label = &row.label;
        let to = label
            .to
            .as_ref()
            .map(|to| format!(" to {to}"))
            .unwrap_or_default();
        let via = match label.standing {
            _ if label.mode == Mode::Observe => format!("(observes) {}{to}", some_of(&label.via)),
            Standing::Current => some_of(&label.via) + &to,
            Standing::LastGood => format!("{}{to} (last good)", some_of(&label.via)),
            Standing::Broken => "(broken: rejects)".to_owned(),
        };
        [
            label.id.clone(),
            some_of(&label.matches),
            some_of(&row.destinations),
            if label.ports.is_empty() {
                "all".to_owned()
            } else {
                some_of(&label.ports)
            },
            via,
            row.flows.to_string(),
            row.refused.to_string(),
            size(row.volume.bytes_out),
            size(row.volume.bytes_in),
        ]
    })
}

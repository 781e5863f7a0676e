//! `byway flows`.

use std::{collections::BTreeMap, net::SocketAddr, process::ExitCode, time::Duration};

use anyhow::Result;
use bytemuck::Zeroable;
use byway_core::{config::Protocol, ids::id_of};
use byway_ebpf::flow::{Flow, Phase, Traffic, side};
use serde::Serialize;

use super::{
    Node,
    output::{Format, print_rows, size},
};
use crate::{
    clock,
    datapath::{Inspector, has_expired},
    report::Labels,
};

/// Bytes count from the IP header on.
#[derive(Default, Serialize)]
pub struct Volume {
    pub packets_out: u64,
    pub bytes_out: u64,
    pub packets_in: u64,
    pub bytes_in: u64,
}

impl Volume {
    pub fn add(&mut self, out: Traffic, back: Traffic) {
        self.packets_out += out.packets;
        self.bytes_out += out.bytes;
        self.packets_in += back.packets;
        self.bytes_in += back.bytes;
    }
}

#[derive(Serialize)]
struct Row<'a> {
    protocol: Protocol,
    source: SocketAddr,
    destination: SocketAddr,
    translated_source: SocketAddr,
    translated_destination: SocketAddr,
    /// Empty for a connection of the node's own that only had to change its port.
    route: &'a str,
    exit: &'a str,
    state: &'static str,
    path: &'static str,
    age_seconds: u64,
    expires_in_seconds: u64,
    #[serde(flatten)]
    volume: Volume,
}

pub fn run(node: &Node, format: Format) -> Result<ExitCode> {
    let labels: Labels = node.state.read()?;
    let names = labels
        .routes
        .iter()
        .map(|route| &route.id)
        .chain(labels.exits.iter().map(|exit| &exit.name));
    let names: BTreeMap<u64, &str> = names.map(|name| (id_of(name), name.as_str())).collect();
    let (now, mut rows) = (clock::now(), Vec::new());
    let kernel = Inspector::open(&node.pins)?;
    kernel.flows()?.for_each(|_, flow| {
        if !has_expired(flow, now) {
            rows.push(row_of(flow, &names, now));
        }
    })?;
    for (tuple, seen) in kernel.observations()? {
        // It has no flow, so it is shown as one that changes nothing.
        let flow = Flow {
            original: tuple,
            translated: tuple,
            route: seen.route,
            opened: seen.first_seen,
            expires: seen.expires(),
            ..Flow::zeroed()
        };
        if !has_expired(&flow, now) && names.contains_key(&seen.route) {
            rows.push(Row {
                state: "observed",
                path: "unchanged",
                ..row_of(&flow, &names, now)
            });
        }
    }
    rows.sort_by_key(|row| (row.route, row.source, row.destination));

    let header = [
        "PROTOCOL",
        "SOURCE",
        "DESTINATION",
        "LEAVES AS",
        "ROUTE",
        "EXIT",
        "STATE",
        "PATH",
        "AGE",
        "OUT",
        "IN",
    ];
    print_rows(format, &rows, header, |row| {
        let to = if row.translated_destination == row.destination {
            String::new()
        } else {
            format!(" to {}", row.translated_destination)
        };
        [
            row.protocol.to_string(),
            row.source.to_string(),
            row.destination.to_string(),
            format!("{}{to}", row.translated_source),
            row.route.to_owned(),
            row.exit.to_owned(),
            row.state.to_owned(),
            row.path.to_owned(),
            format!("{}s", row.age_seconds),
            size(row.volume.bytes_out),
            size(row.volume.bytes_in),
        ]
    })
}

fn row_of<'a>(flow: &Flow, names: &BTreeMap<u64, &'a str>, now: Duration) -> Row<'a> {
    let mut volume = Volume::default();
    volume.add(flow.out, flow.back);
    Row {
        protocol: Protocol::from_number(flow.original.protocol),
        source: flow.original.sender(),
        destination: flow.original.receiver(),
        translated_source: flow.translated.sender(),
        translated_destination: flow.translated.receiver(),
        route: names.get(&flow.route).copied().unwrap_or_default(),
        exit: names.get(&flow.exit).copied().unwrap_or_default(),
        state: match flow.phase() {
            Phase::Opening => "opening",
            Phase::Open => "open",
            Phase::Closing => "closing",
            Phase::Closed => "closed",
        },
        path: if flow.original.side == side::POD {
            "fast"
        } else {
            "stack"
        },
        age_seconds: now
            .saturating_sub(Duration::from_nanos(flow.opened))
            .as_secs(),
        expires_in_seconds: Duration::from_nanos(flow.expires)
            .saturating_sub(now)
            .as_secs(),
        volume,
    }
}

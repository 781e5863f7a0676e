//! The open flows.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use anyhow::Result;
use bytemuck::Zeroable;
use byway_api::relay::{Failed, Failure, Stats};
use byway_config::Protocol;
use byway_datapath::{Inspector, has_expired};
use byway_ebpf::flow::{Flow, Phase, Traffic, generation, side};
use byway_io::clock;
use serde::{Deserialize, Serialize};

use super::{Node, name_cache::NameCache};

/// How long a failed connection stays in the list.
const FAILURE_SECONDS: u64 = 300;

/// Bytes count from the IP header on.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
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

#[derive(Serialize, Deserialize)]
pub struct Row {
    pub protocol: Protocol,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// `namespace/name`, or `node`.
    #[serde(default)]
    pub pod: Option<String>,
    /// A routed name that leads to the destination.
    #[serde(default)]
    pub host: Option<String>,
    pub translated_source: SocketAddr,
    pub translated_destination: SocketAddr,
    /// Empty for a connection of the node's own that only had to change its port.
    pub route: String,
    pub exit: String,
    pub state: String,
    pub path: String,
    pub age_seconds: u64,
    pub expires_in_seconds: u64,
    #[serde(flatten)]
    pub volume: Volume,
    /// Why the relay reset it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub failure: Option<Failure>,
    /// With a failure: what the proxy was asked for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
}

pub fn gather(node: &Node) -> Result<Vec<Row>> {
    let (now, mut rows) = (clock::now(), Vec::new());
    let kernel = Inspector::open(&node.pins)?;
    let name_cache = node.name_cache()?;
    kernel.flows()?.for_each(|_, flow| {
        if !has_expired(flow, now) {
            rows.push(row_of(flow, &name_cache, now));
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
        if !has_expired(&flow, now) && !name_cache.label(seen.route).is_empty() {
            rows.push(Row {
                state: "observed".to_owned(),
                path: "unchanged".to_owned(),
                ..row_of(&flow, &name_cache, now)
            });
        }
    }
    add_failures(&mut rows, node.state.read()?, &name_cache);
    rows.sort_by(|a, b| {
        (&a.route, a.source, a.destination).cmp(&(&b.route, b.source, b.destination))
    });
    Ok(rows)
}

/// A failure outlasts its flow in the kernel, and then gets a row of its own.
fn add_failures(rows: &mut Vec<Row>, stats: Stats, name_cache: &NameCache) {
    let now = clock::unix_seconds();
    let recent = stats
        .recent
        .into_iter()
        .filter(|it| now < it.at + FAILURE_SECONDS);
    let mut by_ends: BTreeMap<_, _> = recent
        .map(|it| ((it.attempt.source, it.attempt.destination), it))
        .collect();
    let mark = |row: &mut Row, failed: Failed| {
        row.state = "failed".to_owned();
        (row.failure, row.target) = (Some(failed.failure), Some(failed.attempt.target));
    };
    for row in rows.iter_mut().filter(|row| row.state == "closed") {
        if let Some(failed) = by_ends.remove(&(row.source, row.destination)) {
            mark(row, failed);
        }
    }
    for ((source, destination), failed) in by_ends {
        let age_seconds = now.saturating_sub(failed.at);
        let mut row = Row {
            protocol: Protocol::Tcp,
            source,
            destination,
            pod: name_cache.pod(generation::UNIDENTIFIED, source.ip()),
            host: failed.attempt.name().map(str::to_owned),
            translated_source: source,
            translated_destination: destination,
            route: failed.attempt.route.clone(),
            exit: failed.attempt.exit.clone(),
            state: String::new(),
            path: "relay".to_owned(),
            age_seconds,
            expires_in_seconds: FAILURE_SECONDS - age_seconds,
            volume: Volume::default(),
            failure: None,
            target: None,
        };
        mark(&mut row, failed);
        rows.push(row);
    }
}

fn row_of(flow: &Flow, name_cache: &NameCache, now: Duration) -> Row {
    let mut volume = Volume::default();
    volume.add(flow.out, flow.back);
    let (source, destination) = (flow.original.sender(), flow.original.receiver());
    let route = name_cache.label(flow.route);
    Row {
        protocol: Protocol::from_number(flow.original.protocol),
        source,
        destination,
        pod: name_cache.pod(flow.origin.generation, source.ip()),
        host: name_cache.host(destination.ip(), &route),
        translated_source: flow.translated.sender(),
        translated_destination: flow.translated.receiver(),
        route,
        exit: name_cache.label(flow.exit),
        state: match flow.phase() {
            Phase::Opening => "opening",
            Phase::Open => "open",
            Phase::Closing => "closing",
            Phase::Closed => "closed",
        }
        .to_owned(),
        path: if flow.original.side == side::POD {
            "fast"
        } else {
            "stack"
        }
        .to_owned(),
        age_seconds: now
            .saturating_sub(Duration::from_nanos(flow.opened))
            .as_secs(),
        expires_in_seconds: Duration::from_nanos(flow.expires)
            .saturating_sub(now)
            .as_secs(),
        volume,
        failure: None,
        target: None,
    }
}

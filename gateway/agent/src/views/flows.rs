//! The three walks of the flow table: the open flows, their sums, and who sends how much by which path.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    ops::AddAssign,
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use bytemuck::Zeroable;
use byway_api::{
    relay::{Failed, Stats},
    views::{FlowRow, Volume},
};
use byway_config::Protocol;
use byway_core::exits::Health;
use byway_datapath::{Inspector, has_expired};
use byway_ebpf::{
    flow::{Flow, Phase, generation, side},
    routing::RouteCounters,
};
use byway_io::clock;

use super::{Node, name_cache::NameCache};

/// How long a failed connection stays in the list.
const FAILURE_SECONDS: u64 = 300;

pub fn flows(node: &Node) -> Result<Vec<FlowRow>> {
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
            rows.push(FlowRow {
                state: "observed".to_owned(),
                path: "unchanged".to_owned(),
                ..row_of(&flow, &name_cache, now)
            });
        }
    }
    let health: Health = node.state.read()?;
    let gateways = BTreeMap::from_iter(health.gateways());
    for row in &mut rows {
        let facts = gateways.get(&row.exit);
        row.gateway = facts
            .and_then(|it| it.gateway_of(row.translated_source.ip()))
            .map(str::to_owned);
    }
    add_failures(&mut rows, node.state.read()?, &name_cache);
    rows.sort_by(|a, b| {
        (&a.route, a.source, a.destination).cmp(&(&b.route, b.source, b.destination))
    });
    Ok(rows)
}

/// A failure outlasts its flow in the kernel, and then gets a row of its own.
fn add_failures(rows: &mut Vec<FlowRow>, stats: Stats, name_cache: &NameCache) {
    let now = clock::unix_seconds();
    let recent = stats
        .recent
        .into_iter()
        .filter(|it| now < it.at + FAILURE_SECONDS);
    let mut by_ends: BTreeMap<_, _> = recent
        .map(|it| ((it.attempt.source, it.attempt.destination), it))
        .collect();
    let mark = |row: &mut FlowRow, failed: Failed| {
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
        let mut row = FlowRow {
            protocol: Protocol::Tcp,
            source,
            destination,
            pod: name_cache.pod(generation::UNIDENTIFIED, source.ip()),
            host: failed.attempt.name().map(str::to_owned),
            translated_source: source,
            gateway: None,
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

fn row_of(flow: &Flow, name_cache: &NameCache, now: Duration) -> FlowRow {
    let mut volume = Volume::default();
    volume.add(flow.out, flow.back);
    let (source, destination) = (flow.original.sender(), flow.original.receiver());
    let route = name_cache.label(flow.route);
    let is_fast = flow.original.side == side::POD;
    let [opened, expires] = [flow.opened, flow.expires].map(Duration::from_nanos);
    FlowRow {
        protocol: Protocol::from_number(flow.original.protocol),
        source,
        destination,
        pod: name_cache.pod(flow.origin.generation, source.ip()),
        host: name_cache.host(destination.ip(), &route),
        translated_source: flow.seen_source(),
        gateway: None,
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
        path: if is_fast { "fast" } else { "stack" }.to_owned(),
        age_seconds: now.saturating_sub(opened).as_secs(),
        expires_in_seconds: expires.saturating_sub(now).as_secs(),
        volume,
        failure: None,
        target: None,
    }
}

/// Routes and exits are known by the hashes of their names.
#[derive(Default)]
pub struct FlowStats {
    pub open: u64,
    pub max_flows: u32,
    pub routes: BTreeMap<u64, RouteStats>,
    pub open_by_exit: BTreeMap<u64, u64>,
    /// By generation.
    pub open_by_sender: BTreeMap<u32, u64>,
    /// Those that this node forwards as a gateway, by the exit's short id.
    pub remote_by_exit: BTreeMap<u32, u64>,
}

#[derive(Default)]
pub struct RouteStats {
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
            let stats = flow_stats.routes.entry(route).or_default();
            stats.counters = counters;
            stats.volume.add(counters.out, counters.back);
        }
        flows.for_all(|_, flow| {
            let open = u64::from(!has_expired(flow, now));
            flow_stats.open += open;
            if flow.is_remote() {
                *flow_stats
                    .remote_by_exit
                    .entry(flow.exit as u32)
                    .or_default() += open;
                return;
            }
            *flow_stats.open_by_exit.entry(flow.exit).or_default() += open;
            if let Some(stats) = flow_stats.routes.get_mut(&flow.route) {
                *flow_stats
                    .open_by_sender
                    .entry(flow.origin.generation)
                    .or_default() += open;
                stats.open += open;
                stats.volume.add(flow.out, flow.back);
            }
        })?;
        Ok(flow_stats)
    }
}

/// Over less, a rate is mostly noise.
const SHORTEST_SPAN: Duration = Duration::from_secs(1);
/// Over more, flows have come and gone unseen.
const LONGEST_SPAN: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Path {
    pub source: IpAddr,
    pub route: u64,
    pub exit: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Load {
    pub open: u64,
    /// In the span.
    pub bytes_out: u64,
    pub bytes_in: u64,
}

#[derive(Default)]
pub struct Traffic {
    pub paths: BTreeMap<Path, Load>,
    /// `None` at a first look, which has no rates.
    pub span: Option<Duration>,
}

#[derive(Default)]
pub struct Meter {
    looked_at: Option<Duration>,
    /// Bytes out and in, by a flow's slot and the time at which it was opened.
    volumes: HashMap<(u32, u64), (u64, u64)>,
    traffic: Arc<Traffic>,
}

impl Meter {
    pub fn read(&mut self, node: &Node) -> Result<Arc<Traffic>> {
        let now = clock::now();
        let span = self.looked_at.map(|then| now.saturating_sub(then));
        if span.is_some_and(|span| span < SHORTEST_SPAN) {
            return Ok(Arc::clone(&self.traffic));
        }
        let mut traffic = Traffic {
            paths: BTreeMap::new(),
            span: span.filter(|span| *span <= LONGEST_SPAN),
        };
        let mut volumes = HashMap::with_capacity(self.volumes.len());
        Inspector::open(&node.pins)?
            .flows()?
            .for_each(|slot, flow| {
                let key = (slot, flow.opened);
                let (out, back) = self.volumes.get(&key).copied().unwrap_or_default();
                volumes.insert(key, (flow.out.bytes, flow.back.bytes));
                let path = Path {
                    source: flow.original.sender().ip(),
                    route: flow.route,
                    exit: flow.exit,
                };
                let has_span = u64::from(traffic.span.is_some());
                *traffic.paths.entry(path).or_default() += Load {
                    open: u64::from(!has_expired(flow, now)),
                    bytes_out: flow.out.bytes.saturating_sub(out) * has_span,
                    bytes_in: flow.back.bytes.saturating_sub(back) * has_span,
                };
            })?;
        (self.looked_at, self.volumes, self.traffic) = (Some(now), volumes, Arc::new(traffic));
        Ok(Arc::clone(&self.traffic))
    }
}

impl AddAssign for Load {
    fn add_assign(&mut self, other: Self) {
        self.open += other.open;
        self.bytes_out += other.bytes_out;
        self.bytes_in += other.bytes_in;
    }
}

//! Who sends how much by which route and exit, from two looks at the flow table.

use std::{
    collections::{BTreeMap, HashMap},
    net::IpAddr,
    ops::AddAssign,
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use byway_datapath::{Inspector, has_expired};
use byway_io::clock;

use super::Node;

/// Over less, a rate is mostly noise.
const SHORTEST_SPAN: Duration = Duration::from_secs(1);
/// Over more, flows have come and gone unseen.
const LONGEST_SPAN: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Way {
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
    pub ways: BTreeMap<Way, Load>,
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
            ways: BTreeMap::new(),
            span: span.filter(|span| *span <= LONGEST_SPAN),
        };
        let mut volumes = HashMap::with_capacity(self.volumes.len());
        Inspector::open(&node.pins)?
            .flows()?
            .for_each(|slot, flow| {
                let key = (slot, flow.opened);
                let (out, back) = self.volumes.get(&key).copied().unwrap_or_default();
                volumes.insert(key, (flow.out.bytes, flow.back.bytes));
                let way = Way {
                    source: flow.original.sender().ip(),
                    route: flow.route,
                    exit: flow.exit,
                };
                let has_span = u64::from(traffic.span.is_some());
                *traffic.ways.entry(way).or_default() += Load {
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

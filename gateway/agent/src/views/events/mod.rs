//! Flows opening, closing and being refused.

mod row;

use std::{cmp::Reverse, collections::BTreeSet};

use anyhow::Result;
use byway_api::relay::{Failed, Stats};
use byway_core::flow_events::{Cursor, WATCH};
use byway_datapath::Inspector;
use byway_ebpf::flow_events::{ADMISSIONS, Event, FLOWS, REFUSALS, kind};
use byway_io::clock;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

pub use self::row::{Row, Verdict, egress_rule};
use super::Node;

/// For how long a refusal counts as recent.
const RECENT: SignedDuration = SignedDuration::from_mins(15);

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Batch {
    pub events: Vec<Row>,
    /// How many were overwritten before they were read.
    pub lost: u64,
    /// The watcher stayed away too long, or the datapath was made anew: any number may be missing.
    pub interrupted: bool,
    /// The cursor for the next batch.
    pub next: String,
}

/// What happened since `after`, or nothing. The kernel then goes on writing for [`WATCH`].
pub fn follow(node: &Node, after: Option<Cursor>) -> Result<Batch> {
    let (now, stats): (_, Stats) = (clock::now(), node.state.read()?);
    let mut flow_events = Inspector::open(&node.pins)?.flow_events()?;
    flow_events.watch_until(now + WATCH)?;
    let end = Cursor {
        flows: flow_events.end(FLOWS)?,
        admissions: flow_events.end(ADMISSIONS)?,
        refusals: flow_events.end(REFUSALS)?,
        failures: stats.count,
        at: now.as_secs(),
    };
    let interrupted = after.is_some_and(|after| !after.leads_to(&end));
    let mut from = after.filter(|after| after.is_within(&end)).unwrap_or(end);
    if interrupted {
        // Admissions may have gone unwritten.
        from.admissions = end.admissions;
    }

    let flows = flow_events.read(FLOWS, from.flows, end.flows)?;
    let refusals = flow_events.read(REFUSALS, from.refusals, end.refusals)?;
    let admissions = flow_events.read(ADMISSIONS, from.admissions, end.admissions)?;
    let blocked = admissions.into_blocked(end.admissions, now);
    let mut failures = Vec::from(stats.recent);
    failures.retain(|failed| failed.number > from.failures);
    let forgotten = (end.failures - from.failures).saturating_sub(failures.len() as u64);
    let next = Cursor {
        flows: flows.next,
        admissions: blocked.next,
        refusals: refusals.next,
        ..end
    };
    // A flow with no route only moves one of the node's own connections to another port.
    let routed = flows.events.into_iter().filter(|event| event.route != 0);
    // The admissions tell of each blocked packet, and need no retry to do so.
    let refused = (refusals.events.into_iter()).filter(|event| event.kind == kind::REFUSED);
    let events = routed.chain(refused).chain(blocked.events).collect();
    Ok(Batch {
        events: rows(node, events, failures)?,
        lost: flows.lost + refusals.lost + blocked.lost + forgotten,
        interrupted,
        next: next.to_string(),
    })
}

/// The last refusal of each kind between a sender and a destination, the newest first.
pub fn recent_refusals(node: &Node) -> Result<Vec<Row>> {
    let flow_events = Inspector::open(&node.pins)?.flow_events()?;
    let events = flow_events
        .read(REFUSALS, 0, flow_events.end(REFUSALS)?)?
        .events;
    let mut rows = rows(node, events, node.state.read::<Stats>()?.recent.into())?;
    rows.sort_by_key(|row| Reverse(row.time));
    let (now, mut seen) = (Timestamp::now(), BTreeSet::new());
    rows.retain(|row| {
        let kind = (row.source.ip(), row.destination, row.reason.clone());
        now.duration_since(row.time) < RECENT && seen.insert(kind)
    });
    Ok(rows)
}

fn rows(node: &Node, mut events: Vec<Event>, failures: Vec<Failed>) -> Result<Vec<Row>> {
    if events.is_empty() && failures.is_empty() {
        return Ok(Vec::new());
    }
    events.sort_by_key(|event| event.at);
    let (name_cache, boot) = (node.name_cache()?, Timestamp::now() - clock::now());
    let from_kernel = events.iter().map(|it| Row::of_event(it, &name_cache, boot));
    let from_relay = failures
        .into_iter()
        .map(|it| Row::of_failure(it, &name_cache));
    Ok(from_kernel.chain(from_relay).collect())
}

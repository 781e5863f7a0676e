//! Flows opening, closing and being refused.

use std::{cmp::Reverse, collections::BTreeSet, time::Duration};

use anyhow::Result;
use byway_api::{
    events::{Batch, EventRow, Totals, Verdict, egress_rule},
    relay::{Failed, Stats},
};
use byway_config::Protocol;
use byway_core::flow_events::{Cursor, WATCH};
use byway_datapath::Inspector;
use byway_ebpf::{
    flow::{generation, seen},
    flow_events::{ADMISSIONS, Event, FLOWS, REFUSALS, kind},
    reason::Reason,
};
use byway_io::clock;
use jiff::{SignedDuration, Timestamp};

use super::{Node, name_cache::NameCache};

/// For how long a refusal counts as recent.
const RECENT: SignedDuration = SignedDuration::from_mins(15);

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
pub(crate) fn recent_refusals(node: &Node) -> Result<Vec<EventRow>> {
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

fn rows(node: &Node, mut events: Vec<Event>, failures: Vec<Failed>) -> Result<Vec<EventRow>> {
    if events.is_empty() && failures.is_empty() {
        return Ok(Vec::new());
    }
    events.sort_by_key(|event| event.at);
    let (name_cache, boot) = (node.name_cache()?, Timestamp::now() - clock::now());
    let from_kernel = events.iter().map(|it| row_of_event(it, &name_cache, boot));
    let from_relay = (failures.into_iter()).map(|it| row_of_failure(it, &name_cache));
    Ok(from_kernel.chain(from_relay).collect())
}

/// `boot` is when the monotonic clock began.
fn row_of_event(event: &Event, name_cache: &NameCache, boot: Timestamp) -> EventRow {
    let (source, destination) = (event.tuple.sender(), event.tuple.receiver());
    let protocol = Protocol::from_number(event.tuple.protocol);
    let denial;
    let (verdict, (reason, message)) = match event.kind {
        kind::OPENED => (Verdict::Opened, ("", "")),
        kind::CLOSED => (
            Verdict::Closed,
            ending_of(event, name_cache.is_proxy(event.exit)),
        ),
        kind::BLOCKED => {
            denial = format!(
                "The node's firewall never let it out; allow {} in the pod's NetworkPolicy.",
                egress_rule(protocol, destination)
            );
            (Verdict::Blocked, ("firewall", denial.as_str()))
        }
        _ => {
            let reason = Reason::ALL.get(usize::from(event.reason));
            let words = reason.map(|reason| (reason.name(), reason.meaning()));
            (Verdict::Refused, words.unwrap_or_default())
        }
    };
    let route = name_cache.label(event.route);
    let is_translated =
        matches!(verdict, Verdict::Opened | Verdict::Closed) && !name_cache.is_proxy(event.exit);
    EventRow {
        time: boot + Duration::from_nanos(event.at),
        verdict,
        protocol,
        source,
        destination,
        translated_source: is_translated.then(|| event.translated.sender()),
        translated_destination: is_translated.then(|| event.translated.receiver()),
        pod: name_cache.pod(event.generation, source.ip()),
        host: name_cache.host(destination.ip(), &route),
        route,
        exit: name_cache.label(event.exit),
        reason: reason.to_owned(),
        message: message.to_owned(),
        totals: (verdict == Verdict::Closed).then(|| Totals {
            seconds: (event.at.saturating_sub(event.opened) / 1_000_000) as f64 / 1000.0,
            bytes_out: event.bytes_out,
            bytes_in: event.bytes_in,
        }),
    }
}

fn row_of_failure(failed: Failed, name_cache: &NameCache) -> EventRow {
    let (attempt, seconds) = (failed.attempt, i64::try_from(failed.at).unwrap_or(0));
    EventRow {
        time: Timestamp::from_second(seconds).unwrap_or_default(),
        verdict: Verdict::Failed,
        protocol: Protocol::Tcp,
        source: attempt.source,
        destination: attempt.destination,
        translated_source: None,
        translated_destination: None,
        pod: name_cache.pod(generation::UNIDENTIFIED, attempt.source.ip()),
        host: attempt.name().map(str::to_owned),
        route: attempt.route,
        exit: attempt.exit,
        reason: failed.failure.cause.to_string(),
        message: failed.failure.message,
        totals: None,
    }
}

fn ending_of(event: &Event, is_proxied: bool) -> (&'static str, &'static str) {
    let finished = seen::FIN | seen::FIN_ACK;
    if event.received & seen::RESET != 0 && is_proxied {
        (
            "relay_reset",
            "The relay reset it, or stopped; a `failed` event says why.",
        )
    } else if event.received & seen::RESET != 0 {
        ("server_reset", "The server reset it.")
    } else if event.sent & seen::RESET != 0 {
        ("sender_reset", "The sender reset it.")
    } else if event.received & finished == finished {
        ("finished", "Both ends closed it.")
    } else if event.at < event.expires {
        (
            "ended",
            "Its route, exit or pod changed, or its port was reused.",
        )
    } else if event.received == 0 {
        ("no_reply", "Nothing came back through the exit.")
    } else {
        ("idle", "It was silent for too long.")
    }
}

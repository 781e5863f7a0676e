//! What would become of one connection, and why.

mod live;

mod offline;
mod probe;
mod question;

use byway_api::explain::{Explanation, Origin, RouteMatch};
use byway_config::{Protocol, Route, ids::id_of};
use byway_core::policy::evaluate::{Attempt, Cause, Entry, Loss, Outcome, Verdict};
use byway_ebpf::routing::{OVERLAY_PORTS, Rule};

pub use self::{
    live::{NotHere, gather},
    offline::{Assumptions, suppose},
    probe::probe,
    question::{Destination, Source},
};

fn route_match(entry: &Entry<'_>) -> RouteMatch {
    RouteMatch {
        id: entry.route.id.clone(),
        place: entry.route.place.clone(),
        matched: entry.matched.to_string(),
        door: entry.route.door,
        ..RouteMatch::default()
    }
}

fn about(source: Origin, destination: &Destination, port: u16) -> Explanation {
    let mut explanation = Explanation {
        source,
        destination: destination.host(),
        protocol: Some(destination.protocol),
        port,
        ..Explanation::default()
    };
    if destination.port.is_none() && destination.protocol != Protocol::Ping {
        let note = format!("no port was given, so this is for port {port}");
        explanation.notes.push(note);
    }
    explanation
}

/// The winner is the route of `rule`, whatever `entries` say. Returns it, if it is among them.
fn rank<'a>(
    it: &mut Explanation,
    rule: &Rule,
    entries: &[Entry<'a>],
    attempt: &Attempt<'_>,
) -> Option<&'a Route> {
    let has_won = |entry: &&Entry| id_of(&entry.route.id) == rule.route;
    let winner = entries.iter().find(has_won);
    it.route = winner.map(route_match);
    if winner.is_none() && rule.route != 0 {
        it.route = Some(RouteMatch {
            id: format!("{:016x}", rule.route),
            ..RouteMatch::default()
        });
        let note = "the kernel holds a route that the agent's files do not have, as during an edit";
        it.notes.push(note.to_owned());
    }
    for entry in entries.iter().filter(|entry| !has_won(entry)) {
        let loss = entry.loss.unwrap_or(Loss::Outranked);
        it.losers.push(RouteMatch {
            cause: Some(loss.name().to_owned()),
            why: Some(entry.why_lost(loss, attempt, winner)),
            ..route_match(entry)
        });
    }
    winner.map(|entry| entry.route)
}

fn conclude(it: &mut Explanation, mut outcome: Outcome) {
    let is_overlay = it.protocol == Some(Protocol::Udp) && OVERLAY_PORTS.contains(&it.port);
    if it.source.host && is_overlay && it.route.take().is_some() {
        (outcome.verdict, outcome.cause) = (Verdict::Direct, Cause::NeverCaptured);
    }
    if outcome.verdict == Verdict::Carried && it.is_proxied() && it.protocol != Some(Protocol::Tcp)
    {
        outcome = Outcome::refused(Cause::ProxyTcpOnly);
    }
    if outcome.verdict != Verdict::Carried {
        (it.exit, it.server, it.source_address) = (None, None, None);
    }
    (it.verdict, it.cause) = (outcome.verdict, outcome.cause);
    let why = outcome.cause.meaning();
    it.summary = match (outcome.verdict, &it.exit) {
        (Verdict::Carried, Some(exit)) => format!("carried through exit {exit}"),
        (Verdict::Carried | Verdict::Direct, _) => format!("goes direct: {why}"),
        (Verdict::Refused, _) => format!("refused: {why}"),
        (Verdict::Delayed, _) => format!("delayed: {why}"),
    };
}

//! What would become of one connection, and why.

mod live;
mod lookup;
mod offline;
mod probe;
mod question;
mod seat;
mod way;
mod words;

use std::net::IpAddr;

use byway_config::{Exit, Protocol, Route, ids::id_of, problem::Place};
use byway_core::policy::evaluate::{Attempt, Cause, Entry, Loss, Outcome, Verdict};
use byway_ebpf::routing::{OVERLAY_PORTS, Rule};
use serde::{Deserialize, Serialize};

pub use self::{
    live::gather,
    offline::{Assumptions, suppose},
    probe::probe,
    question::{Destination, Source},
    seat::NotHere,
};

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Explanation {
    /// False if it comes from files, with no kernel to ask.
    pub live: bool,
    pub source: Origin,
    /// The name or address, as asked.
    pub destination: String,
    pub protocol: Option<Protocol>,
    pub port: u16,
    /// Absent for an address.
    pub dns: Option<Dns>,
    /// The address that the pod would dial.
    pub address: Option<IpAddr>,
    pub verdict: Verdict,
    pub cause: Cause,
    /// The verdict and its cause, as one sentence.
    pub summary: String,
    pub route: Option<Claimant>,
    pub losers: Vec<Claimant>,
    /// Those of the route, in order.
    pub exits: Vec<ExitState>,
    /// The one that is used.
    pub exit: Option<String>,
    /// The `host:port` to which the exit is taken.
    pub server: Option<String>,
    /// What the server sees. Unknown behind a proxy.
    pub source_address: Option<IpAddr>,
    /// The destination as a pod's NetworkPolicy sees it. Absent where byway makes no flow.
    pub policy_address: Option<IpAddr>,
    pub last_failure: Option<LastFailure>,
    pub notes: Vec<String>,
    pub probe: Option<Probe>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    /// `namespace/name`.
    pub pod: Option<String>,
    pub address: Option<IpAddr>,
    /// It is the node itself, or a hostNetwork pod.
    pub host: bool,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Dns {
    /// Whether byway answers the pod. Otherwise the query goes on to cluster DNS.
    pub by_byway: bool,
    #[serde(rename = "stand_in")]
    pub virtual_ip: bool,
    pub addresses: Vec<IpAddr>,
    /// Why there are none.
    pub error: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Claimant {
    pub id: String,
    pub place: Place,
    /// The item of `match` that takes the destination.
    #[serde(rename = "match")]
    pub matched: String,
    pub door: bool,
    /// For a loser: a fixed word, and a sentence.
    pub cause: Option<String>,
    pub why: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct ExitState {
    pub name: String,
    pub interface: Option<String>,
    pub proxy: Option<String>,
    /// Absent if it is not known.
    pub up: Option<bool>,
    pub why_down: Option<String>,
}

/// Of such a connection, though it should be forwarded. The reason is as in `flows -f`.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct LastFailure {
    pub reason: String,
    pub message: String,
    pub age_seconds: i64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Probe {
    pub ok: bool,
    pub result: String,
}

impl ExitState {
    fn of(name: &str, exit: Option<&Exit>) -> Self {
        Self {
            name: name.to_owned(),
            interface: exit.and_then(Exit::device).map(str::to_owned),
            proxy: exit.and_then(|it| Some(it.proxy()?.to_string())),
            ..Self::default()
        }
    }
}

impl Claimant {
    fn of(entry: &Entry<'_>) -> Self {
        Self {
            id: entry.route.id.clone(),
            place: entry.route.place.clone(),
            matched: entry.matched.to_string(),
            door: entry.route.door,
            ..Self::default()
        }
    }
}

impl Explanation {
    fn about(source: Origin, destination: &Destination, port: u16) -> Self {
        let mut explanation = Self {
            source,
            destination: destination.host(),
            protocol: Some(destination.protocol),
            port,
            ..Self::default()
        };
        if destination.port.is_none() && destination.protocol != Protocol::Ping {
            let note = format!("no port was given, so this is for port {port}");
            explanation.notes.push(note);
        }
        explanation
    }

    /// The winner is the route of `rule`, whatever `entries` say. Returns it, if it is among them.
    fn rank<'a>(
        &mut self,
        rule: &Rule,
        entries: &[Entry<'a>],
        attempt: &Attempt<'_>,
    ) -> Option<&'a Route> {
        let has_won = |entry: &&Entry| id_of(&entry.route.id) == rule.route;
        let winner = entries.iter().find(has_won);
        self.route = winner.map(Claimant::of);
        if winner.is_none() && rule.route != 0 {
            self.route = Some(Claimant {
                id: format!("{:016x}", rule.route),
                ..Claimant::default()
            });
            let note =
                "the kernel holds a route that the agent's files do not have, as during an edit";
            self.notes.push(note.to_owned());
        }
        for entry in entries.iter().filter(|entry| !has_won(entry)) {
            let loss = entry.loss.unwrap_or(Loss::Outranked);
            self.losers.push(Claimant {
                cause: Some(loss.name().to_owned()),
                why: Some(entry.why_lost(loss, attempt, winner)),
                ..Claimant::of(entry)
            });
        }
        winner.map(|entry| entry.route)
    }

    /// Whether nothing is known to stop the connection.
    pub fn passes(&self) -> bool {
        matches!(self.verdict, Verdict::Carried | Verdict::Direct)
            && self.probe.as_ref().is_none_or(|probe| probe.ok)
    }

    fn is_proxied(&self) -> bool {
        let mut exits = self.exits.iter();
        exits.any(|exit| Some(&exit.name) == self.exit.as_ref() && exit.proxy.is_some())
    }

    fn conclude(&mut self, mut outcome: Outcome) {
        let is_overlay = self.protocol == Some(Protocol::Udp) && OVERLAY_PORTS.contains(&self.port);
        if self.source.host && is_overlay && self.route.take().is_some() {
            (outcome.verdict, outcome.cause) = (Verdict::Direct, Cause::NeverCaptured);
        }
        if outcome.verdict == Verdict::Carried
            && self.is_proxied()
            && self.protocol != Some(Protocol::Tcp)
        {
            outcome = Outcome::refused(Cause::ProxyTcpOnly);
        }
        if outcome.verdict != Verdict::Carried {
            (self.exit, self.server, self.source_address) = (None, None, None);
        }
        (self.verdict, self.cause) = (outcome.verdict, outcome.cause);
        let why = outcome.cause.meaning();
        self.summary = match (outcome.verdict, &self.exit) {
            (Verdict::Carried, Some(exit)) => format!("carried through exit {exit}"),
            (Verdict::Carried | Verdict::Direct, _) => format!("goes direct: {why}"),
            (Verdict::Refused, _) => format!("refused: {why}"),
            (Verdict::Delayed, _) => format!("delayed: {why}"),
        };
    }
}

//! What would become of one connection, and why.

mod live;

mod offline;
mod probe;

use std::{net::IpAddr, str::FromStr};

use byway_api::explain::{Explanation, Origin, RouteMatch};
use byway_config::{
    self, Protocol, Route, Server, Target,
    ids::id_of,
    matching::{Answers, Sender},
};
use byway_core::policy::evaluate::{Attempt, Cause, Dialled, Entry, Loss, Outcome, Verdict, World};
use byway_ebpf::routing::{OVERLAY_PORTS, Rule};

pub(crate) use self::live::NotHere;
pub use self::{
    live::gather,
    offline::{Assumptions, suppose},
    probe::probe,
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
            cause: Some(loss.to_string()),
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
        it.gateways.clear();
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

const USUAL_PORT: u16 = 443;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// `name` may also be the start of a pod's, up to a `-`.
    Pod {
        namespace: String,
        name: String,
    },
    Address(IpAddr),
    Host,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Destination {
    pub server: Server,
    pub port: Option<u16>,
    pub protocol: Protocol,
}

impl FromStr for Source {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_pod_name = |name: &str| {
            let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-.".contains(&byte);
            (1..=253).contains(&name.len()) && name.bytes().all(is_allowed)
        };
        match (text.parse::<IpAddr>(), text.split_once('/')) {
            (Ok(address), _) => Ok(Self::Address(address.to_canonical())),
            (_, Some((namespace, name))) if is_pod_name(name) => Ok(Self::Pod {
                namespace: byway_config::parse_namespace(namespace)?,
                name: name.to_owned(),
            }),
            _ if text == "host" => Ok(Self::Host),
            _ => Err("give NAMESPACE/POD, a pod's address, or `host` for the node itself".into()),
        }
    }
}

impl FromStr for Destination {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (text, protocol) = match text.rsplit_once('/') {
            Some((rest, "tcp")) => (rest, Protocol::Tcp),
            Some((rest, "udp")) => (rest, Protocol::Udp),
            Some((rest, "ping")) => (rest, Protocol::Ping),
            _ => (text, Protocol::Tcp),
        };
        let Target { server, port } = byway_config::parse_target(text)?;
        if protocol == Protocol::Ping && port.is_some() {
            return Err("ping has no port; remove it".into());
        }
        Ok(Self {
            server,
            port,
            protocol,
        })
    }
}

impl Destination {
    fn host(&self) -> String {
        host_and_port(self.server.clone(), None)
    }

    /// With none given: a usual one, unless the nearest route takes only others.
    fn port_for(
        &self,
        world: &World<'_>,
        sender: &Sender,
        dialled: Dialled<'_>,
        names: &Answers,
    ) -> u16 {
        if self.protocol == Protocol::Ping {
            return 0;
        }
        self.port.unwrap_or_else(|| {
            let (protocol, port) = (self.protocol, USUAL_PORT);
            let evaluation = world.evaluate(&Attempt {
                sender,
                dialled,
                names,
                protocol,
                port,
            });
            let ahead = evaluation.entries.iter().take_while(|it| it.loss.is_some());
            ahead
                .filter(|entry| entry.loss == Some(Loss::PortNotListed))
                .flat_map(|entry| &entry.route.ports)
                .find(|range| range.contains(protocol, range.first))
                .map_or(port, |range| range.first)
        })
    }
}

fn host_and_port(server: Server, port: Option<u16>) -> String {
    let port = port.filter(|port| *port != 0);
    Target { server, port }.to_string()
}

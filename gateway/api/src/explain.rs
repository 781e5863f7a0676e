//! The JSON of `explain`, and its text. Add fields with defaults, and rename or remove none.

use std::{fmt, net::IpAddr};

use byway_config::{Exit, Protocol, problem::Place};
use byway_core::policy::evaluate::{Cause, Verdict};
use serde::{Deserialize, Serialize};

use crate::{
    events::egress_rule,
    text::{plain, some_of},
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
    pub route: Option<RouteMatch>,
    pub losers: Vec<RouteMatch>,
    /// Those of the route, in order.
    pub exits: Vec<ExitState>,
    /// The one that is used.
    pub exit: Option<String>,
    /// The `host:port` to which the exit is taken.
    pub server: Option<String>,
    /// What the server sees. Unknown behind a proxy.
    pub source_address: Option<IpAddr>,
    /// With a gateway exit: each node from which the connection may leave, with what the server then sees.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub gateways: Vec<Departure>,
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
pub struct RouteMatch {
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
    /// The selector of its gateways.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gateway: Option<String>,
    /// Absent if it is not known.
    pub up: Option<bool>,
    pub why_down: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Departure {
    pub node: String,
    pub address: IpAddr,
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
    pub fn of(name: &str, exit: Option<&Exit>) -> Self {
        Self {
            name: name.to_owned(),
            interface: exit.and_then(Exit::device).map(str::to_owned),
            gateway: exit.and_then(|it| Some(it.gateway()?.nodes.to_string())),
            proxy: exit.and_then(|it| Some(it.proxy()?.to_string())),
            ..Self::default()
        }
    }
}

impl Explanation {
    /// Whether nothing is known to stop the connection.
    pub fn passes(&self) -> bool {
        matches!(self.verdict, Verdict::Carried | Verdict::Direct)
            && self.probe.as_ref().is_none_or(|probe| probe.ok)
    }

    pub fn is_proxied(&self) -> bool {
        let mut exits = self.exits.iter();
        exits.any(|exit| Some(&exit.name) == self.exit.as_ref() && exit.proxy.is_some())
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", plain(&heading(self)), plain(&self.summary))?;
        let mut lines = lines(self).into_iter();
        lines.try_for_each(|(label, text)| write!(f, "\n  {label:<8}{}", plain(&text)))
    }
}

fn heading(it: &Explanation) -> String {
    let source = match (&it.source.pod, it.source.address) {
        (Some(pod), Some(address)) => format!("{pod} ({address})"),
        (Some(pod), None) => pod.clone(),
        (None, Some(address)) => address.to_string(),
        (None, None) => "the node".to_owned(),
    };
    let (host, port) = (&it.destination, it.port);
    match it.protocol.unwrap_or(Protocol::Tcp) {
        Protocol::Ping => format!("{source} to {host}/ping"),
        protocol if host.contains(':') => format!("{source} to [{host}]:{port}/{protocol}"),
        protocol => format!("{source} to {host}:{port}/{protocol}"),
    }
}

fn lines(it: &Explanation) -> Vec<(&'static str, String)> {
    let mut lines = Vec::new();
    lines.extend(it.dns.iter().map(|dns| ("dns", answer(dns))));
    lines.push(match &it.route {
        Some(route) => {
            let door = route.door.then_some(", with `door: true`");
            let (matched, door) = (&route.matched, door.unwrap_or_default());
            ("route", format!("{}, by {matched}{door}", written(route)))
        }
        None => ("route", "no route takes it".to_owned()),
    });
    for loser in &it.losers {
        let why = loser.why.as_deref().unwrap_or_default();
        lines.push(("lost", format!("{}: {why}", written(loser))));
    }
    for exit in &it.exits {
        lines.push(("exit", health(exit, it.exit.as_ref())));
    }
    if let Some(server) = &it.server {
        let source = match it.source_address {
            Some(address) => address.to_string(),
            None if !it.gateways.is_empty() => "its gateway's address".to_owned(),
            None if it.is_proxied() => "the proxy's address".to_owned(),
            None => "the exit's address".to_owned(),
        };
        let text = format!("{server}, which sees {source} as the source");
        lines.push(("server", text));
    }
    for Departure { node, address } in &it.gateways {
        lines.push(("gateway", format!("{node}, from {address}")));
    }
    if let Some((address, protocol)) = it.policy_address.zip(it.protocol) {
        let rule = egress_rule(protocol, (address, it.port).into());
        lines.push(("policy", format!("NetworkPolicy must allow {rule}")));
    }
    if let Some(failure) = &it.last_failure {
        let (age, message) = (failure.age_seconds, &failure.message);
        lines.push(("failed", format!("{age} s ago: {message}")));
    }
    lines.extend(it.probe.iter().map(|probe| ("probe", probe.result.clone())));
    lines.extend(it.notes.iter().map(|note| ("note", note.clone())));
    lines
}

fn answer(dns: &Dns) -> String {
    let by = match (dns.by_byway, dns.virtual_ip) {
        (true, true) => "answered by byway, with a virtual IP",
        (true, false) => "answered by byway",
        (false, _) => "left to cluster DNS",
    };
    match &dns.error {
        Some(error) => format!("unresolved: {error} ({by})"),
        None if dns.addresses.is_empty() => by.to_owned(),
        None => format!("{} ({by})", some_of(&dns.addresses)),
    }
}

fn written(route: &RouteMatch) -> String {
    if route.place == Place::default() {
        return route.id.clone();
    }
    format!("{} ({})", route.id, route.place)
}

fn health(exit: &ExitState, used: Option<&String>) -> String {
    let gateways = exit
        .gateway
        .as_ref()
        .map(|it| format!("gateways with {it}"));
    let way = exit
        .proxy
        .as_ref()
        .or(gateways.as_ref())
        .or(exit.interface.as_ref());
    let way = way.map_or("-", String::as_str);
    let state = match (exit.up, &exit.why_down) {
        (_, Some(why)) => format!("down: {why}"),
        (Some(_), None) if used == Some(&exit.name) => "up, and used".to_owned(),
        (Some(_), None) => "up".to_owned(),
        (None, None) => "health not known".to_owned(),
    };
    format!("{} ({way}): {state}", exit.name)
}

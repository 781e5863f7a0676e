//! The configuration, after it has been read, checked and merged.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use derive_more::Display;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Exit, LabelSelector, problem::Place};

/// The most exits that one route's `via` may list.
pub const MAX_VIA: usize = 4;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Config {
    pub cluster: Vec<IpNet>,
    pub exits: BTreeMap<String, Exit>,
    /// Sorted by id; ids are unique.
    pub routes: Vec<Route>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    /// `configmap/name` or `file/name`; a team's is `namespace/configmap/name`. A Service's has
    /// `Service` for the ConfigMap.
    pub id: String,
    pub name: String,
    pub place: Place,
    pub matches: Vec<Destination>,
    pub except: Vec<Destination>,
    /// Empty: all TCP and UDP, and ping.
    pub ports: Vec<PortRange>,
    pub from: Selector,
    pub to: Option<Target>,
    pub via: Via,
    pub on_failure: OnFailure,
    pub standing: Standing,
    /// The nodes on which it applies.
    #[serde(default)]
    pub nodes: LabelSelector,
    #[serde(default)]
    pub mode: Mode,
    /// `None`: it is the administrator's.
    #[serde(default)]
    pub team: Option<Team>,
    #[serde(default)]
    pub address: Addressing,
    /// The first exit in `via` that has a resolver now.
    #[serde(default)]
    pub resolver: Option<String>,
    /// Whether `--proxy-listen` serves it too.
    #[serde(default)]
    pub door: bool,
    /// Which of the exits in `via` are proxies now.
    #[serde(default)]
    pub proxies: Proxies,
    /// It is of a Service with the Tailscale operator's annotations, which other namespaces dial too.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_shared: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Proxies {
    #[default]
    None,
    Some,
    All,
}

/// What pods are told for a route's names.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub enum Addressing {
    /// The name's own addresses, or those of `to`.
    #[default]
    Real,
    /// A virtual IP for each name.
    Virtual,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    /// Counts the new connections that it would have won, and changes nothing. Such a route is
    /// never [`Standing::Broken`].
    Observe,
}

/// Whose a route is, if not the administrator's.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Team {
    pub namespace: String,
    /// What every exit in the route's `via` allows now. Its CIDRs and an address in `to` lie within
    /// this; the addresses of its names are still to be held against it. With no exit in `via`
    /// (it is direct, or broken), this is what any exit allows the namespace.
    pub allow: Vec<IpNet>,
}

/// How the route in force relates to its text. The best comes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    #[default]
    Current,
    /// The text is broken, and this is its last good version.
    LastGood,
    /// The text is broken and never was good: what it matches is rejected.
    Broken,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Destination {
    /// Has no host bits.
    Cidr(IpNet),
    /// Lower-case ASCII, with no trailing dot.
    Name(String),
    /// Every name below this one, at any depth. Empty for the bare `*`.
    Wildcard(String),
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display,
)]
#[serde(rename_all = "lowercase")]
#[display(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
    Ping,
    /// Such as SCTP. Only a refused packet has it.
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PortRange {
    /// `None`: TCP and UDP.
    pub protocol: Option<Protocol>,
    pub first: u16,
    pub last: u16,
}

/// A route's `from`. The default is every pod.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Selector {
    pub cidrs: Vec<IpNet>,
    pub host: Host,
    /// Sorted. Empty: every namespace.
    #[serde(default)]
    pub namespaces: Vec<String>,
    #[serde(default)]
    pub labels: LabelSelector,
    #[serde(default, skip_serializing_if = "LabelSelector::is_empty")]
    pub namespace_selector: LabelSelector,
    /// Each as `namespace/name`, and sorted. Empty: every account.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub service_accounts: Vec<String>,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub enum Host {
    #[default]
    No,
    Also,
    Only,
}

/// A route's `to`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub server: Server,
    pub port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Server {
    Address(IpAddr),
    Name(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Via {
    Direct,
    /// Exit names, at most [`MAX_VIA`]. Empty only in a [`Standing::Broken`] route.
    Exits(Vec<String>),
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub enum OnFailure {
    #[default]
    Reject,
    Direct,
}

impl Default for Via {
    fn default() -> Self {
        Self::Exits(Vec::new())
    }
}

impl Server {
    pub fn address(&self) -> Option<IpAddr> {
        match self {
            Self::Address(address) => Some(*address),
            Self::Name(_) => None,
        }
    }

    pub fn name(&self) -> Option<&str> {
        match self {
            Self::Name(name) => Some(name),
            Self::Address(_) => None,
        }
    }
}

impl Route {
    pub fn to_server(&self) -> Option<&Server> {
        self.to.as_ref().map(|to| &to.server)
    }

    pub fn to_port(&self) -> Option<u16> {
        self.to.as_ref()?.port
    }

    pub fn exits(&self) -> &[String] {
        match &self.via {
            Via::Direct => &[],
            Via::Exits(names) => names,
        }
    }

    /// Whether pods are told virtual IPs for its names.
    pub fn is_virtual(&self) -> bool {
        self.address == Addressing::Virtual && self.mode == Mode::Enforce
    }

    /// Every route of a team has its namespace, so that does not count.
    pub fn has_from(&self) -> bool {
        let from = &self.from;
        match self.team {
            Some(_) => {
                !(from.labels.is_empty()
                    && from.cidrs.is_empty()
                    && from.service_accounts.is_empty())
            }
            None => *from != Selector::default(),
        }
    }

    /// Whether its names need no address here. A team's do, to be held against `allow`.
    pub fn lets_proxy_resolve(&self) -> bool {
        self.proxies != Proxies::None && self.team.is_none() && self.is_virtual()
    }

    /// Whether nothing that is sent to its names can need their true addresses.
    pub fn leaves_names_to_proxy(&self) -> bool {
        self.lets_proxy_resolve()
            && self.proxies == Proxies::All
            && self.on_failure == OnFailure::Reject
            && self.ports.is_empty()
    }

    /// With what follows from the definitions of its exits.
    pub(super) fn with_exits<'a>(mut self, exits: impl Fn(&str) -> Option<&'a Exit>) -> Self {
        let has_resolver = |name: &&String| exits(name).is_some_and(|exit| exit.resolver.is_some());
        self.resolver = self.exits().iter().find(has_resolver).cloned();
        let is_proxy = |name: &&String| exits(name).is_some_and(|exit| exit.proxy().is_some());
        self.proxies = match self.exits().iter().filter(is_proxy).count() {
            0 => Proxies::None,
            count if count == self.exits().len() => Proxies::All,
            _ => Proxies::Some,
        };
        // A proxy is given the name, which only a virtual IP leads back to.
        if self.proxies != Proxies::None {
            self.address = Addressing::Virtual;
        }
        self
    }
}

impl Protocol {
    /// By its number in an IP header.
    pub fn from_number(number: u8) -> Self {
        match number {
            6 => Self::Tcp,
            17 => Self::Udp,
            1 => Self::Ping,
            _ => Self::Other,
        }
    }
}

impl PortRange {
    pub fn contains(&self, protocol: Protocol, port: u16) -> bool {
        matches!(protocol, Protocol::Tcp | Protocol::Udp)
            && self.protocol.is_none_or(|only| only == protocol)
            && (self.first..=self.last).contains(&port)
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cidr(net) if net.prefix_len() == net.max_prefix_len() => net.addr().fmt(f),
            Self::Cidr(net) => net.fmt(f),
            Self::Name(name) => f.write_str(name),
            Self::Wildcard(base) if base.is_empty() => f.write_str("*"),
            Self::Wildcard(base) => write!(f, "*.{base}"),
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let cidrs = Vec::from_iter(self.cidrs.iter().map(IpNet::to_string));
        let parts = [
            ("namespaces", self.namespaces.join(",")),
            ("namespaceSelector", self.namespace_selector.to_string()),
            ("serviceAccounts", self.service_accounts.join(",")),
            ("labels", self.labels.to_string()),
            ("cidrs", cidrs.join(",")),
        ];
        let given = parts.iter().filter(|(_, value)| !value.is_empty());
        let given =
            Vec::from_iter(given.map(|(field, value)| format!("{field} {value}"))).join("; ");
        let pods = if given.is_empty() { "all pods" } else { &given };
        match self.host {
            Host::No => f.write_str(pods),
            Host::Also => write!(f, "{pods}; the node"),
            Host::Only => f.write_str("the node"),
        }
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.first)?;
        if self.last != self.first {
            write!(f, "-{}", self.last)?;
        }
        self.protocol
            .map_or(Ok(()), |protocol| write!(f, "/{protocol}"))
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.server {
            Server::Address(IpAddr::V6(address)) if self.port.is_some() => {
                write!(f, "[{address}]")?
            }
            Server::Address(address) => address.fmt(f)?,
            Server::Name(name) => f.write_str(name)?,
        }
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

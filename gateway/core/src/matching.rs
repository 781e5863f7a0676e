//! Which route a connection gets: the rules, stated as plainly as they can be.
//!
//! The kernel reaches the same verdicts from compiled tables; tests hold the two against each other.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use ipnet::IpNet;

use crate::config::{
    Destination, Host, Mode, PortRange, Protocol, Route, Selector, Server, Standing, Via,
};

/// The addresses that each name stands for.
pub type Answers = BTreeMap<String, BTreeSet<IpAddr>>;

/// Who opens a connection.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Sender {
    Host,
    /// A pod of which only the address is known.
    Pod {
        address: IpAddr,
    },
    KnownPod {
        address: IpAddr,
        namespace: String,
        labels: BTreeMap<String, String>,
    },
}

#[derive(Clone, Debug)]
pub struct Connection {
    pub sender: Sender,
    pub destination: IpAddr,
    pub protocol: Protocol,
    pub port: u16,
}

/// How strongly a route claims an address. The greater wins, and the lower id settles a tie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rank {
    is_operators: bool,
    by_name: bool,
    prefix_len: u8,
    has_from: bool,
    is_sound: bool,
}

impl Rank {
    pub fn of(route: &Route, destination: &Destination) -> Self {
        let (by_name, prefix_len) = match destination {
            Destination::Name(_) | Destination::Wildcard(_) => (true, 0),
            Destination::Cidr(net) => (false, net.prefix_len()),
        };
        Self {
            is_operators: route.team.is_none(),
            by_name,
            prefix_len,
            has_from: match route.team {
                // Every route of a team has its namespace.
                Some(_) => !route.from.labels.is_empty() || !route.from.cidrs.is_empty(),
                None => route.from != Selector::default(),
            },
            is_sound: route.standing != Standing::Broken,
        }
    }
}

impl Selector {
    /// `None` if that depends on what is not known of the pod.
    pub fn selects(&self, sender: &Sender) -> Option<bool> {
        let (Sender::Pod { address } | Sender::KnownPod { address, .. }) = sender else {
            return Some(self.host != Host::No);
        };
        let is_in_range =
            self.cidrs.is_empty() || self.cidrs.iter().any(|net| net.contains(address));
        match sender {
            _ if self.host == Host::Only || !is_in_range => Some(false),
            Sender::KnownPod {
                namespace, labels, ..
            } => Some(
                (self.namespaces.is_empty() || self.namespaces.contains(namespace))
                    && self.labels.matches(labels),
            ),
            _ => (!self.needs_identity()).then_some(true),
        }
    }

    pub fn needs_identity(&self) -> bool {
        self.host != Host::Only && !(self.namespaces.is_empty() && self.labels.is_empty())
    }

    /// Whether it takes some pods and leaves others.
    pub fn tells_pods_apart(&self) -> bool {
        self.needs_identity() || (self.host != Host::Only && !self.cidrs.is_empty())
    }
}

pub fn ports_cover(ports: &[PortRange], protocol: Protocol, port: u16) -> bool {
    ports.is_empty() || ports.iter().any(|range| range.contains(protocol, port))
}

impl Destination {
    pub fn prefixes(&self, answers: &Answers) -> Vec<IpNet> {
        match self {
            Self::Cidr(net) => vec![*net],
            Self::Wildcard(_) => Vec::new(),
            Self::Name(name) => addresses_of(name, answers).map(IpNet::from).collect(),
        }
    }
}

impl Server {
    pub fn addresses(&self, answers: &Answers) -> Vec<IpAddr> {
        match self {
            Self::Address(address) => vec![*address],
            Self::Name(name) => addresses_of(name, answers).collect(),
        }
    }
}

fn addresses_of<'a>(name: &str, answers: &'a Answers) -> impl Iterator<Item = IpAddr> + use<'a> {
    answers.get(name).into_iter().flatten().copied()
}

impl Route {
    /// Whether it may lead to all of `prefix`. A team's may lead only to what its exits allow.
    pub fn allows(&self, prefix: IpNet) -> bool {
        self.team.as_ref().is_none_or(|team| {
            IpNet::aggregate(&team.allow)
                .iter()
                .any(|allowed| allowed.contains(&prefix))
        })
    }

    /// Every prefix that `match` stands for. A name also stands for the addresses of `to`.
    pub fn claims(&self, answers: &Answers) -> Vec<(IpNet, Rank)> {
        let mut claims = Vec::new();
        for destination in &self.matches {
            let mut prefixes = destination.prefixes(answers);
            if let (Destination::Name(_), Some(to)) = (destination, &self.to) {
                prefixes.extend(to.server.addresses(answers).into_iter().map(IpNet::from));
            }
            let rank = Rank::of(self, destination);
            claims.extend(prefixes.into_iter().map(|prefix| (prefix, rank)));
        }
        claims
    }

    /// Every prefix that `except` stands for.
    pub fn exceptions(&self, answers: &Answers) -> Vec<IpNet> {
        self.except
            .iter()
            .flat_map(|destination| destination.prefixes(answers))
            .collect()
    }
}

/// Loopback, link-local, multicast and the like, which are never captured on any node.
pub fn reserved() -> impl Iterator<Item = IpNet> {
    [
        "0.0.0.0/8",
        "127.0.0.0/8",
        "169.254.0.0/16",
        "224.0.0.0/4",
        "255.255.255.255/32",
        "::/127",
        "::ffff:0:0/96",
        "fe80::/10",
        "ff00::/8",
    ]
    .into_iter()
    .flat_map(str::parse)
}

/// The route that takes `connection`, if any. `protected` adds to [`reserved`].
pub fn winner<'a>(
    routes: &'a [Route],
    answers: &Answers,
    protected: &[IpNet],
    connection: &Connection,
) -> Option<&'a Route> {
    let covers = |prefix: &IpNet| prefix.contains(&connection.destination);
    if protected
        .iter()
        .copied()
        .chain(reserved())
        .any(|prefix| covers(&prefix))
    {
        return None;
    }
    routes
        .iter()
        .filter(|route| {
            route.mode == Mode::Enforce && route.from.selects(&connection.sender) == Some(true)
        })
        .filter(|route| ports_cover(&route.ports, connection.protocol, connection.port))
        .filter(|route| !route.exceptions(answers).iter().any(covers))
        // Outside `allow`, a team's route can only refuse what it was meant to carry.
        .filter(|route| {
            route.allows(connection.destination.into())
                || matches!(&route.via, Via::Exits(exits) if !exits.is_empty())
        })
        .flat_map(|route| {
            let claims = route.claims(answers).into_iter();
            claims
                .filter(|(prefix, _)| covers(prefix))
                .map(move |(_, rank)| (rank, route))
        })
        .max_by_key(|(rank, route)| (*rank, Reverse(&route.id)))
        .map(|(_, route)| route)
}

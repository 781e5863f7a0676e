//! Finding the routes that match a name.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use byway_config::{
    Addressing, Destination, Mode, Route, Via,
    matching::{Rank, is_below, split_key},
};
use foldhash::HashMap;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// What is known of the names that the cluster and the node themselves use.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Scope {
    pub cluster_domain: String,
    pub search_domains: Vec<String>,
    /// The API server's and its proxy's, which no route takes.
    pub vital: Vec<String>,
    /// Those of proxies and of tunnels' endpoints, which the bare `*` does not take.
    pub exit_hosts: BTreeSet<String>,
    /// False if the agent's resolver is on the node, since its queries would come back to the agent.
    pub answers_host: bool,
    /// Those of private addresses and of the cluster's.
    pub own_reverse_zones: BTreeSet<String>,
    /// By exit.
    pub resolvers: BTreeMap<String, SocketAddr>,
}

impl Scope {
    pub fn is_vital(&self, name: &str) -> bool {
        self.vital.iter().any(|it| it == name)
    }
}

pub const REVERSE_ZONES: [&str; 2] = ["in-addr.arpa", "ip6.arpa"];
const PRIVATE: [&str; 8] = [
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.168.0.0/16",
    "fc00::/7",
    "fe80::/10",
];

pub fn own_reverse_zones(cluster: &[IpNet]) -> BTreeSet<String> {
    let ranges = PRIVATE
        .into_iter()
        .flat_map(str::parse)
        .chain(cluster.iter().copied());
    let zones = |range: IpNet| {
        let bits = if range.addr().is_ipv4() { 8 } else { 4 };
        let parts = range
            .subnets(range.prefix_len().next_multiple_of(bits))
            .into_iter()
            .flatten();
        parts.map(move |part| {
            let (mut labels, zone): (Vec<String>, _) = match part.addr() {
                IpAddr::V4(it) => (
                    it.octets().map(|it| it.to_string()).into(),
                    REVERSE_ZONES[0],
                ),
                IpAddr::V6(it) => (
                    format!("{:032x}", it.to_bits())
                        .chars()
                        .map(String::from)
                        .collect(),
                    REVERSE_ZONES[1],
                ),
            };
            labels.truncate((part.prefix_len() / bits).into());
            labels
                .into_iter()
                .fold(zone.to_owned(), |zone, label| format!("{label}.{zone}"))
        })
    };
    ranges.flat_map(zones).collect()
}

/// Which routes mention each name and wildcard, by their positions.
#[derive(Debug, Default)]
pub struct Mentions {
    matching: HashMap<Destination, Vec<usize>>,
    excepting: HashMap<Destination, Vec<usize>>,
    /// A wildcard can take addresses out of these routes' CIDRs only if byway sees them go by.
    learners: Vec<usize>,
    /// None, unless one of them has a resolver.
    default_routes: Vec<usize>,
}

impl Mentions {
    pub fn of<'a>(routes: impl IntoIterator<Item = &'a Route>) -> Self {
        let (mut mentions, mut has_resolver) = (Self::default(), false);
        for (position, route) in routes.into_iter().enumerate() {
            let learns = route.mode == Mode::Enforce
                && route.except.iter().any(|it| it.wildcard_base().is_some())
                && route.matches.iter().any(|it| !it.is_name());
            mentions.learners.extend(learns.then_some(position));
            if route.is_default_route() {
                mentions.default_routes.push(position);
                has_resolver |= route.resolver.is_some();
            }
            for (listed, by_name) in [
                (&route.matches, &mut mentions.matching),
                (&route.except, &mut mentions.excepting),
            ] {
                for name in listed.iter().filter(|it| it.is_name()) {
                    by_name.entry(name.clone()).or_default().push(position);
                }
            }
        }
        mentions.default_routes.retain(|_| has_resolver);
        mentions
    }
}

pub struct NameIndex<'a> {
    pub routes: Vec<&'a Route>,
    pub scope: &'a Scope,
    /// How many of `routes` are current, and not outgoing.
    current: usize,
    mentions: Arc<Mentions>,
}

/// Every destination that covers `name`.
fn covering(name: &str) -> impl Iterator<Item = Destination> {
    let bases = name.match_indices('.').map(|(dot, _)| &name[dot + 1..]);
    let wildcards = bases
        .chain([""])
        .map(|base| Destination::Wildcard(base.to_owned()));
    let all = wildcards.chain([Destination::Name(name.to_owned())]);
    all.filter(|destination| destination.covers(name))
}

impl<'a> NameIndex<'a> {
    pub fn new(routes: &'a [Route], scope: &'a Scope) -> Self {
        Self::with(Mentions::of(routes.iter()).into(), routes, &[], scope)
    }

    /// `mentions` are those of `routes` and `outgoing`.
    pub fn with(
        mentions: Arc<Mentions>,
        routes: &'a [Route],
        outgoing: &'a [Route],
        scope: &'a Scope,
    ) -> Self {
        Self {
            routes: routes.iter().chain(outgoing).collect(),
            scope,
            current: routes.len(),
            mentions,
        }
    }

    /// Each route that lists something that covers `name`, with that.
    pub fn matching(&self, name: &str) -> impl Iterator<Item = (usize, Destination)> {
        covering(name).flat_map(|destination| {
            let routes = self
                .mentions
                .matching
                .get(&destination)
                .into_iter()
                .flatten();
            routes.map(move |route| (*route, destination.clone()))
        })
    }

    pub fn excepting(&self, name: &str) -> impl Iterator<Item = usize> {
        covering(name)
            .filter_map(|it| self.mentions.excepting.get(&it))
            .flatten()
            .copied()
    }

    pub fn learners(&self) -> impl Iterator<Item = &'a Route> {
        self.mentions.learners.iter().map(|it| self.routes[*it])
    }

    /// The routes that take a pod's whole internet, the strongest first, if any of them takes lookups too.
    pub fn default_routes(&self) -> Vec<&'a Route> {
        let everything = Destination::Cidr(IpNet::default());
        let mut positions = self.mentions.default_routes.clone();
        positions.sort_by_key(|it| self.strength(*it, Rank::of(self.routes[*it], &everything)));
        positions.into_iter().map(|it| self.routes[it]).collect()
    }

    /// Whether a lookup of `name` says something of the world outside the cluster and the node.
    pub fn is_outside(&self, name: &str) -> bool {
        let is_in = |zone: &str| name == zone || is_below(name, zone);
        let is_reverse = REVERSE_ZONES.iter().any(|zone| is_below(name, zone));
        let is_kept = if is_reverse {
            self.scope.own_reverse_zones.iter().any(|it| is_in(it))
        } else {
            self.is_the_clusters(name)
        };
        !is_kept && name.contains('.') && !self.is_needed_by_node(name)
    }

    /// The API server's name, or that of a proxy or a tunnel's endpoint.
    pub fn is_needed_by_node(&self, name: &str) -> bool {
        self.scope.is_vital(name) || self.scope.exit_hosts.contains(name)
    }

    /// Orders claims, the strongest first.
    pub fn strength(&self, route: usize, rank: Rank) -> impl Ord + use<'a> {
        let claimant: &'a Route = self.routes[route];
        let (is_teams, is_outgoing) = (claimant.team.is_some(), route >= self.current);
        (is_teams, is_outgoing, Reverse(rank), &claimant.id)
    }

    /// Whether no wildcard takes `name`, however wide.
    pub fn is_the_clusters(&self, name: &str) -> bool {
        [self.scope.cluster_domain.as_str(), "arpa"]
            .iter()
            .any(|zone| !zone.is_empty() && (name == *zone || is_below(name, zone)))
    }

    pub fn is_in_namespace(&self, name: &str, namespace: &str) -> bool {
        let domain = &self.scope.cluster_domain;
        is_below(name, &format!("{namespace}.svc.{domain}"))
    }

    /// Whether some route of the administrator's answers from `key`, as a wildcard may for a team's name.
    pub fn serves_administrator(&self, key: &str) -> bool {
        let name = split_key(key).0;
        let viewers = self.viewers(name);
        viewers
            .iter()
            .any(|route| route.team.is_none() && route.key_of(name) == key)
    }

    /// The routes that match `name`, the strongest first.
    pub fn routes_for(&self, name: &str) -> Vec<usize> {
        if self.scope.is_vital(name) {
            return Vec::new();
        }
        let is_kept_from = |base: &str| {
            self.is_the_clusters(name) || (base.is_empty() && self.scope.exit_hosts.contains(name))
        };
        let mut claims = Vec::new();
        for (route, destination) in self.matching(name) {
            if !destination.wildcard_base().is_some_and(is_kept_from)
                && !self.routes[route].excepts(name)
            {
                claims.push((route, Rank::of(self.routes[route], &destination)));
            }
        }
        claims.sort_by_key(|(route, rank)| self.strength(*route, *rank));
        let mut routes = Vec::new();
        for (route, _) in claims {
            if !routes.contains(&route) {
                routes.push(route);
            }
        }
        routes
    }

    /// The routes whose answer a sender may get for `name`. The first that selects it gives it.
    pub fn viewers(&self, name: &str) -> Vec<&Route> {
        let mut routes: Vec<&Route> = Vec::new();
        let matching = self.routes_for(name).into_iter().map(|it| self.routes[it]);
        for route in matching.filter(|route| route.mode == Mode::Enforce) {
            // One answer serves all ports. A virtual IP can lead to any route, and a true address cannot.
            let yields = |earlier: &&Route| {
                !earlier.ports.is_empty()
                    && (earlier.via == Via::Direct
                        || (route.address == Addressing::Virtual
                            && earlier.address == Addressing::Real))
            };
            let last = routes.iter().rposition(|earlier| !yields(earlier));
            routes.insert(last.map_or(0, |last| last + 1), route);
        }
        routes
    }
}

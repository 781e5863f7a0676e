//! Finding the routes that match a name.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use byway_config::{
    Addressing, Destination, Mode, Route, Via,
    matching::{Rank, is_below, split_key},
};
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
}

pub struct NameIndex<'a> {
    pub routes: Vec<&'a Route>,
    pub scope: &'a Scope,
    /// How many of `routes` are current, and not outgoing.
    current: usize,
    matching: BTreeMap<&'a Destination, Vec<usize>>,
}

impl<'a> NameIndex<'a> {
    pub fn new(routes: &'a [Route], outgoing: &'a [Route], scope: &'a Scope) -> Self {
        let mut index = Self {
            routes: routes.iter().chain(outgoing).collect(),
            scope,
            current: routes.len(),
            matching: BTreeMap::new(),
        };
        for (position, route) in index.routes.iter().enumerate() {
            for name in route.matches.iter().filter(|it| it.is_name()) {
                index.matching.entry(name).or_default().push(position);
            }
        }
        index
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
        if self.scope.vital.iter().any(|vital| vital == name) {
            return Vec::new();
        }
        let bases = name
            .match_indices('.')
            .map(|(dot, _)| &name[dot + 1..])
            .chain((!self.scope.exit_hosts.contains(name)).then_some(""))
            .filter(|_| !self.is_the_clusters(name));
        let candidates = bases
            .map(|base| Destination::Wildcard(base.to_owned()))
            .chain([Destination::Name(name.to_owned())]);
        let mut claims = Vec::new();
        for destination in candidates.filter(|destination| destination.covers(name)) {
            for &route in self.matching.get(&destination).into_iter().flatten() {
                if !self.routes[route].excepts(name) {
                    claims.push((route, Rank::of(self.routes[route], &destination)));
                }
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

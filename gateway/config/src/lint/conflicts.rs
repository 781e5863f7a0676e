//! Finds the routes that tie for a destination, or always lose it.

use foldhash::{HashMap, HashMapExt, HashSet, HashSetExt};
use ipnet::IpNet;

use super::{
    listings::Listings,
    names::{NameSet, differing_answer},
    scope::Scope,
};
use crate::{
    Destination, Host, Mode, Route, Selector, matching::Rank, ranges::Ranges, report::Report,
};

/// How many of a destination's routes each of the others is compared with. It keeps the work
/// linear, at the price of a missed warning where more than this many list the same destination.
const MAX_CONFLICTS: usize = 32;

pub struct Conflicts<'a> {
    candidates: Vec<Candidate<'a>>,
    listings: Listings<'a>,
    /// The prefixes that longer ones take over completely.
    shadowed: HashSet<IpNet>,
    /// The relations of the stronger routes to the route that is being judged.
    relations: HashMap<usize, Relation>,
    judged: usize,
}

struct Candidate<'a> {
    route: &'a Route,
    scope: Scope<'a>,
    excepted_ranges: Ranges,
    excepted_names: NameSet<'a>,
}

struct Relation {
    covers: bool,
    has_unreported_overlap: bool,
    /// What makes the two want different DNS answers for some pod, until that is reported.
    unreported_difference: Option<&'static str>,
}

impl Candidate<'_> {
    fn excepts(&self, destination: &Destination) -> bool {
        self.excepted_names.covers(destination)
            || destination
                .cidr()
                .is_some_and(|net| self.excepted_ranges.cover(net))
    }

    /// A name may stand for any address.
    fn may_except(&self, destination: &Destination) -> bool {
        match destination.cidr() {
            Some(net) => self.excepted_ranges.overlap(net) || !self.excepted_names.is_empty(),
            None => {
                self.excepted_names.overlaps(destination)
                    || self.route.except.iter().any(|each| each.cidr().is_some())
            }
        }
    }
}

impl<'a> Conflicts<'a> {
    /// `routes` are sorted by id.
    pub fn new(routes: &[&'a Route]) -> Self {
        let candidates = routes.iter().map(|route| Candidate {
            route,
            scope: Scope::of(route),
            excepted_ranges: route.except.iter().filter_map(Destination::cidr).collect(),
            excepted_names: NameSet::of(&route.except),
        });
        Self {
            candidates: candidates.collect(),
            listings: Listings::new(routes),
            shadowed: shadowed_prefixes(routes),
            relations: HashMap::new(),
            judged: 0,
        }
    }

    /// Why the route at `index` never gets `destination`, if so. Reports the ties that it loses in
    /// part.
    pub fn why_lost(
        &mut self,
        index: usize,
        destination: &Destination,
        report: &mut Report,
    ) -> Option<String> {
        if self.judged != index {
            self.judged = index;
            self.relations.clear();
        }
        let ours = &self.candidates[index];
        if ours.excepts(destination) {
            return Some("is taken out by the route's own `except`".to_owned());
        }
        if ours.route.mode == Mode::Observe {
            return None;
        }
        if ours.route.from.host == Host::No
            && destination
                .cidr()
                .is_some_and(|net| self.shadowed.contains(&net))
        {
            return Some("is wholly taken by longer prefixes".to_owned());
        }
        let listing = self.listings.of(destination).iter().take(MAX_CONFLICTS);
        for &other in listing.take_while(|other| **other != index) {
            let theirs = &self.candidates[other];
            let relation = self.relations.entry(other).or_insert_with(|| Relation {
                covers: theirs.route.except.is_empty() && theirs.scope.covers(&ours.scope),
                has_unreported_overlap: theirs.scope.overlaps(&ours.scope),
                unreported_difference: differing_answer(theirs.route, ours.route).filter(|_| {
                    theirs.scope.shares_senders(&ours.scope)
                        && !theirs.scope.covers_ports(&ours.scope)
                }),
            });
            let is_tie = Rank::of(theirs.route, destination) == Rank::of(ours.route, destination);
            let other_id = &theirs.route.id;
            if relation.covers && is_tie {
                return Some(format!(
                    "is a tie with route `{other_id}`, which wins by its id"
                ));
            } else if relation.covers {
                return Some(format!(
                    "always goes to route `{other_id}`, which has a `from`"
                ));
            } else if is_tie && relation.has_unreported_overlap && !theirs.excepts(destination) {
                relation.has_unreported_overlap = false;
                let message = diagnostic!(
                    ROUTE_TIE: "route `{}`: `{destination}` is a tie with route `{other_id}`, \
                     which wins by its id where both apply", ours.route.id;
                    "set them apart with `ports`, `from` or `except`"
                );
                report.warning(ours.route.place.clone(), message);
            }
            if destination.is_name()
                && !theirs.excepts(destination)
                && let Some(field) = relation.unreported_difference.take()
            {
                let message = diagnostic!(
                    CONFLICTING_ANSWERS: "route `{}`: route `{other_id}` has another {field} for \
                     `{destination}`, and a pod gets one DNS answer for all ports", ours.route.id;
                    "set `address: virtual` on the routes that have an exit"
                );
                report.warning(ours.route.place.clone(), message);
            }
        }
        None
    }

    /// A route that lists one of `claims`, and applies to `destination` wherever `route` does.
    pub fn always_taking(
        &self,
        route: &Route,
        destination: &Destination,
        claims: impl Iterator<Item = Destination>,
    ) -> Option<&'a Route> {
        if route.mode == Mode::Observe {
            return None;
        }
        let scope = Scope::of(route);
        claims
            .flat_map(|claim| self.listings.of(&claim))
            .take(MAX_CONFLICTS)
            .map(|index| &self.candidates[*index])
            .find(|theirs| !theirs.may_except(destination) && theirs.scope.covers(&scope))
            .map(|theirs| theirs.route)
    }
}

/// The prefixes both of whose halves go to routes that apply to every pod and port.
fn shadowed_prefixes(routes: &[&Route]) -> HashSet<IpNet> {
    // By prefix, a bit for each of its halves that is taken.
    let mut halves: HashMap<IpNet, u8> = HashMap::new();
    let mut shadowed = HashSet::new();
    let unconditional = routes.iter().filter(|route| {
        route.ports.is_empty()
            && route.except.is_empty()
            && route.from == Selector::default()
            && route.nodes.is_empty()
            && route.mode == Mode::Enforce
    });
    for mut net in unconditional
        .flat_map(|route| &route.matches)
        .filter_map(Destination::cidr)
    {
        while let Some(parent) = net.supernet() {
            let taken = halves.entry(parent).or_default();
            *taken |= if parent.addr() == net.addr() { 1 } else { 2 };
            if *taken != 3 || !shadowed.insert(parent) {
                break;
            }
            net = parent;
        }
    }
    shadowed
}

//! What stays in force after a broken edit.
//!
//! The rule: while a file, ConfigMap or Service has a route that is broken or cannot be read, each
//! route that it had stays in force until a valid route takes its `name`, or its `match`, `ports`,
//! `from`, `nodes` and `mode`.
//!
//! So nothing guesses which route a broken entry was, and no wrong guess can send traffic direct.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
};

use super::rejecting;
use crate::{
    Destination, Mode, Route, Standing,
    problem::Place,
    read::RouteEntry,
    source::{SourceSet, owner},
};

/// New routes that have no `name` still lack an id.
pub fn apply(entries: Vec<RouteEntry>, previous: &[Route], incomplete: &SourceSet) -> Vec<Route> {
    let (broken, valid): (Vec<_>, Vec<_>) = entries.into_iter().partition(|it| it.is_broken);
    let mut routes: Vec<Route> = valid.into_iter().map(|entry| entry.route).collect();
    // It has taken over the entries' memory, which is twice as much.
    routes.shrink_to_fit();
    let places = broken.iter().map(|entry| &entry.route.place);
    let failing: HashSet<_> = places.chain(incomplete.keys()).map(object).collect();
    let (was_rejecting, was_working): (Vec<&Route>, Vec<&Route>) = previous
        .iter()
        .filter(|route| failing.contains(&object(&route.place)) || incomplete.covers(&route.place))
        .partition(|route| route.standing == Standing::Broken);
    if broken.is_empty() && was_working.is_empty() && was_rejecting.is_empty() {
        return routes;
    }

    let named: HashMap<_, _> = broken.iter().map(|it| (&it.route.id, it)).collect();
    let (mut kept, mut unclaimed): (Vec<&Route>, Vec<&Route>) = was_working
        .into_iter()
        .partition(|route| named.contains_key(&route.id));
    // Of two equal routes, the one that was kept before is kept again.
    unclaimed.sort_by_key(|route| route.standing == Standing::LastGood);
    let mut new: Vec<&Route> = routes.iter().collect();
    replace(&mut unclaimed, &mut new, |route| &route.id);
    // Of two routes for the same traffic, an unchanged one must replace itself and not the other.
    replace(&mut unclaimed, &mut new, |route| {
        (
            traffic(route),
            &route.except,
            route.exits(),
            route.on_failure,
        )
    });
    replace(&mut unclaimed, &mut new, traffic);
    kept.append(&mut unclaimed);

    // A broken entry rejects only what no kept route stands for, and what it rejected before.
    let kept_ids: HashSet<_> = kept.iter().map(|route| &route.id).collect();
    let held = &destinations(&kept) - &destinations(&was_rejecting);
    let mut rejects: Vec<Route> = broken
        .iter()
        .filter(|entry| !entry.is_passthrough && !kept_ids.contains(&entry.route.id))
        .map(|entry| rejecting(without_catch_alls(entry)))
        .collect();
    remove_matches(&mut rejects, &held);

    // A route goes on rejecting while its text cannot be read.
    let mut stale: Vec<Route> = was_rejecting
        .into_iter()
        .filter(|route| match named.get(&route.id) {
            Some(entry) => entry.route.matches.is_empty() && !entry.is_passthrough,
            None => incomplete.covers(&route.place),
        })
        .cloned()
        .collect();
    let valid_ids: HashSet<_> = routes.iter().map(|route| &route.id).collect();
    stale.retain(|route| !valid_ids.contains(&route.id));
    remove_matches(&mut stale, &destinations(&new));
    yield_to(&mut stale, &rejects);
    stale.append(&mut rejects);

    let kept = kept.into_iter().map(|route| {
        let written = named.get(&route.id).map_or(route, |entry| &entry.route);
        Route {
            standing: Standing::LastGood,
            place: written.place.clone(),
            ..route.clone()
        }
    });
    routes.extend(Vec::from_iter(kept));
    yield_to(&mut stale, routes.iter().filter(|it| it.except.is_empty()));
    routes.append(&mut stale);
    routes
}

/// A typo in whom a catch-all is for must not cut every pod off.
fn without_catch_alls(entry: &RouteEntry) -> Route {
    let is_catch_all = |it: &Destination| {
        it.wildcard_base() == Some("") || it.cidr().is_some_and(|it| it.prefix_len() < 8)
    };
    let mut route = entry.route.clone();
    route
        .matches
        .retain(|it| !(entry.has_unknown_scope && is_catch_all(it)));
    route
}

/// The file, ConfigMap or Service. One edit can move a route between a ConfigMap's keys.
fn object(place: &Place) -> (&str, Option<&String>) {
    (owner(place), place.service.as_ref())
}

fn traffic(route: &Route) -> impl Eq + Hash {
    let scope = (&route.ports, &route.from, &route.nodes);
    (owner(&route.place), &route.matches, scope, route.mode)
}

/// Removes from both lists the routes with equal keys, one for one.
fn replace<'a, K: Eq + Hash>(
    previous: &mut Vec<&'a Route>,
    new: &mut Vec<&'a Route>,
    key: impl Fn(&'a Route) -> K,
) {
    let mut waiting: HashMap<K, Vec<usize>> = HashMap::new();
    for (index, route) in new.iter().enumerate() {
        waiting.entry(key(route)).or_default().push(index);
    }
    previous.retain(|route| waiting.get_mut(&key(route)).and_then(Vec::pop).is_none());
    *new = waiting.values().flatten().map(|it| new[*it]).collect();
}

fn destinations<'a>(routes: &[&'a Route]) -> HashSet<(&'a str, &'a Destination)> {
    let of = |route: &&'a Route| route.matches.iter().map(|it| (owner(&route.place), it));
    routes.iter().flat_map(of).collect()
}

fn remove_matches(routes: &mut [Route], unwanted: &HashSet<(&str, &Destination)>) {
    for Route { matches, place, .. } in routes {
        matches.retain(|it| !unwanted.contains(&(owner(place), it)));
    }
}

/// Takes from each of `rejects` what one of `others` lists for the same ports, senders and nodes.
/// Then drops those that have nothing left to reject.
fn yield_to<'a>(rejects: &mut Vec<Route>, others: impl IntoIterator<Item = &'a Route>) {
    let mut taken: HashMap<_, HashSet<&Destination>> = HashMap::new();
    let scope = |route: &Route| (route.ports.clone(), route.from.clone(), route.nodes.clone());
    for route in others.into_iter().filter(|it| it.mode == Mode::Enforce) {
        let listed = taken.entry(scope(route)).or_default();
        listed.extend(&route.matches);
    }
    rejects.retain_mut(|route| {
        if let Some(taken) = taken.get(&scope(route)) {
            route.matches.retain(|it| !taken.contains(it));
        }
        !route.matches.is_empty()
    });
}

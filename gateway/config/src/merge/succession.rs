//! Tells which previous route each entry is an edit of, and so what a broken entry falls back on.
//!
//! An id is not enough to go by: the edit may have broken the very field that the id comes from.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    hash::Hash,
};

use super::rejecting;
use crate::{
    Destination, Mode, Route, Standing,
    last_good::{Fallback, RouteHistory, Traffic},
    read::RouteEntry,
    source::{SourceSet, owner},
};

/// New routes that have no `name` still lack an id.
pub fn settle(
    entries: Vec<RouteEntry>,
    last_good: &RouteHistory,
    doubts: &SourceSet,
) -> RouteHistory {
    let previous = &last_good.routes;
    let is_all_clear = entries.iter().all(|entry| !entry.is_broken)
        && !previous.iter().any(|route| doubts.covers(&route.place));
    if is_all_clear {
        return RouteHistory {
            routes: entries.into_iter().map(|entry| entry.route).collect(),
            ..RouteHistory::default()
        };
    }

    let (rejecting_before, mut good_before): (Vec<&Route>, Vec<&Route>) = previous
        .iter()
        .partition(|route| route.standing == Standing::Broken);
    // Of two equal routes, a sound entry takes the current one and a broken entry the kept one.
    good_before.sort_by_key(|route| route.standing == Standing::LastGood);
    let mut pairing = Pairing {
        entries: &entries,
        previous: &good_before,
        forebears: vec![None; entries.len()],
        is_paired: vec![false; good_before.len()],
    };
    pairing.pair_by(|route| (!route.id.is_empty()).then_some(&route.id));
    pairing.pair_among(&[false], |route| Some(Traffic::of(route)));
    pairing.pair_as_before(&last_good.fallbacks);
    pairing.pair_among(&[true], |route| Some(Traffic::of(route)));
    pairing.pair_by(|route| Some((first_match(route)?, &route.ports, &route.from)));
    let kin = pairing.take_kin(&last_good.never_good);
    pairing.pair_by(|route| {
        first_match(route)
            .filter(|(_, first)| route.name.is_empty() || route.name == first.to_string())
    });
    let Pairing {
        forebears,
        is_paired,
        ..
    } = pairing;

    let vanished = good_before
        .iter()
        .zip(is_paired)
        .filter(|(route, is_paired)| !is_paired && doubts.covers(&route.place));
    let mut routes: Vec<Route> = vanished
        .map(|(route, _)| route)
        .chain(&kin)
        .map(|route| kept(route))
        .collect();
    let held_by_kin: HashSet<_> = kin.into_iter().flat_map(destinations).collect();
    let mut fallbacks = Vec::new();
    let (mut never_good, mut rejecters) = (BTreeSet::new(), Vec::new());
    for (entry, forebear) in entries.iter().zip(&forebears) {
        if !entry.is_broken {
            routes.push(entry.route.clone());
        } else if let Some(old) = forebear {
            fallbacks.push(Fallback {
                name: entry.route.name.clone(),
                traffic: Traffic::of(&entry.route),
                route_id: old.id.clone(),
            });
            routes.push(Route {
                place: entry.route.place.clone(),
                ..kept(old)
            });
        } else if last_good.never_good.contains(&Traffic::of(&entry.route))
            || !destinations(&entry.route).any(|each| held_by_kin.contains(&each))
        {
            never_good.insert(Traffic::of(&entry.route));
            if !entry.is_hands_off {
                rejecters.push(rejecting(entry.route.clone()));
            }
        }
    }
    yield_to_working(&mut rejecters, &routes);
    let mut stale = rejecting_before.into_iter().cloned().collect();
    yield_to_working(&mut stale, &routes);
    keep_unaccounted_for(&mut stale, &entries, &forebears, doubts);
    routes.extend(stale.into_iter().chain(rejecters));
    RouteHistory {
        routes,
        never_good,
        fallbacks,
    }
}

/// Of the routes that were rejecting, keeps those whose text can no longer be made out.
fn keep_unaccounted_for(
    before: &mut Vec<Route>,
    entries: &[RouteEntry],
    forebears: &[Option<&Route>],
    doubts: &SourceSet,
) {
    let mut is_replaced_by_id = HashMap::new();
    let mut restated: HashMap<_, HashSet<_>> = HashMap::new();
    let mut mended = HashSet::new();
    for (entry, forebear) in entries.iter().zip(forebears) {
        let route = &entry.route;
        is_replaced_by_id.insert(
            &route.id,
            !route.matches.is_empty() || entry.is_hands_off || forebear.is_some(),
        );
        if entry.is_broken {
            restated
                .entry((&route.ports, &route.from, &route.nodes))
                .or_default()
                .extend(destinations(route));
        } else if forebear.is_none() {
            mended.extend(first_match(route));
        }
    }
    let is_restated = |route: &Route| {
        let again = restated.get(&(&route.ports, &route.from, &route.nodes));
        again.is_some_and(|again| destinations(route).all(|each| again.contains(&each)))
    };
    before.retain(|route| match is_replaced_by_id.get(&route.id) {
        Some(is_replaced) => !is_replaced,
        None => {
            doubts.covers(&route.place)
                && !is_restated(route)
                && !first_match(route).is_some_and(|first| mended.contains(&first))
        }
    });
}

struct Pairing<'e, 'p> {
    entries: &'e [RouteEntry],
    previous: &'e [&'p Route],
    /// For each entry.
    forebears: Vec<Option<&'p Route>>,
    /// For each previous route.
    is_paired: Vec<bool>,
}

impl<'e, 'p: 'e> Pairing<'e, 'p> {
    /// Pairs what is still single and has equal keys. Sound entries choose first.
    fn pair_by<K: Eq + Hash>(&mut self, key: impl Fn(&'e Route) -> Option<K>) {
        self.pair_among(&[false, true], key);
    }

    /// As `pair_by`, for the entries whose `is_broken` is in `turns`.
    fn pair_among<K: Eq + Hash>(&mut self, turns: &[bool], key: impl Fn(&'e Route) -> Option<K>) {
        let mut singles: HashMap<K, Vec<usize>> = HashMap::new();
        for (index, route) in self.previous.iter().enumerate().rev() {
            if !self.is_paired[index]
                && let Some(key) = key(route)
            {
                singles.entry(key).or_default().push(index);
            }
        }
        for &is_broken in turns {
            for (entry, forebear) in self.entries.iter().zip(&mut self.forebears) {
                if entry.is_broken == is_broken
                    && forebear.is_none()
                    && let Some(index) =
                        key(&entry.route).and_then(|key| singles.get_mut(&key)?.pop())
                {
                    self.is_paired[index] = true;
                    *forebear = Some(self.previous[index]);
                }
            }
        }
    }

    /// Gives each entry that is still broken in the same way the route that it had.
    fn pair_as_before(&mut self, fallbacks: &[Fallback]) {
        let routes = self.previous.iter().enumerate();
        let indexes: HashMap<_, _> = routes.map(|(index, route)| (&route.id, index)).collect();
        let mut singles: HashMap<_, Vec<usize>> = HashMap::new();
        for Fallback {
            name,
            traffic,
            route_id,
        } in fallbacks.iter().rev()
        {
            let index = indexes
                .get(route_id)
                .filter(|index| !self.is_paired[**index]);
            singles
                .entry((name, traffic.clone()))
                .or_default()
                .extend(index);
        }
        for (entry, forebear) in self.entries.iter().zip(&mut self.forebears) {
            if entry.is_broken
                && forebear.is_none()
                && let Some(index) = singles
                    .get_mut(&(&entry.route.name, Traffic::of(&entry.route)))
                    .and_then(Vec::pop)
            {
                self.is_paired[index] = true;
                *forebear = Some(self.previous[index]);
            }
        }
    }

    /// The vanished routes that share a destination with a newly broken entry that is still single.
    /// It may be an edit of any of them.
    fn take_kin(&mut self, never_good: &BTreeSet<Traffic>) -> Vec<&'p Route> {
        let entries = self.entries.iter().zip(&self.forebears);
        let wanted: HashSet<_> = entries
            .filter(|(entry, forebear)| entry.is_broken && forebear.is_none())
            .filter(|(entry, _)| !never_good.contains(&Traffic::of(&entry.route)))
            .flat_map(|(entry, _)| destinations(&entry.route))
            .collect();
        let mut kin = Vec::new();
        for (route, is_paired) in self.previous.iter().zip(&mut self.is_paired) {
            if !*is_paired && destinations(route).any(|each| wanted.contains(&each)) {
                *is_paired = true;
                kin.push(*route);
            }
        }
        kin
    }
}

/// Takes from each rejecting route the matches that a working route lists for the same ports,
/// senders and nodes, with no exception. Then drops those that have nothing to reject.
fn yield_to_working(rejecters: &mut Vec<Route>, working: &[Route]) {
    let mut carried: HashMap<_, HashSet<&Destination>> = HashMap::new();
    let scope = |route: &Route| (route.ports.clone(), route.from.clone(), route.nodes.clone());
    let takes_all = |route: &&Route| route.mode == Mode::Enforce && route.except.is_empty();
    for route in working.iter().filter(takes_all) {
        carried
            .entry(scope(route))
            .or_default()
            .extend(&route.matches);
    }
    rejecters.retain_mut(|route| {
        if let Some(taken) = carried.get(&scope(route)) {
            route
                .matches
                .retain(|destination| !taken.contains(destination));
        }
        !route.matches.is_empty()
    });
}

fn kept(route: &Route) -> Route {
    Route {
        standing: Standing::LastGood,
        ..route.clone()
    }
}

fn destinations(route: &Route) -> impl Iterator<Item = (&str, &Destination)> {
    let owner = owner(&route.place);
    route
        .matches
        .iter()
        .map(move |destination| (owner, destination))
}

fn first_match(route: &Route) -> Option<(&str, &Destination)> {
    destinations(route).next()
}

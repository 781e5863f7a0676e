//! Tells which previous route each entry is an edit of, and so what a broken entry falls back on.
//!
//! An id is not enough to go by: the edit may have broken the very field that the id comes from.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
};

use super::rejecting;
use crate::config::{
    Destination, Route, Standing,
    read::RouteEntry,
    source::{SourceSet, owner},
};

/// The routes to keep. New ones that have no `name` still lack an id.
pub fn settle(entries: Vec<RouteEntry>, previous: &[Route], doubts: &SourceSet) -> Vec<Route> {
    let is_all_clear = entries.iter().all(|entry| !entry.is_broken)
        && !previous.iter().any(|route| doubts.covers(&route.place));
    if is_all_clear {
        return entries.into_iter().map(|entry| entry.route).collect();
    }

    let mut pairing = Pairing {
        entries: &entries,
        previous,
        forebears: vec![None; entries.len()],
        is_paired: vec![false; previous.len()],
    };
    pairing.pair_by(|route| (!route.id.is_empty()).then_some(&route.id));
    pairing.pair_by(|route| {
        Some((
            owner(&route.place),
            &route.matches,
            &route.ports,
            &route.from,
        ))
    });
    pairing.pair_by(|route| Some((first_match(route)?, &route.ports, &route.from)));
    let kin = pairing.take_kin();
    pairing.pair_by(|route| {
        first_match(route)
            .filter(|(_, first)| route.name.is_empty() || route.name == first.to_string())
    });
    let Pairing {
        forebears,
        is_paired,
        ..
    } = pairing;

    let vanished = previous
        .iter()
        .zip(is_paired)
        .filter(|(route, is_paired)| !is_paired && doubts.covers(&route.place));
    let mut routes: Vec<Route> = vanished
        .map(|(route, _)| route)
        .chain(kin.iter().copied())
        .map(kept)
        .collect();
    let held_by_kin: HashSet<_> = kin.into_iter().flat_map(destinations).collect();
    let mut never_good = Vec::new();
    for (entry, forebear) in entries.into_iter().zip(forebears) {
        let can_reject = !entry.route.matches.is_empty();
        match forebear {
            _ if !entry.is_broken => routes.push(entry.route),
            Some(old)
                if old.standing != Standing::Broken || !(can_reject || entry.is_hands_off) =>
            {
                routes.push(Route {
                    place: entry.route.place,
                    ..kept(old)
                });
            }
            None if destinations(&entry.route).any(|each| held_by_kin.contains(&each)) => {}
            _ if can_reject && !entry.is_hands_off => never_good.push(rejecting(entry.route)),
            _ => {}
        }
    }
    yield_to_working(&mut never_good, &routes);
    routes.extend(never_good);
    routes
}

struct Pairing<'e, 'p> {
    entries: &'e [RouteEntry],
    previous: &'p [Route],
    /// For each entry.
    forebears: Vec<Option<&'p Route>>,
    /// For each previous route.
    is_paired: Vec<bool>,
}

impl<'e, 'p: 'e> Pairing<'e, 'p> {
    /// Pairs what is still single and has equal keys. Sound entries choose first.
    fn pair_by<K: Eq + Hash>(&mut self, key: impl Fn(&'e Route) -> Option<K>) {
        let mut singles: HashMap<K, Vec<usize>> = HashMap::new();
        for (index, route) in self.previous.iter().enumerate().rev() {
            if !self.is_paired[index]
                && let Some(key) = key(route)
            {
                singles.entry(key).or_default().push(index);
            }
        }
        for is_broken in [false, true] {
            for (entry, forebear) in self.entries.iter().zip(&mut self.forebears) {
                if entry.is_broken == is_broken
                    && forebear.is_none()
                    && let Some(index) =
                        key(&entry.route).and_then(|key| singles.get_mut(&key)?.pop())
                {
                    self.is_paired[index] = true;
                    *forebear = Some(&self.previous[index]);
                }
            }
        }
    }

    /// The vanished good routes that share a destination with a broken entry that is still single.
    /// It may be an edit of any of them.
    fn take_kin(&mut self) -> Vec<&'p Route> {
        let entries = self.entries.iter().zip(&self.forebears);
        let wanted: HashSet<_> = entries
            .filter(|(entry, forebear)| entry.is_broken && forebear.is_none())
            .flat_map(|(entry, _)| destinations(&entry.route))
            .collect();
        let mut kin = Vec::new();
        for (route, is_paired) in self.previous.iter().zip(&mut self.is_paired) {
            if !*is_paired
                && route.standing != Standing::Broken
                && destinations(route).any(|each| wanted.contains(&each))
            {
                *is_paired = true;
                kin.push(route);
            }
        }
        kin
    }
}

/// A broken copy of a working route must not tie with it, and perhaps win.
fn yield_to_working(never_good: &mut Vec<Route>, others: &[Route]) {
    let mut working: HashMap<_, HashSet<&Destination>> = HashMap::new();
    for route in others
        .iter()
        .filter(|route| route.standing != Standing::Broken)
    {
        working
            .entry((route.ports.clone(), route.from.clone()))
            .or_default()
            .extend(&route.matches);
    }
    never_good.retain_mut(|route| {
        if let Some(taken) = working.get(&(route.ports.clone(), route.from.clone())) {
            route
                .matches
                .retain(|destination| !taken.contains(destination));
        }
        !route.matches.is_empty()
    });
}

fn kept(route: &Route) -> Route {
    let mut route = route.clone();
    if route.standing == Standing::Current {
        route.standing = Standing::LastGood;
    }
    route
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

//! Which routes list each destination.

use std::{cmp::Reverse, hash::BuildHasher};

use foldhash::{HashMap, fast::RandomState};

use crate::{Destination, Mode, Route, matching::Rank};

/// The numbers are places among the routes. Those that only observe are left out.
pub struct Listings<'a> {
    hasher: RandomState,
    /// By the destination's hash, then the strongest first. Sorting is faster than a map of this size.
    all: Vec<(u64, &'a Destination, usize)>,
    /// The few that several routes list.
    contested: HashMap<&'a Destination, Vec<usize>>,
}

impl<'a> Listings<'a> {
    pub fn new(routes: &[&'a Route]) -> Self {
        let hasher = RandomState::default();
        let mut all = Vec::with_capacity(routes.iter().map(|it| it.matches.len()).sum());
        for (index, route) in routes
            .iter()
            .enumerate()
            .filter(|it| it.1.mode == Mode::Enforce)
        {
            all.extend(
                route
                    .matches
                    .iter()
                    .map(|it| (hasher.hash_one(it), it, index)),
            );
        }
        all.sort_unstable_by_key(|(hash, ..)| *hash);
        let mut contested: HashMap<_, Vec<usize>> = HashMap::default();
        for alike in all
            .chunk_by_mut(|a, b| a.0 == b.0)
            .filter(|it| it.len() > 1)
        {
            alike.sort_by_key(|&(_, it, index)| (Reverse(Rank::of(routes[index], it)), index));
            for &(_, destination, index) in &*alike {
                contested.entry(destination).or_default().push(index);
            }
        }
        Self {
            hasher,
            all,
            contested,
        }
    }

    /// The strongest first.
    pub fn of(&self, destination: Destination) -> impl Iterator<Item = usize> {
        let hash = self.hasher.hash_one(&destination);
        let alike = self.all[self.all.partition_point(|it| it.0 < hash)..].iter();
        (alike.take_while(move |it| it.0 == hash))
            .filter(move |it| *it.1 == destination)
            .map(|it| it.2)
    }

    /// Those that are stronger than the route at `index`, which lists `destination` too.
    pub fn above(&self, index: usize, destination: &Destination) -> impl Iterator<Item = usize> {
        let listing = self.contested.get(destination).into_iter().flatten();
        listing.copied().take_while(move |other| *other != index)
    }
}

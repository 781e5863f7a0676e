//! Which routes list each destination.

use std::cmp::Reverse;

use foldhash::HashMap;

use crate::{Destination, Mode, Route, matching::Rank};

/// The routes' indexes, the strongest first. Those that only observe are left out.
pub struct Listings<'a>(HashMap<&'a Destination, Vec<usize>>);

impl<'a> Listings<'a> {
    pub fn new(routes: &[&'a Route]) -> Self {
        let mut listings: HashMap<_, Vec<usize>> = HashMap::default();
        let indexed = routes.iter().enumerate();
        for (index, route) in indexed.filter(|(_, route)| route.mode == Mode::Enforce) {
            for destination in &route.matches {
                listings.entry(destination).or_default().push(index);
            }
        }
        for (destination, indexes) in &mut listings {
            indexes.sort_by_key(|index| Reverse(Rank::of(routes[*index], destination)));
        }
        Self(listings)
    }

    pub fn of(&self, destination: &Destination) -> &[usize] {
        self.0.get(destination).map_or(&[], Vec::as_slice)
    }
}

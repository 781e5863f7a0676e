//! Warnings about a team's routes, which rank below all of the administrator's.

use std::iter::successors;

use super::{conflicts::Conflicts, lint_route, names::enclosing, protected, working};
use crate::{Config, Destination, Route, ranges::Ranges, report::Report};

pub struct UpperTier<'a> {
    conflicts: Conflicts<'a>,
    protected: Ranges,
}

impl<'a> UpperTier<'a> {
    pub fn new(administrator: &'a Config) -> Self {
        Self {
            conflicts: Conflicts::new(&working(&administrator.routes)),
            protected: protected(administrator),
        }
    }

    /// `routes` are those of one namespace, sorted by id.
    pub fn check_team(&self, routes: &[Route], report: &mut Report) {
        let routes = working(routes);
        let mut conflicts = Conflicts::new(&routes);
        for (index, route) in routes.iter().enumerate() {
            lint_route(route, &self.protected, report, |destination, report| {
                self.why_lost(route, destination)
                    .or_else(|| conflicts.why_lost(index, destination, report))
            });
        }
    }

    fn why_lost(&self, route: &Route, destination: &Destination) -> Option<String> {
        let wider = successors(destination.cidr(), |net| net.supernet()).skip(1);
        // The bare `*` leaves the cluster's own names alone.
        let wildcards = enclosing(destination)
            .filter(|base| !base.is_empty() || route.place.service.is_none())
            .map(|base| Destination::Wildcard(base.to_owned()));
        let claims = [destination.clone()]
            .into_iter()
            .chain(wider.map(Destination::Cidr))
            .chain(wildcards);
        let winner = self.conflicts.always_taking(route, destination, claims)?;
        Some(format!(
            "always goes to the administrator's route `{}`",
            winner.id
        ))
    }
}

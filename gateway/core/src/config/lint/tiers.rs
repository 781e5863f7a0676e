//! Warnings about a team's routes, which rank below all of the operator's.

use std::iter::successors;

use super::{cidr, lint_route, names::enclosing, protected, rivals::Rivals, working};
use crate::config::{Config, Destination, Route, ranges::Ranges, report::Report};

pub struct UpperTier<'a> {
    rivals: Rivals<'a>,
    protected: Ranges,
}

impl<'a> UpperTier<'a> {
    pub fn new(operator: &'a Config) -> Self {
        Self {
            rivals: Rivals::new(&working(&operator.routes)),
            protected: protected(operator),
        }
    }

    /// `routes` are those of one namespace, sorted by id.
    pub fn check_team(&self, routes: &[Route], report: &mut Report) {
        let routes = working(routes);
        let mut rivals = Rivals::new(&routes);
        for (index, route) in routes.iter().enumerate() {
            lint_route(route, &self.protected, report, |destination, report| {
                self.why_lost(route, destination)
                    .or_else(|| rivals.why_lost(index, destination, report))
            });
        }
    }

    fn why_lost(&self, route: &Route, destination: &Destination) -> Option<String> {
        let wider = successors(cidr(destination), |net| net.supernet()).skip(1);
        // The bare `*` leaves the cluster's own names alone.
        let wildcards = enclosing(destination)
            .filter(|base| !base.is_empty() || route.place.service.is_none())
            .map(|base| Destination::Wildcard(base.to_owned()));
        let claims = [destination.clone()]
            .into_iter()
            .chain(wider.map(Destination::Cidr))
            .chain(wildcards);
        let winner = self.rivals.always_taking(route, destination, claims)?;
        Some(format!(
            "always goes to the operator's route `{}`",
            winner.id
        ))
    }
}

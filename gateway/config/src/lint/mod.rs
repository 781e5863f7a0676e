//! Warnings about routes that are valid, but probably not what was meant.

mod conflicts;
mod exits;
mod listings;
mod names;
mod scope;
mod tiers;

use conflicts::Conflicts;
use ipnet::IpNet;
use names::NameSet;
pub use tiers::UpperTier;

use crate::{Config, Destination, Route, Standing, Via, matching, ranges::Ranges, report::Report};

/// The blocks that clusters take their addresses from, each with the longest prefix that counts as
/// wide in it.
const PRIVATE: [(&str, u8); 5] = [
    ("10.0.0.0/8", 12),
    ("100.64.0.0/10", 12),
    ("172.16.0.0/12", 12),
    ("192.168.0.0/16", 16),
    ("fc00::/7", 16),
];

/// Of the administrator's exits and routes.
pub fn check(config: &Config, report: &mut Report) {
    exits::check_shared_keys(config, report);
    let mut routes = working(&config.routes);
    routes.retain(|route| route.team.is_none());
    let protected = protected(config);
    let private: Vec<(IpNet, u8)> = PRIVATE
        .into_iter()
        .filter_map(|(block, longest)| Some((block.parse().ok()?, longest)))
        .collect();
    let mut conflicts = Conflicts::new(&routes);
    for (index, route) in routes.iter().enumerate() {
        lint_route(route, &protected, report, |destination, report| {
            conflicts.why_lost(index, destination, report)
        });
        if config.cluster.is_empty() {
            wide_match(route, &private, report);
        }
    }
}

fn working(routes: &[Route]) -> Vec<&Route> {
    routes
        .iter()
        .filter(|route| route.standing != Standing::Broken)
        .collect()
}

fn protected(config: &Config) -> Ranges {
    matching::reserved()
        .chain(config.cluster.iter().copied())
        .collect()
}

/// `why_lost` tells why other routes always take a destination from this one.
fn lint_route(
    route: &Route,
    protected: &Ranges,
    report: &mut Report,
    why_lost: impl FnMut(&Destination, &mut Report) -> Option<String>,
) {
    stray_exceptions(route, report);
    names::check(route, report);
    exits::check_route(route, report);
    let selectors = [
        ("labels", &route.from.labels),
        ("namespaceSelector", &route.from.namespace_selector),
        ("nodes", &route.nodes),
    ];
    if let Some((field, selector)) = selectors.iter().find(|(_, each)| !each.overlaps(each)) {
        let message = diagnostic!(
            IMPOSSIBLE_SELECTOR: "route `{}`: nothing can match `{field}: {selector}`, since all \
             its parts must hold", route.id;
            "for one of several values, write `key in (a,b)`"
        );
        report.warning(route.place.clone(), message);
    } else {
        lost_matches(route, protected, report, why_lost);
    }
}

fn lost_matches(
    route: &Route,
    protected: &Ranges,
    report: &mut Report,
    mut why_lost: impl FnMut(&Destination, &mut Report) -> Option<String>,
) {
    let mut lost = Vec::new();
    for destination in &route.matches {
        let why = if destination.cidr().is_some_and(|net| protected.cover(net)) {
            Some("is inside `cluster` or a reserved range, which byway never captures".to_owned())
        } else {
            why_lost(destination, report)
        };
        lost.extend(why.map(|why| format!("`{destination}` {why}")));
    }
    let id = &route.id;
    if let Some(first) = lost.first()
        && lost.len() == route.matches.len()
    {
        let why = diagnostic!(
            INEFFECTIVE_MATCH: "route `{id}` can never win: {first}"; "change or remove the route"
        );
        report.warning(route.place.clone(), why);
    } else {
        for why in lost {
            let why = diagnostic!(
                INEFFECTIVE_MATCH: "route `{id}`: {why}"; "remove it from `match`"
            );
            report.warning(route.place.clone(), why);
        }
    }
}

/// A name may stand for any address, so only like is compared with like.
fn stray_exceptions(route: &Route, report: &mut Report) {
    if route.except.is_empty() {
        return;
    }
    let ranges: Ranges = route.matches.iter().filter_map(Destination::cidr).collect();
    let names = NameSet::of(&route.matches);
    let has_range = route.matches.iter().any(|each| each.cidr().is_some());
    for exception in &route.except {
        let is_stray = match exception {
            Destination::Cidr(net) => names.is_empty() && !ranges.overlap(*net),
            Destination::Name(_) | Destination::Wildcard(_) => {
                !has_range && !names.overlaps(exception)
            }
        };
        if is_stray {
            let message = diagnostic!(
                INEFFECTIVE_EXCEPT: "route `{}`: `{exception}` in `except` is outside every `match`",
                route.id;
                "correct or remove it"
            );
            report.warning(route.place.clone(), message);
        }
    }
}

fn wide_match(route: &Route, private: &[(IpNet, u8)], report: &mut Report) {
    let is_wide = |net: &IpNet| {
        private.iter().any(|(block, longest)| {
            net.prefix_len() <= *longest && (block.contains(net) || net.contains(block))
        })
    };
    if route.via != Via::Direct
        && let Some(net) = route
            .matches
            .iter()
            .filter_map(Destination::cidr)
            .find(is_wide)
    {
        let message = diagnostic!(
            WIDE_MATCH: "route `{}`: `{net}` is wide enough to take in the cluster's own traffic",
            route.id;
            "list the pod, Service and node ranges under `cluster`"
        );
        report.warning(route.place.clone(), message);
    }
}

//! From the entries of all sources, and the last good ones, to what is in force.

mod cluster;
mod exits;
mod ids;
mod references;
mod succession;

use std::collections::BTreeMap;

use super::{
    Config, Exit, LastGood, OnFailure, Route, Standing, Via, read::Written, report::Report,
};

pub fn merge(written: Written, previous: &LastGood, report: &mut Report) -> (Config, LastGood) {
    let cluster_by_source = cluster::merge(&written, previous, report);
    let cluster = cluster::all_ranges(&cluster_by_source);
    let mut exits = exits::merge(&written, previous, report);

    let mut entries = written.routes;
    references::check_names(&mut entries, &previous.routes, report);
    references::check_exits(&mut entries, &written.exits, &exits, report);
    references::check_targets(&mut entries, &cluster, report);
    let named_ids = entries.iter().map(|entry| entry.route.id.clone()).collect();
    let (mut routes, never_good) = succession::settle(entries, previous, &written.doubts);
    ids::assign(&mut routes, named_ids);
    routes.sort_by(|a, b| a.id.cmp(&b.id));
    exits::keep_for(&routes, &mut exits, &written.present, previous, report);

    let config = Config {
        routes: routes
            .iter()
            .map(|route| in_force(route, &exits, report))
            .collect(),
        exits: exits.clone(),
        cluster,
    };
    let last_good = LastGood {
        cluster: cluster_by_source,
        exits,
        routes,
        never_good,
    };
    (config, last_good)
}

/// A last good version may have outlived its exits.
fn in_force(route: &Route, exits: &BTreeMap<String, Exit>, report: &mut Report) -> Route {
    let mut route = route.clone();
    if let Via::Exits(names) = &mut route.via {
        names.retain(|name| exits.contains_key(name));
        if names.is_empty() {
            route = rejecting(route);
        }
    }
    let outcome = match route.standing {
        Standing::Current => return route,
        Standing::LastGood => "keeps its last good version",
        Standing::Broken => "has no working version, so what it matches is rejected",
    };
    let message = format!("route `{}` {outcome} until the errors are fixed", route.id);
    report.warning(route.place.clone(), message);
    route
}

fn rejecting(route: Route) -> Route {
    Route {
        to: None,
        via: Via::Exits(Vec::new()),
        on_failure: OnFailure::Reject,
        standing: Standing::Broken,
        ..route
    }
}

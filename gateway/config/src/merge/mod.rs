//! From the entries of all sources, and the last good ones, to what is in force.

mod cluster;
mod exits;
mod ids;
mod last_known_good;
mod references;

use std::{collections::BTreeMap, mem::take};

use ipnet::IpNet;
pub use references::check_real_addresses;

use crate::{
    Config, Exit, LastGood, Mode, OnFailure, Route, Standing, Via,
    last_good::RouteHistory,
    read::{RouteEntry, Written},
    report::Report,
    source::SourceSet,
};

/// The administrator's configuration. Takes the routes out of `written`.
pub fn merge(
    written: &mut Written,
    previous: &LastGood,
    report: &mut Report,
) -> (Config, LastGood) {
    let cluster_by_source = cluster::merge(written, previous, report);
    let cluster = cluster::all_ranges(&cluster_by_source);
    let mut exits = exits::merge(written, previous, report);

    let mut entries = take(&mut written.routes);
    references::check_exits(&mut entries, &written.exits, &exits, report);
    check_real_addresses(&entries, |name| exits.get(name), report);
    let history = routes(
        entries,
        &written.incomplete,
        &cluster,
        &previous.history,
        report,
    );
    exits::keep_for(
        &history.routes,
        &mut exits,
        &written.present,
        previous,
        report,
    );

    let config = Config {
        routes: history
            .routes
            .iter()
            .filter_map(|route| in_force(route, &exits))
            .inspect(|route| report_standing(route, report))
            .collect(),
        exits: exits.clone(),
        cluster,
    };
    let last_good = LastGood {
        cluster: cluster_by_source,
        exits,
        history,
        teams: BTreeMap::new(),
    };
    (config, last_good)
}

/// The routes of the administrator or of one team, sorted by id. Their exits are checked already.
pub fn routes(
    mut entries: Vec<RouteEntry>,
    incomplete: &SourceSet,
    cluster: &[IpNet],
    previous: &RouteHistory,
    report: &mut Report,
) -> RouteHistory {
    references::check_names(&mut entries, &previous.routes, report);
    references::check_targets(&mut entries, cluster, report);
    let named_ids = entries.iter().map(|entry| entry.route.id.clone()).collect();
    let mut routes = last_known_good::apply(entries, &previous.routes, incomplete);
    ids::assign(&mut routes, named_ids);
    routes.sort_by(|a, b| a.id.cmp(&b.id));
    RouteHistory { routes }
}

/// A last good version may have outlived its exits.
fn in_force(route: &Route, exits: &BTreeMap<String, Exit>) -> Option<Route> {
    let mut route = route.clone();
    if let Via::Exits(names) = &mut route.via {
        names.retain(|name| exits.contains_key(name));
        if names.is_empty() {
            return (route.mode == Mode::Enforce).then(|| rejecting(route));
        }
    }
    Some(route.with_exits(|name| exits.get(name)))
}

pub fn report_standing(route: &Route, report: &mut Report) {
    let id = &route.id;
    let message = match route.standing {
        Standing::Current => return,
        Standing::LastGood => diagnostic!(
            LAST_KNOWN_GOOD: "route `{id}` keeps its last good version until the errors are fixed"
        ),
        Standing::Broken => diagnostic!(
            ROUTE_REJECTS: "route `{id}` has no working version, so what it matches is rejected \
             until the errors are fixed"
        ),
    };
    report.warning(route.place.clone(), message);
}

pub fn rejecting(route: Route) -> Route {
    Route {
        to: None,
        via: Via::Exits(Vec::new()),
        on_failure: OnFailure::Reject,
        standing: Standing::Broken,
        ..route
    }
}

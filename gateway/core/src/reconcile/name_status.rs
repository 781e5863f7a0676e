//! What is wrong with routing by name.

use std::{collections::BTreeSet, time::Duration};

use byway_config::{Destination, Host, Route, matching::split_key, problem::Problem};

use super::{Reconciler, codes::*};
use crate::{
    codes::warning,
    names::{MAX_LEARNED, MAX_LEARNED_PER_POD},
};

/// How long a refusal stays in the report.
const RECENT: Duration = Duration::from_secs(600);
const SHARED_ADDRESSES_SEARCHED: usize = 256;

pub fn of_routes(state: &Reconciler) -> Vec<Problem> {
    let (names, leases) = (&state.naming.names, &state.naming.leases);
    let routes = &state.configuration.routes;
    let mut problems = names.problems(routes);
    problems.extend(collisions(state));
    for route in routes.iter() {
        let mut warn = |code, message: &str, fix: &str| {
            let message = format!("route `{}`: {message}", route.name);
            problems.push(Problem::warning(code, route.place.clone(), message).with_fix(fix));
        };
        let mut spelt_out = route.matches.iter().filter_map(Destination::exact_name);
        if route.is_virtual()
            && let Some(name) = spelt_out.find(|name| !leases.has_every_family(name))
        {
            let message = format!("no virtual IP is free for {name}");
            let fix = "give a larger --virtual-pool, outside the cluster's ranges";
            warn(VIRTUAL_POOL_FULL, &message, fix);
        }
        // The agent resolves an exact name by itself, and the node's resolver tells the same.
        let needs_answers = route.matches.iter().any(|it| it.wildcard_base().is_some())
            || (route.matches_names() && !route.may_leave_answer_to_server());
        if !state.naming.scope.answers_host && route.from.host != Host::No && needs_answers {
            let message = "the node's own lookups are not answered, since the agent's resolver is on the node";
            let fix = "give another with --resolver";
            warn(HOST_LOOKUPS_UNANSWERED, message, fix);
        }
    }
    problems
}

/// For each two differently routed routes whose names share an address.
fn collisions(state: &Reconciler) -> Vec<Problem> {
    let (labels, names) = (&state.planning.plan.labels, &state.naming.names);
    let index = state.configuration.index(&state.naming.scope);
    let differ =
        |a: &Route, b: &Route| (&a.via, &a.to) != (&b.via, &b.to) && a.may_share_traffic_with(b);
    let (mut reported, mut problems) = (BTreeSet::new(), Vec::new());
    // The plan's numbers for routes hold only while it is current.
    let shared = labels.shared().filter(|_| state.planning.is_current);
    for address in shared.take(SHARED_ADDRESSES_SEARCHED) {
        let is_told = |key: &str| {
            names
                .get(key)
                .is_some_and(|it| it.current.contains(&address))
        };
        let tellers = labels.tellers(address).filter(|(_, key)| is_told(key));
        let mut tellers =
            Vec::from_iter(tellers.map(|(route, key)| (split_key(key).0, index.routes[route])));
        tellers.sort_by_key(|(name, _)| *name);
        for (position, (name, route)) in tellers.iter().enumerate() {
            for (other_name, other) in &tellers[position + 1..] {
                if route.id != other.id
                    && differ(route, other)
                    && reported.insert((&route.id, &other.id))
                {
                    let message = format!(
                        "{name} of route `{}` and {other_name} of route `{}` share the address {address}, \
                         so one route takes both",
                        route.id, other.id
                    );
                    let problem = Problem::warning(SHARED_ADDRESS, route.place.clone(), message);
                    problems.push(problem.with_fix("set `address: virtual` on them"));
                }
            }
        }
    }
    problems
}

pub fn limits(state: &Reconciler, now: Duration) -> Vec<Problem> {
    let (naming, names, mut problems) = (&state.naming, &state.naming.names, Vec::new());
    let is_recent = |(_, at): &&(String, Duration)| now < *at + RECENT;
    if let Some((name, _)) = naming.last_refusal.as_ref().filter(is_recent) {
        let message = format!(
            "no virtual IP was free for {} queries, last for {name}: the pool, or the share of one pod or team, is used up",
            naming.virtual_ip_refusals
        );
        let fix = "give a larger --virtual-pool, or narrow the route's wildcard; an address is free a day after its last use";
        problems.push(warning(VIRTUAL_POOL_FULL, message).with_fix(fix));
    }
    if let Some((key, _)) = names.last_refused().filter(is_recent) {
        let message = format!(
            "there is no room for more addresses of {}, so pods are told only those that it had",
            split_key(key).0
        );
        let fix = "route it by CIDR or with `address: virtual`, or shorten --name-grace";
        problems.push(warning(ADDRESS_QUOTA, message).with_fix(fix));
    }
    let lacks_hooks = state
        .kernel
        .hooks
        .as_ref()
        .is_some_and(|it| !it.ingress_only.is_empty());
    if lacks_hooks
        && state.planning.answers_names
        && naming.resolvers.has_node_cache(&state.endpoints.network)
    {
        let message = "an alias of a routed name goes direct if the node's DNS cache answers it, since Calico's pods have no hook for packets towards them on this kernel";
        let fix = "add the aliases to the routes' `match`, or use Linux 6.6 or later";
        problems.push(warning(ALIASES_UNSEEN, message).with_fix(fix));
    }
    let owners = &state.endpoints.owners;
    let pod_of = |asker| owners.iter().find(|(_, owner)| owner.generation == asker);
    if let Some((address, _)) = names.over_quota().find_map(pod_of) {
        let message = format!(
            "the pod at {address} gets SERVFAIL for new names under wildcards: \
             the limit is {MAX_LEARNED_PER_POD} names for a pod, and {MAX_LEARNED} in all"
        );
        problems.push(warning(NAME_QUOTA, message));
    }
    problems
}

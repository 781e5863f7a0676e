//! Names and ids for the routes that have no `name`.
//!
//! Such a route is named after its first match. Where several share one, each adds what sets it
//! apart, so that their ids do not depend on the order in which they are written.

use std::collections::{HashMap, HashSet};

use crate::{Host, LabelSelector, Mode, Route, Standing, source::owner};

/// Of the ports, and of the ranges and namespaces in `from`, that a name spells out.
const MAX_LISTED: usize = 3;

/// `taken` holds the ids that a `name` claims, whether or not its route is in force.
pub fn assign(routes: &mut [Route], mut taken: HashSet<String>) {
    taken.extend(routes.iter().map(|route| route.id.clone()));
    let is_broken = |route: &Route| route.standing == Standing::Broken;
    let mut sharers: HashMap<String, usize> = HashMap::new();
    for route in routes.iter().filter(|route| !is_broken(route)) {
        let first = first_match(route);
        if route.name.is_empty() || route.name.starts_with(&first) {
            *sharers.entry(id_of(route, &first)).or_default() += 1;
        }
    }

    let mut unnamed = Vec::from_iter(routes.iter_mut().filter(|it| it.id.is_empty()));
    // Broken routes choose last, so that they rename no other.
    unnamed.sort_by(|a, b| (is_broken(a), &a.matches).cmp(&(is_broken(b), &b.matches)));
    let mut repeats: HashMap<String, usize> = HashMap::new();
    for route in unnamed {
        let mut stem = first_match(route);
        let plain_id = id_of(route, &stem);
        let own_share = usize::from(!is_broken(route));
        if taken.contains(&plain_id) || sharers.get(&plain_id) > Some(&own_share) {
            stem.push_str(&qualifier(route));
        }
        route.name.clone_from(&stem);
        route.id = id_of(route, &stem);
        while !taken.insert(route.id.clone()) {
            let repeat = repeats.entry(id_of(route, &stem)).or_insert(1);
            *repeat += 1;
            route.name = format!("{stem}#{repeat}");
            route.id = id_of(route, &route.name);
        }
    }
}

fn id_of(route: &Route, name: &str) -> String {
    format!("{}/{name}", owner(&route.place))
}

fn first_match(route: &Route) -> String {
    let first = route.matches.first();
    first.map(ToString::to_string).unwrap_or_default()
}

/// As in `:22,443/tcp@argocd[app=web]@10.244.1.0/24+host+nodes[pool=ci]+observe`.
fn qualifier(route: &Route) -> String {
    let host = match route.from.host {
        Host::No => "",
        Host::Also => "+host",
        Host::Only => "@host",
    };
    let mode = match route.mode {
        Mode::Enforce => "",
        Mode::Observe => "+observe",
    };
    [
        &listed(':', &route.ports),
        &listed('@', &route.from.namespaces),
        &bracketed("@", &route.from.namespace_selector),
        &listed('@', &route.from.service_accounts).replace('/', ":"),
        &bracketed("", &route.from.labels),
        &listed('@', &route.from.cidrs),
        host,
        &bracketed("+nodes", &route.nodes),
        mode,
    ]
    .concat()
}

fn bracketed(prefix: &str, selector: &LabelSelector) -> String {
    if selector.is_empty() {
        return String::new();
    }
    format!("{prefix}[{selector}]")
}

fn listed<T: Ord + ToString>(prefix: char, items: &[T]) -> String {
    if items.is_empty() {
        return String::new();
    }
    let mut items: Vec<&T> = items.iter().collect();
    items.sort();
    items.truncate(MAX_LISTED);
    let words: Vec<String> = items.into_iter().map(T::to_string).collect();
    format!("{prefix}{}", words.join(","))
}

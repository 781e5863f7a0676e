//! The errors of a route that only show beside the other entries.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use ipnet::IpNet;

use crate::{
    Diagnostic, Exit, Route, Server, Standing, matching,
    ranges::Ranges,
    read::{ExitEntry, RouteEntry},
    report::Report,
    wording::closest,
};

/// Of the routes that share a name, the one that had it keeps it, or else the first.
pub fn check_names(entries: &mut [RouteEntry], previous: &[Route], report: &mut Report) {
    let mut by_id: BTreeMap<String, Vec<usize>> = BTreeMap::new();
    for (index, entry) in entries.iter().enumerate().filter(|it| it.1.is_named()) {
        by_id.entry(entry.route.id.clone()).or_default().push(index);
    }
    let working = previous.iter().filter(|it| it.standing != Standing::Broken);
    let previous: HashMap<&str, &Route> = working.map(|it| (it.id.as_str(), it)).collect();
    for (id, indexes) in by_id.iter().filter(|(_, indexes)| indexes.len() > 1) {
        let likeness = |index: &usize| {
            let RouteEntry {
                route, is_broken, ..
            } = &entries[*index];
            let old = previous.get(id.as_str())?;
            let same = [
                old.matches == route.matches,
                old.ports == route.ports,
                old.from == route.from,
                old.via == route.via,
                old.nodes == route.nodes,
                old.mode == route.mode,
            ];
            // A stray copy must not take over from a route whose edit is broken.
            Some((same == [true; 6] && !is_broken, *is_broken, same))
        };
        let Some(holder) = indexes.iter().copied().rev().max_by_key(likeness) else {
            continue;
        };
        let message = diagnostic!(
            DUPLICATE_ROUTE: "duplicate route name: `{id}` is also defined in {}",
            entries[holder].route.place;
            "rename one"
        );
        for &index in indexes.iter().filter(|index| **index != holder) {
            let entry = &mut entries[index];
            report.error(entry.route.place.clone(), message.clone());
            entry.is_broken = true;
            entry.route.id.clear();
            entry.route.name.clear();
        }
    }
}

pub fn check_exits(
    entries: &mut [RouteEntry],
    written: &[ExitEntry],
    in_force: &BTreeMap<String, Exit>,
    report: &mut Report,
) {
    let places: HashMap<_, _> = written.iter().map(|it| (&it.name, &it.place)).collect();
    let names = places.keys().copied().chain(in_force.keys());
    let defined: BTreeSet<&str> = names.map(String::as_str).collect();
    for entry in entries {
        let names = entry.route.exits().to_vec();
        let has_working_exit = names.iter().any(|name| in_force.contains_key(name));
        for name in names.iter().filter(|name| !in_force.contains_key(*name)) {
            let place = entry.via_place.clone();
            let Some(definition) = places.get(name) else {
                report.error(place, undefined(name, &defined));
                entry.is_broken = true;
                continue;
            };
            entry.is_broken |= !has_working_exit;
            let why = diagnostic!(
                BROKEN_EXIT: "exit `{name}` cannot be used"; "fix it in {definition}"
            );
            report.warning(place, why);
        }
    }
}

/// Only a warning, or making an exit a proxy would break routes that its author cannot edit.
pub fn check_real_addresses<'a>(
    entries: &[RouteEntry],
    exits: impl Fn(&str) -> Option<&'a Exit>,
    report: &mut Report,
) {
    let is_proxy = |name: &&String| exits(name).is_some_and(|exit| exit.proxy().is_some());
    for entry in entries {
        if let Some(place) = &entry.real_place
            && let Some(name) = entry.route.exits().iter().find(is_proxy)
        {
            let message = diagnostic!(
                IGNORED_FIELD: "`address: real` is ignored: exit `{name}` is a proxy, so pods are \
                 told virtual IPs";
                "remove it"
            );
            report.warning(place.clone(), message);
        }
    }
}

fn undefined(name: &str, defined: &BTreeSet<&str>) -> Diagnostic {
    let guess = closest(name, ["direct"].into_iter().chain(defined.iter().copied()));
    diagnostic!(
        UNKNOWN_EXIT: "unknown exit `{name}`";
        "define it under `exits`, as in `{name}: {{interface: DEVICE}}`"
    )
    .or_guess(guess)
}

pub fn check_targets(entries: &mut [RouteEntry], cluster: &[IpNet], report: &mut Report) {
    let cluster: Ranges = cluster.iter().copied().collect();
    let reserved: Ranges = matching::reserved().collect();
    for entry in entries {
        let Some(to) = &entry.route.to else { continue };
        let what = match &to.server {
            Server::Address(address) if cluster.cover((*address).into()) => "inside `cluster`",
            Server::Address(address) if reserved.cover((*address).into()) => {
                "a loopback, link-local, multicast or otherwise reserved address"
            }
            Server::Name(name) if name == "localhost" => "a loopback address",
            _ => continue,
        };
        let message = diagnostic!(
            RESERVED_DESTINATION: "`to`: `{to}` is {what}, which byway never routes";
            "name a server behind the exit"
        );
        report.error(entry.to_place.clone(), message);
        entry.is_broken = true;
    }
}

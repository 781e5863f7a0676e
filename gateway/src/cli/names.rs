//! `byway names`.

use std::{collections::BTreeMap, net::IpAddr, process::ExitCode};

use anyhow::Result;
use byway_core::{
    config::{Addressing, Server},
    ids::id_of,
    matching::key,
    names::{Names, addresses_in},
};
use serde::Serialize;

use super::{
    Node,
    output::{Format, print_rows, some_of},
};
use crate::{clock, datapath::Inspector, report::Labels};

#[derive(Serialize)]
struct Row<'a> {
    name: String,
    /// Empty for a name that is only followed to keep it out of a route.
    route: &'a str,
    /// What the kernel tells pods.
    addresses: Vec<IpAddr>,
    /// Where those lead.
    targets: Vec<IpAddr>,
    /// Addresses that it has lost, and that are still routed.
    retired: Vec<IpAddr>,
    /// When it is forgotten unless it is used. A name in the configuration never is.
    expires_in_seconds: Option<u64>,
    origin: &'static str,
    resolver: Option<&'a str>,
    #[serde(rename = "virtual")]
    is_virtual: bool,
}

pub fn run(node: &Node, format: Format) -> Result<ExitCode> {
    let (labels, names): (Labels, Names) = (node.state.read()?, node.state.read()?);
    let routes: BTreeMap<u64, _> = labels
        .routes
        .iter()
        .map(|route| (id_of(&route.id), route))
        .collect();
    let mut rows = Vec::new();
    for (answered, answer) in Inspector::open(&node.pins)?.answers()? {
        let (name, route) = (
            answered.name.bytes().map(char::from).collect::<String>(),
            routes.get(&answered.view),
        );
        let resolver = route.and_then(|route| route.resolver.as_deref());
        let entry = |name: &str| names.get(&key(name, resolver)).cloned().unwrap_or_default();
        let own = entry(&name);
        let (targets, retired_targets) = match route.and_then(|route| {
            Some((
                route.to_server.as_ref()?,
                names.get(&key("", Some(&route.id))),
            ))
        }) {
            None => (own.current.clone(), None),
            Some((Server::Address(address), history)) => ([*address].into(), history),
            Some((Server::Name(target), history)) => (entry(target).current, history),
        };
        rows.push(Row {
            route: route.map_or("", |route| &route.id),
            addresses: addresses_in(&answer),
            targets: targets.into_iter().collect(),
            retired: own
                .retired
                .keys()
                .chain(
                    retired_targets
                        .iter()
                        .flat_map(|history| history.retired.keys()),
                )
                .copied()
                .collect(),
            expires_in_seconds: own
                .learned
                .map(|learned| learned.until.saturating_sub(clock::now().as_secs())),
            origin: if own.learned.is_some() {
                "query"
            } else {
                "config"
            },
            resolver,
            is_virtual: route.is_some_and(|route| route.address == Addressing::Virtual),
            name,
        });
    }
    rows.sort_by(|a, b| (&a.name, a.route).cmp(&(&b.name, b.route)));
    print_rows(
        format,
        &rows,
        [
            "NAME",
            "ADDRESSES",
            "LEADS TO",
            "RETIRED",
            "ROUTE",
            "EXPIRES",
            "ORIGIN",
        ],
        |row| {
            [
                row.name.clone(),
                some_of(&row.addresses),
                some_of(if row.is_virtual { &row.targets } else { &[] }),
                some_of(&row.retired),
                row.route.to_owned(),
                row.expires_in_seconds
                    .map_or("never".to_owned(), |seconds| format!("{seconds}s")),
                row.resolver.map_or(row.origin.to_owned(), |exit| {
                    format!("{}, by {exit}", row.origin)
                }),
            ]
        },
    )
}

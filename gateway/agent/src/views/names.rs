//! The names that the kernel answers.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::Result;
use byway_api::basis::Definitions;
use byway_config::{Addressing, Server, ids::id_of, matching::key};
use byway_core::names::{Names, addresses_in};
use byway_datapath::Inspector;
use byway_io::clock;
use serde::{Deserialize, Serialize};

use super::Node;

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Row {
    pub name: String,
    /// Empty for a name that is only followed to keep it out of a route.
    pub route: String,
    /// What the kernel tells pods.
    pub addresses: Vec<IpAddr>,
    /// Where those lead.
    pub targets: Vec<IpAddr>,
    /// Addresses that it has lost, and that are still routed.
    pub retired: Vec<IpAddr>,
    /// When it is forgotten unless it is used. A name in the configuration never is.
    pub expires_in_seconds: Option<u64>,
    pub origin: String,
    pub resolver: Option<String>,
    #[serde(rename = "virtual")]
    pub is_virtual: bool,
}

pub fn gather(node: &Node) -> Result<Vec<Row>> {
    let (Definitions { routes, .. }, names): (_, Names) = (node.state.read()?, node.state.read()?);
    let routes: BTreeMap<_, _> = routes.iter().map(|it| (id_of(&it.id), it)).collect();
    let mut rows = Vec::new();
    for (answered, answer) in Inspector::open(&node.pins)?.answers()? {
        let name: String = answered.name.bytes().map(char::from).collect();
        let route = routes.get(&answered.view);
        let resolver = route.and_then(|route| route.resolver.as_deref());
        let entry = |name: &str| names.get(&key(name, resolver)).cloned().unwrap_or_default();
        let own = entry(&name);
        let to = route.and_then(|route| Some((&route.to.as_ref()?.server, &route.id)));
        let targets = match to {
            None => own.current.clone(),
            Some((Server::Address(address), _)) => [*address].into(),
            Some((Server::Name(target), _)) => entry(target).current,
        };
        let history = to.and_then(|(_, route)| names.get(&key("", Some(route))));
        let retired = [&own].into_iter().chain(history);
        let origin = own.learned.map_or("config", |_| "query");
        rows.push(Row {
            route: route.map(|route| route.id.clone()).unwrap_or_default(),
            addresses: addresses_in(&answer),
            targets: targets.into_iter().collect(),
            retired: retired.flat_map(|it| it.retired.keys()).copied().collect(),
            expires_in_seconds: own
                .learned
                .map(|learned| learned.until.saturating_sub(clock::now().as_secs())),
            origin: origin.to_owned(),
            resolver: resolver.map(str::to_owned),
            is_virtual: route.is_some_and(|route| route.address == Addressing::Virtual),
            name,
        });
    }
    rows.sort_by(|a, b| (&a.name, &a.route).cmp(&(&b.name, &b.route)));
    Ok(rows)
}

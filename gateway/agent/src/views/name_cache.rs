//! Names for the two ends of a flow.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::Result;
use byway_api::basis::Definitions;
use byway_config::ids::id_of;
use byway_core::endpoints::{identity::Identities, pods::Pod};
use byway_ebpf::flow::generation;

use super::{Node, names};

/// How the node's own processes are named among pods, whose names have a slash.
const HOST: &str = "node";
const MAX_LABELS: usize = 50_000;

pub struct NameCache {
    pods: Identities,
    /// The names that lead to each address, with their routes.
    hosts: BTreeMap<IpAddr, Vec<(String, String)>>,
    /// Of routes and exits, by their numbers in the kernel.
    labels: BTreeMap<u64, String>,
    proxies: BTreeSet<u64>,
}

impl NameCache {
    pub(super) fn gather(node: &Node) -> Result<Self> {
        let mut hosts: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let rows = names(node)?;
        let told = (rows.iter()).flat_map(|row| [(row, &row.addresses), (row, &row.retired)]);
        // Where a virtual IP goes direct, the firewall's events have the true address.
        let virtuals = rows.iter().filter(|row| row.is_virtual);
        for (row, addresses) in told.chain(virtuals.map(|row| (row, &row.targets))) {
            for address in addresses {
                let names = hosts.entry(*address).or_default();
                names.push((row.name.clone(), row.route.clone()));
            }
        }
        let Definitions { routes, exits, .. } = node.state.read()?;
        let proxies = exits.iter().filter(|(_, exit)| exit.proxy().is_some());
        let proxies = proxies.map(|(name, _)| id_of(name)).collect();
        let labels = routes.into_iter().map(|it| it.id).chain(exits.into_keys());
        // The flows of a route that was just removed end after it.
        let mut known = byway_io::lock(&node.labels);
        if known.len() > MAX_LABELS {
            known.clear();
        }
        known.extend(labels.map(|label| (id_of(&label), label)));
        Ok(Self {
            pods: node.state.read()?,
            hosts,
            proxies,
            labels: known.clone(),
        })
    }

    /// A route's id or an exit's name. It is empty for one that went before this process saw it.
    pub fn label(&self, number: u64) -> String {
        self.labels.get(&number).cloned().unwrap_or_default()
    }

    pub fn is_proxy(&self, exit: u64) -> bool {
        self.proxies.contains(&exit)
    }

    /// The generation comes first: the address may be masqueraded, or another pod's by now.
    pub fn pod(&self, generation: u32, source: IpAddr) -> Option<String> {
        let pod = match generation {
            generation::HOST => return Some(HOST.to_owned()),
            generation::UNIDENTIFIED => self.pods.pod_at(source),
            _ => self.pods.pod_of(generation),
        };
        pod.map(Pod::full_name)
    }

    /// Of several names with one address, the first of the flow's own route.
    pub fn host(&self, destination: IpAddr, route: &str) -> Option<String> {
        let names = self.hosts.get(&destination)?;
        let own = names.iter().find(|(_, of)| of == route);
        own.or(names.first()).map(|(name, _)| name.clone())
    }
}

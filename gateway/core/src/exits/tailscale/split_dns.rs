//! A tailnet's split DNS: the domains that have servers of their own.
//!
//! MagicDNS applies it only if tailscaled also manages the node's DNS, so the agent does so itself.

use std::{collections::BTreeMap, iter::successors, net::SocketAddr};

use serde::{Deserialize, Serialize};

use crate::endpoints::network::{Link, Network};

/// Each domain's servers. One with none is left to MagicDNS, though it may lie below another.
pub type Domains = BTreeMap<String, Vec<SocketAddr>>;

/// By the device of each exit that has any.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SplitDns(BTreeMap<String, Zones>);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Zones(BTreeMap<String, Zone>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Zone {
    pub servers: Vec<SocketAddr>,
    /// Otherwise they are asked by the node's own routing, as any device of the tailnet would ask them.
    pub is_in_tailnet: bool,
}

impl SplitDns {
    pub fn add(&mut self, device: &str, domains: &Domains, network: &Network) {
        let link = network.link_named(device);
        let zone = |(domain, servers): (&String, &Vec<SocketAddr>)| {
            let is_outside = |it: &SocketAddr| {
                link.is_some_and(|link: &Link| network.tailnet_lacks(link.index, it.ip()))
            };
            let is_in_tailnet = !servers.iter().all(is_outside);
            let reached = servers.iter().filter(|it| is_outside(it) != is_in_tailnet);
            let servers = reached.copied().collect();
            (
                domain.clone(),
                Zone {
                    servers,
                    is_in_tailnet,
                },
            )
        };
        if !domains.is_empty() {
            self.0
                .insert(device.to_owned(), Zones(domains.iter().map(zone).collect()));
        }
    }

    pub fn of(&self, device: &str) -> Option<&Zones> {
        self.0.get(device)
    }
}

impl Zones {
    /// `name` is in lower case, with no dot at its end.
    pub fn of(&self, name: &str) -> Option<&Zone> {
        let mut domains = successors(Some(name), |it| Some(it.split_once('.')?.1));
        let nearest = domains.find_map(|domain| self.0.get(domain));
        nearest.filter(|zone| !zone.servers.is_empty())
    }
}

//! Pods in 100.64.0.0/10 beside a tailscaled that manages the node's firewall.
//!
//! That firewall drops what the node forwards from this range into Tailscale's device, and so a
//! flow's first packet, before any hook sees it. Such packets are routed to the fallback device
//! instead, where the rest of the firewall still judges them.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr},
};

use byway_config::matching::enclosing;
use ipnet::{IpNet, Ipv4Net};

use crate::endpoints::network::{Network, RouteTarget};

pub const RANGE: IpNet = IpNet::V4(Ipv4Net::new_assert(Ipv4Addr::new(100, 64, 0, 0), 10));
/// The chain with that rule. tailscaled removes it when it is told to leave the firewall alone.
pub const FIREWALL_CHAIN: &str = "ts-forward";

/// Whether the node has a tailscaled, and the cluster has other addresses in its range.
pub fn is_shared(network: &Network, cluster: &BTreeSet<IpNet>) -> bool {
    let Some(device) = network.tailscale_device() else {
        return false;
    };
    let own: Vec<IpAddr> = device.source_addresses().collect();
    let is_tailscales = |range: &IpNet| own.iter().any(|it| IpNet::from(*it) == *range);
    (cluster.iter().filter(|range| !is_tailscales(range)))
        .any(|range| RANGE.contains(range) || range.contains(&RANGE))
}

/// What is captured and would enter Tailscale's device. Its `throw` routes are holes in these.
pub fn diverted(network: &Network, captured: &BTreeSet<IpNet>) -> BTreeSet<IpNet> {
    let routes = &network.tailscale_routes;

    let within_captured = (routes.keys())
        .filter(|prefix| enclosing(**prefix).any(|it| captured.contains(&it)))
        .chain(captured);
    let is_tailscales = |prefix: &&IpNet| {
        let best = enclosing(**prefix).find_map(|it| routes.get(&it));
        matches!(best, Some(RouteTarget::Device(_)))
    };
    within_captured.filter(is_tailscales).copied().collect()
}

//! What the kernel knows of other nodes: the routes and forwarding entries of the CNI's own devices.
//!
//! It needs no API server, and is there as soon as the CNI can reach a new node.

use std::collections::BTreeSet;

use ipnet::IpNet;

use super::network::{Link, Network};

/// By name, since a device of the same kind may be the user's way to a network that routes should take.
const DEVICES: [&str; 9] = [
    "antrea-gw0",
    "cilium_host",
    "flannel-wg",
    "flannel-wg-v6",
    "ovn-k8s-mp0",
    "tunl0",
    "vxlan-v6.calico",
    "vxlan.calico",
    "wireguard.cali",
];
/// These end in the number of the VXLAN.
const PREFIXES: [&str; 2] = ["flannel.", "flannel-v6."];
/// A wider route is a default route, or a part of one.
const WIDEST_RANGE: u8 = 8;

pub fn leads_to_other_nodes(link: &Link) -> bool {
    DEVICES.contains(&link.name.as_str()) || PREFIXES.iter().any(|it| link.name.starts_with(it))
}

/// Other nodes' pod ranges and addresses. `exits` names devices that are the user's after all.
pub fn other_nodes(network: &Network, exits: &BTreeSet<&str>) -> Vec<IpNet> {
    let devices: BTreeSet<u32> = (network.links.values())
        .filter(|link| leads_to_other_nodes(link) && !exits.contains(link.name.as_str()))
        .map(|link| link.index)
        .collect();
    let routes = (network.routes.iter())
        .filter(|it| devices.contains(&it.ifindex) && it.prefix.prefix_len() >= WIDEST_RANGE);
    // With IP in IP, the gateway is the node.
    let gateways = routes.clone().filter_map(|route| route.gateway);
    let nodes = gateways.chain(network.vxlan_peers.iter().copied());
    routes
        .map(|route| route.prefix)
        .chain(nodes.map(IpNet::from))
        .collect()
}

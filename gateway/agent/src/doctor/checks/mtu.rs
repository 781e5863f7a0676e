//! Packet sizes that byway cannot fix. A pod whose MTU is above an exit's is no problem: byway sends it an ICMP error.

use std::collections::BTreeSet;

use byway_api::text::some_of;
use byway_core::{
    codes,
    endpoints::{
        devices::Role,
        network::{Framing, Link},
    },
};

use super::tunnels::has_lowered_ciliums_mtu;
use crate::doctor::{checks::Findings, facts::Facts};

/// What CNIs take off the node's MTU: nothing, or the headers of IP-in-IP, VXLAN or WireGuard.
const CNI_OVERHEADS: [u32; 6] = [0, 20, 50, 60, 70, 80];
/// WireGuard's over IPv4.
const TUNNEL_OVERHEAD: u32 = 60;

pub fn check(facts: &Facts, found: &mut Findings) {
    let Some(wire) = wire(facts) else {
        return found.skip("no network card has the default route");
    };
    let pods: BTreeSet<u32> = facts.links(Role::Pod).map(|pod| pod.mtu).collect();
    let could_give = |link: &Link, mtu: u32| {
        (link.mtu.checked_sub(mtu)).is_some_and(|gap| CNI_OVERHEADS.contains(&gap))
    };
    // Before the first route, a tunnel is no exit yet.
    let tunnels = facts.links(Role::Exit).chain(facts.links(Role::Uplink));
    let tunnels = tunnels.filter(|link| link.framing == Framing::Layer3 && has_address(link));
    for tunnel in tunnels {
        let is_named_exit = facts.devices.roles.get(&tunnel.index) == Some(&Role::Exit);
        let is_taken = |mtu: &&u32| could_give(tunnel, **mtu) && !could_give(wire, **mtu);
        let taken = pods
            .iter()
            .find(is_taken)
            .filter(|_| !has_lowered_ciliums_mtu(facts, tunnel));
        if let Some(mtu) = taken.filter(|_| !is_cluster_path(facts, tunnel)) {
            found.warning(codes::POD_MTU_LOWERED,
                format!(
                    "pods have the MTU {mtu} though {} has {}, so the CNI seems to have taken it from \
                     {}, which has {}: all their traffic is slower, and larger packets from other \
                     nodes' pods can be lost",
                    wire.name, wire.mtu, tunnel.name, tunnel.mtu
                ),
                &format!( "set the MTU in the CNI's own settings, or limit its devices to {}, then restart \
                     the pods; byway fits routed connections to the exit by itself",
                    wire.name
                ),
            );
        }
        if is_named_exit && tunnel.mtu > wire.mtu.saturating_sub(TUNNEL_OVERHEAD) {
            found.warning(codes::TUNNEL_MTU_TOO_HIGH,
                format!(
                    "{} has the MTU {}, which leaves no room for a tunnel's headers in the {} of {}: \
                     its full packets are fragmented or lost",
                    tunnel.name, tunnel.mtu, wire.mtu, wire.name
                ),
                &format!("set the tunnel's MTU to {} or less", wire.mtu.saturating_sub(80)),
            );
        }
    }
    let devices = facts.links(Role::Exit).filter(|link| has_address(link));
    let mut sizes: Vec<_> = ([wire].into_iter().chain(devices))
        .map(|link| format!("{} {}", link.name, link.mtu))
        .collect();
    sizes.extend((!pods.is_empty()).then(|| format!("pods {}", some_of(&Vec::from_iter(pods)))));
    found.otherwise_ok(sizes.join(", "));
}

/// The uplink with the best default route.
pub fn wire(facts: &Facts) -> Option<&Link> {
    let defaults = facts.network.default_routes();
    let by_wire = defaults.filter_map(|route| {
        let link = (facts.links(Role::Uplink)).find(|link| link.index == route.ifindex)?;
        (link.framing == Framing::Ethernet).then_some((route.metric, link))
    });
    by_wire.min_by_key(|(metric, _)| *metric).map(|it| it.1)
}

/// The kernel's fallback devices, such as `sit0`, have none.
fn has_address(link: &Link) -> bool {
    link.source_addresses().next().is_some()
}

/// Where other nodes' pods are reached by the tunnel, its MTU is the right one.
pub fn is_cluster_path(facts: &Facts, tunnel: &Link) -> bool {
    let mut ranges = facts.defined.cluster.iter().chain(&facts.cluster_ranges);
    let routes = facts.network.routes.iter();
    let routes = routes.filter(|route| route.ifindex == tunnel.index);
    ranges.any(|range| routes.clone().any(|route| range.contains(&route.prefix)))
}

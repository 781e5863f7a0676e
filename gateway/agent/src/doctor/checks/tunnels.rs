//! Tunnels whose MTU does not fit, or that the CNI may take for the node's own network card.

use std::collections::BTreeSet;

use byway_api::text::some_of;
use byway_core::{
    codes,
    endpoints::{
        devices::Role,
        network::{Framing, Link, is_link_local},
    },
};
use ipnet::IpNet;

use crate::doctor::{checks::Findings, facts::Facts};

/// `DEFAULT_INTERFACES_TO_EXCLUDE` in Calico's source.
const CALICO_SKIPS: &str = "docker cbr dummy podman virbr lxcbr veth lo br- cali tunl flannel \
    kube-ipvs cni vxlan.calico vxlan-v6.calico wireguard.cali wg-v6.cali nodelocaldns";
/// `ExcludedDevicePrefixes` in Cilium's source.
const CILIUM_SKIPS: &str = "cilium_ lo lxc cni docker";
const CALICO_FIX: &str = "set `nodeAddressAutodetectionV4: {kubernetes: NodeInternalIP}` under \
    `calicoNetwork` in Calico's Installation, or IP_AUTODETECTION_METHOD=kubernetes-internal-ip for \
    calico-node, and likewise for IPv6";

pub fn check(facts: &Facts, found: &mut Findings) {
    calico(facts, found);
    cilium(facts, found);
    found.otherwise_ok("no sign that the CNI takes its address or its MTU from a tunnel");
}

/// Whether the `tunnels` check reports the pods' MTU, and better than a guess from its size could.
fn has_lowered_ciliums_mtu(facts: &Facts, tunnel: &Link) -> bool {
    let host = facts.network.link_named("cilium_host");
    host.is_some_and(|host| host.mtu == tunnel.mtu) && !is_skipped(tunnel, CILIUM_SKIPS)
}

fn calico(facts: &Facts, found: &mut Findings) {
    let links = || facts.network.links.values();
    let is_calicos = |link: &&Link| link.name.starts_with("cali") || link.name.contains(".cali");
    if !links().any(|link| is_calicos(&link)) {
        return;
    }
    // Only its VXLAN devices show which address it has chosen.
    let addresses = links().filter(is_calicos).filter_map(|vxlan| vxlan.local);
    let chosen =
        Vec::from_iter(addresses.filter_map(|it| links().find(|link| link.has_address(it))));
    for tunnel in tunnels(facts, CALICO_SKIPS) {
        let name = &tunnel.name;
        if chosen.contains(&tunnel) {
            found.warning(
                codes::CNI_TUNNEL_ADDRESS,
                format!(
                    "Calico has taken the address of {name} for the node's, so traffic between \
                     nodes' pods enters that tunnel or is lost"
                ),
                CALICO_FIX,
            );
        // By default it takes the newest interface, so an older one was its setting's choice.
        } else if chosen.is_empty() || chosen.iter().any(|link| link.index > tunnel.index) {
            found.skip(&format!(
                "cannot tell whether Calico will take the address of {name} for the node's; unless \
                 it is told which to use, {CALICO_FIX}"
            ));
        }
    }
}

fn cilium(facts: &Facts, found: &mut Findings) {
    let (Some(host), Some(wire)) = (facts.network.link_named("cilium_host"), wire(facts)) else {
        return;
    };
    let fix = format!(
        "set Cilium's Helm value `MTU: {}`, or `devices: {}`",
        wire.mtu, wire.name
    );
    for tunnel in tunnels(facts, CILIUM_SKIPS).filter(|tunnel| tunnel.mtu < wire.mtu) {
        let Link { name, mtu, .. } = tunnel;
        if has_lowered_ciliums_mtu(facts, tunnel) {
            found.warning(
                codes::POD_MTU_LOWERED,
                format!(
                    "Cilium has taken the MTU of {name}, {mtu}, for the pods though {} has {}: all \
                     their traffic is slower, and larger packets from other nodes' pods can be lost",
                    wire.name, wire.mtu
                ),
                &format!("{fix}, then restart the pods; byway fits routed connections to the exit by itself"),
            );
        } else if host.mtu > *mtu {
            found.skip(&format!(
                "cannot tell whether Cilium will lower the pods' MTU to that of {name}, {mtu}; unless \
                 it has one of them already, {fix}"
            ));
        }
    }
}

fn is_skipped(link: &Link, prefixes: &str) -> bool {
    (prefixes.split_whitespace()).any(|prefix| link.name.starts_with(prefix))
}

/// Those that a CNI would consider, unless the cluster is meant to run over them.
fn tunnels<'a>(facts: &'a Facts, skipped: &'a str) -> impl Iterator<Item = &'a Link> {
    // Before the first route, a tunnel is no exit yet.
    let unnamed = (facts.links(Role::Uplink)).filter(|link| link.framing == Framing::Layer3);
    facts.links(Role::Exit).chain(unnamed).filter(|link| {
        let mut addresses = Vec::from_iter(link.usable_addresses().map(|it| it.addr()));
        addresses.retain(|address| !is_link_local(*address));
        let is_the_nodes = |it: &_| facts.node_ranges.contains(&IpNet::from(*it));
        !addresses.is_empty()
            && !addresses.iter().any(is_the_nodes)
            && !is_skipped(link, skipped)
            && !is_cluster_path(facts, link)
    })
}

/// What CNIs take off the node's MTU: nothing, or the headers of IP-in-IP, VXLAN or WireGuard.
const CNI_OVERHEADS: [u32; 6] = [0, 20, 50, 60, 70, 80];
/// WireGuard's over IPv4.
const TUNNEL_OVERHEAD: u32 = 60;

/// A pod whose MTU is above an exit's is no problem: byway sends it an ICMP error.
pub fn sizes(facts: &Facts, found: &mut Findings) {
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
        let is_explained = has_lowered_ciliums_mtu(facts, tunnel) || is_cluster_path(facts, tunnel);
        if let Some(mtu) = pods.iter().find(is_taken).filter(|_| !is_explained) {
            found.warning(
                codes::POD_MTU_LOWERED,
                format!(
                    "pods have the MTU {mtu} though {} has {}, so the CNI seems to have taken it from \
                     {}, which has {}: all their traffic is slower, and larger packets from other \
                     nodes' pods can be lost",
                    wire.name, wire.mtu, tunnel.name, tunnel.mtu
                ),
                &format!(
                    "set the MTU in the CNI's own settings, or limit its devices to {}, then restart \
                     the pods; byway fits routed connections to the exit by itself",
                    wire.name
                ),
            );
        }
        if is_named_exit && tunnel.mtu > wire.mtu.saturating_sub(TUNNEL_OVERHEAD) {
            found.warning(
                codes::TUNNEL_MTU_TOO_HIGH,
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
fn wire(facts: &Facts) -> Option<&Link> {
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
fn is_cluster_path(facts: &Facts, tunnel: &Link) -> bool {
    let mut ranges = facts.defined.cluster.iter().chain(&facts.cluster_ranges);
    let routes = facts.network.routes.iter();
    let routes = routes.filter(|route| route.ifindex == tunnel.index);
    ranges.any(|range| routes.clone().any(|route| range.contains(&route.prefix)))
}

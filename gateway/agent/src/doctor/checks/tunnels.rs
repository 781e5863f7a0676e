//! Tunnels that the user made, and that the CNI may take for the node's own network card.

use byway_core::{
    codes,
    endpoints::{
        devices::Role,
        network::{Framing, Link, is_link_local},
    },
};
use ipnet::IpNet;

use super::mtu::{is_cluster_path, wire};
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

/// Whether this check reports the pods' MTU, and better than a guess from its size could.
pub fn has_lowered_ciliums_mtu(facts: &Facts, tunnel: &Link) -> bool {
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
    let chosen: Vec<&Link> = (links().filter(is_calicos))
        .filter_map(|vxlan| {
            links()
                .find(|link| (link.addresses.iter()).any(|it| Some(it.net.addr()) == vxlan.local))
        })
        .collect();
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
            found.warning(codes::POD_MTU_LOWERED,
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
        let usable = link.addresses.iter().filter(|address| address.is_usable);
        let addresses: Vec<_> = (usable.map(|address| address.net.addr()))
            .filter(|address| !is_link_local(*address))
            .collect();
        let is_the_nodes = |it: &_| facts.node_ranges.contains(&IpNet::from(*it));
        !addresses.is_empty()
            && !addresses.iter().any(is_the_nodes)
            && !is_skipped(link, skipped)
            && !is_cluster_path(facts, link)
    })
}

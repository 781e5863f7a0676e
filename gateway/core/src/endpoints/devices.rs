//! Which of the node's interfaces lead to pods, and which lead out.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use byway_config::problem::Problem;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{
    network::{FALLBACK_PAIR, Framing, KernelRoute, Link, LinkKind, Network, RELAY, is_link_local},
    overlay,
};
use crate::codes::{self, warning};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Pod,
    Uplink,
    Exit,
    #[serde(rename = "last_resort")]
    Fallback,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceRoles {
    /// The interfaces that get hooks.
    pub roles: BTreeMap<u32, Role>,
    /// For each pod's interface, what the node routes to it or to its bridge. It may be nothing.
    pub pod_ranges: BTreeMap<u32, Vec<IpNet>>,
    /// The node's own addresses on those interfaces.
    pub node_ends: BTreeSet<(u32, IpAddr)>,
    /// The node's and its pods' addresses, and its tunnels' far ends.
    pub protected: BTreeSet<IpNet>,
    /// An uplink that is a port of Open vSwitch while pods are too, so that their packets may never
    /// pass the node's stack.
    pub switched_uplink: Option<u32>,
    pub problems: Vec<Problem>,
}

struct Classifier<'a> {
    network: &'a Network,
    exits: &'a BTreeSet<&'a str>,
    uplinks: &'a [String],
    routes: BTreeMap<u32, Vec<&'a KernelRoute>>,
}

impl DeviceRoles {
    pub fn with_role(&self, role: Role) -> impl Iterator<Item = u32> + Clone {
        let roles = self.roles.iter().filter(move |it| *it.1 == role);
        roles.map(|(ifindex, _)| *ifindex)
    }

    pub fn has_way_out(&self) -> bool {
        self.roles.values().any(|role| *role != Role::Pod)
    }

    /// `exits` and `uplinks` name the interfaces that the user has said are such.
    pub fn of(network: &Network, exits: &BTreeSet<&str>, uplinks: &[String]) -> Self {
        let mut routes: BTreeMap<u32, Vec<_>> = BTreeMap::new();
        for route in &network.routes {
            routes.entry(route.ifindex).or_default().push(route);
        }
        let classifier = Classifier {
            network,
            exits,
            uplinks,
            routes,
        };
        let mut devices = Self::default();
        let own = network.own_addresses().map(IpNet::from);
        devices.protected = own.chain(overlay::other_nodes(network, exits)).collect();
        for link in network.links.values() {
            devices.protected.extend(link.remote.map(IpNet::from));
            let role = classifier.role(link);
            devices.roles.extend(role.map(|role| (link.index, role)));
            if role == Some(Role::Pod) {
                let mut ranges = classifier.on_link(link.controller.unwrap_or(link.index));
                ranges.retain(|range| !is_own_host_route(link, range));
                devices.pod_ranges.insert(link.index, ranges);
                let own = link.addresses.iter().map(|it| (link.index, it.net.addr()));
                devices.node_ends.extend(own);
            }
            if role == Some(Role::Pod) || classifier.faces_pods(link) {
                devices.protected.extend(classifier.on_link(link.index));
            }
            devices.protected.extend(classifier.by_own_address(link));
            if role.is_none() {
                devices.problems.extend(classifier.unsupported(link));
            }
        }
        let mut switched = (network.links.values()).filter(|link| classifier.is_switched(link));
        let is_pod = |link: &Link| devices.roles.get(&link.index) == Some(&Role::Pod);
        if switched.clone().any(is_pod) {
            devices.switched_uplink = switched.find(|it| is_wire(it)).map(|it| it.index);
        }
        for name in uplinks.iter().filter(|it| network.link_named(it).is_none()) {
            let message = format!("--uplink names {name}, and there is no such interface");
            let problem =
                warning(codes::UPLINK_MISSING, message).with_fix("correct or remove that flag");
            devices.problems.push(problem);
        }
        // One line for a kind of layout, however many pods have it.
        devices.problems.sort();
        devices.problems.dedup();
        devices
    }

    /// The hooked devices by which the node's routes may send a pod's first packet.
    pub fn routed_uplinks(&self, network: &Network) -> BTreeSet<u32> {
        let leads_off_the_node = |route: &&KernelRoute| {
            let (role, link) = (
                self.roles.get(&route.ifindex),
                network.links.get(&route.ifindex),
            );
            matches!(role, Some(Role::Uplink | Role::Exit))
                && !is_link_local(route.prefix.addr())
                && link.is_some_and(|link| !is_own_host_route(link, &route.prefix))
        };
        let routes = network.routes.iter().filter(leads_off_the_node);
        routes.map(|route| route.ifindex).collect()
    }

    /// Where the stack may stop a routed connection's first packet before any hook sees it.
    pub fn obstacles<I: Iterator<Item = IpNet>>(
        &self,
        network: &Network,
        captured_within: impl Fn(IpNet) -> I,
    ) -> Vec<Problem> {
        let is_on_link = |route: &&KernelRoute| {
            let link = network.links.get(&route.ifindex);
            route.is_main
                && route.gateway.is_none()
                && self.roles.get(&route.ifindex) == Some(&Role::Uplink)
                && link.is_some_and(|link| link.framing == Framing::Ethernet)
        };
        let on_link = network.routes.iter().filter(is_on_link);
        let mut problems = Vec::new();
        for end in &network.dead_ends {
            let has_way_past = |prefix: &IpNet| {
                network.routes.iter().any(|route| {
                    route.prefix.contains(prefix) && (!route.is_main || end.contains(&route.prefix))
                })
            };
            if let Some(prefix) = captured_within(*end).find(|it| !has_way_past(it)) {
                let message = format!(
                    "the node's blackhole, unreachable or prohibit route for {end} stops connections to {prefix} before byway sees them"
                );
                let fix = "remove it, since a route refuses by itself when its exit is down";
                problems.push(warning(codes::BLACKHOLE_ROUTE, message).with_fix(fix));
            }
        }
        for subnet in on_link.map(|route| route.prefix) {
            if let Some(prefix) = captured_within(subnet).next() {
                let message = format!(
                    "{prefix} lies in the node's own subnet {subnet}, so connections to it work only if a neighbour answers for the address"
                );
                let fix = "route it by way of a gateway";
                problems.push(warning(codes::ON_LINK_DESTINATION, message).with_fix(fix));
            }
        }
        problems
    }
}

impl Classifier<'_> {
    fn routes(&self, ifindex: u32) -> impl Iterator<Item = &&KernelRoute> {
        self.routes.get(&ifindex).into_iter().flatten()
    }

    fn on_link(&self, ifindex: u32) -> Vec<IpNet> {
        let is_direct =
            |route: &&&KernelRoute| route.gateway.is_none() && route.prefix.prefix_len() > 0;
        let prefixes = self.routes(ifindex).filter(is_direct).map(|it| it.prefix);
        // In EKS's IPv6 mode, a pod's IPv4 address is link-local.
        let may_be_a_pods = |prefix: &IpNet| {
            !is_link_local(prefix.addr()) || (prefix.addr().is_ipv4() && is_single(prefix))
        };
        prefixes.filter(may_be_a_pods).collect()
    }

    /// Cilium routes its pod range into a veth pair within the node, by way of its own address.
    fn by_own_address(&self, link: &Link) -> Vec<IpNet> {
        let is_inner = link.kind == LinkKind::Veth && link.peer.is_none() && !self.leads_out(link);
        let routes = self
            .routes(link.index)
            .filter(|route| is_inner && route.gateway.is_some_and(|it| link.has_address(it)));
        routes.map(|route| route.prefix).collect()
    }

    fn is_switched(&self, link: &Link) -> bool {
        self.controller(link)
            .is_some_and(|controller| controller.kind == LinkKind::OpenVswitch)
    }

    fn controller(&self, link: &Link) -> Option<&Link> {
        let controller = self.network.links.get(&link.controller?);
        controller.filter(|controller| controller.kind != LinkKind::Vrf)
    }

    fn role(&self, link: &Link) -> Option<Role> {
        if matches!(link.kind, LinkKind::Loopback | LinkKind::Ifb)
            || link.framing == Framing::Unknown
        {
            return None;
        }
        for (pair, role) in [(FALLBACK_PAIR, Role::Fallback), (RELAY, Role::Exit)] {
            if [pair.near, pair.far].contains(&link.name.as_str())
                && self.network.own_pair(pair).is_some()
            {
                return (link.name == pair.near).then_some(role);
            }
        }
        // A former exit's keeps its hooks until its flows have been reset.
        if self.is_exit(link) || link.gateway_exit().is_some() {
            return Some(Role::Exit);
        }
        if let Some(controller) = self.controller(link) {
            let is_pod = self.faces_pods(controller) && link.peer.is_some() && !is_wire(link);
            return is_pod.then_some(Role::Pod);
        }
        match link.kind {
            _ if self.leads_out(link) => Some(Role::Uplink),
            LinkKind::Veth | LinkKind::Netkit if link.peer.is_some() => Some(Role::Pod),
            _ => None,
        }
    }

    fn is_exit(&self, link: &Link) -> bool {
        self.exits.iter().any(|name| link.is_named(name))
    }

    /// Whether it is a device with pods behind it that is not one pod's own veth.
    fn faces_pods(&self, link: &Link) -> bool {
        matches!(link.kind, LinkKind::Bridge | LinkKind::OpenVswitch) && !self.leads_out(link)
    }

    fn leads_out(&self, link: &Link) -> bool {
        let is_named = self.uplinks.iter().any(|name| link.is_named(name)) || self.is_exit(link);
        let mut routes = self.routes(link.index);
        if is_named || routes.any(|route| route.prefix.prefix_len() == 0) {
            return true;
        }
        match link.kind {
            LinkKind::Bridge => {
                let mut links = self.network.links.values();
                links.any(|port| port.controller == Some(link.index) && is_wire(port))
            }
            // One sign is not enough: a node may route by way of a pod, or give its veth a subnet.
            LinkKind::Veth => {
                let signs = [
                    self.has_gateway(link),
                    has_subnet(link),
                    is_named_like_uplink(&link.name),
                ];
                signs.into_iter().filter(|sign| *sign).count() >= 2
            }
            LinkKind::Netkit
            | LinkKind::OpenVswitch
            | LinkKind::Loopback
            | LinkKind::Ifb
            | LinkKind::Vrf => false,
            LinkKind::Wire | LinkKind::Xfrm | LinkKind::Other => true,
        }
    }

    fn has_gateway(&self, link: &Link) -> bool {
        self.routes(link.index)
            .filter_map(|route| route.gateway)
            .any(|gateway| !link.has_address(gateway))
    }

    fn unsupported(&self, link: &Link) -> Option<Problem> {
        let controller = self
            .controller(link)
            .filter(|_| link.peer.is_some() && !is_named_like_uplink(&link.name));
        let (code, message) = match controller {
            Some(bridge) if bridge.kind == LinkKind::Bridge && self.leads_out(bridge) => (
                codes::BRIDGE_SHARED,
                format!(
                    "pods on {} share that bridge with an uplink, so byway takes them for the node's neighbours and does not capture their traffic",
                    bridge.name
                ),
            ),
            _ if link.framing == Framing::Unknown && self.routes(link.index).next().is_some() => (
                codes::LINK_TYPE_UNSUPPORTED,
                format!(
                    "{} has a link type that byway cannot read, so what leaves by it is not captured",
                    link.name
                ),
            ),
            _ => return None,
        };
        let fix = "use routed veth pairs for pods, and Ethernet or IP devices for uplinks";
        Some(warning(code, message).with_fix(fix))
    }
}

pub(crate) fn is_single(prefix: &IpNet) -> bool {
    prefix.prefix_len() == prefix.max_prefix_len()
}

/// IPv6 has a route to the node's own /128 on the device that holds it.
fn is_own_host_route(link: &Link, prefix: &IpNet) -> bool {
    is_single(prefix) && link.has_address(prefix.addr())
}

/// Whether a port of a bridge leads off the node.
fn is_wire(port: &Link) -> bool {
    port.kind == LinkKind::Wire || (port.peer.is_some() && is_named_like_uplink(&port.name))
}

/// No CNI gives a pod's veth a subnet on the node's side, but a hand-made network may.
fn has_subnet(link: &Link) -> bool {
    link.usable_addresses().any(|net| !is_single(&net))
}

/// Decides only where the routes cannot. `eni` is the prefix of pods' veths on EKS.
fn is_named_like_uplink(name: &str) -> bool {
    ["eth", "en", "up", "wan", "lan"]
        .iter()
        .any(|prefix| name.starts_with(prefix))
        && !name.starts_with("eni")
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Attach {
    /// tcx where the kernel has it
    #[default]
    Auto,
    Tcx,
    /// Classic tc filters
    Tc,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HookState {
    /// The interfaces that have both of their hooks.
    pub complete: BTreeSet<u32>,
    /// By interface, why a hook is missing.
    pub failures: BTreeMap<u32, String>,
    /// The interfaces on which another classic filter holds the first place.
    pub outranked: BTreeSet<u32>,
    /// The pods that do without their egress hook.
    pub ingress_only: BTreeSet<u32>,
    /// The interfaces that still have a program of an earlier agent.
    pub remnants: BTreeSet<u32>,
}

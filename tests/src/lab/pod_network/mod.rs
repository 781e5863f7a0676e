//! The devices, routes and programs that each kind of CNI gives a node and its pods.

mod cilium;
mod netkit;
mod open_vswitch;
mod program;

use std::net::{IpAddr, Ipv4Addr};

use rtnetlink::packet_route::link::NetkitMode;

pub use self::cilium::{Conntrack, IpCache};
use super::{
    Dual, Host, Pod, Process,
    addresses::{NODE, POD_GATEWAY, POD_NET},
};

const BRIDGE: &str = "cni0";
/// Of both ends of a pod's link, where no one answers for the gateway's address.
const MAC: &str = "02:00:00:00:00:01";
const LINK_LOCAL_GATEWAY: Ipv4Addr = Ipv4Addr::new(169, 254, 172, 1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodNetwork {
    /// The `ptp` plugin.
    Routed,
    /// The `bridge` plugin, as in Flannel and k3s.
    Bridged,
    /// Routed, with no address on the node's end. Each route is deleted and added again.
    Calico,
    /// Routed, with a result that does not name the node's end.
    Azure,
    /// IPv4 leaves by a second veth, from a link-local address that no result has.
    EksIpv6,
    /// Bridged, with no address on the pod's `eth0`.
    Gvisor,
    /// No route to a pod's veth: a program delivers what the node routes to `cilium_host`.
    Cilium,
    /// Programs also redirect between pods and the uplink, past the stack. Nothing is masqueraded.
    CiliumHostRouting,
    /// That, on netkit devices in layer-3 mode. It needs a guest, as do the next two.
    CiliumNetkit,
    /// Routed, on netkit devices in layer-2 mode.
    RoutedNetkit,
    /// Veths on a real Open vSwitch, whose gateway port leads into the node's stack.
    Antrea,
}

use PodNetwork::*;

impl PodNetwork {
    /// Whether pods' packets reach the uplink past the node's netfilter.
    pub fn skips_the_stack(self) -> bool {
        matches!(self, CiliumHostRouting | CiliumNetkit)
    }

    /// Gives the daemons that the network needs.
    pub(super) fn prepare(self, node: &Host, internet: &Host) -> Vec<Process> {
        if self.skips_the_stack() {
            internet.ip(&format!(
                "route add {} via {}\nroute add {} via {}",
                POD_NET.v4, NODE.v4, POD_NET.v6, NODE.v6
            ));
        }
        self.prepare_node(node)
    }

    pub(super) fn prepare_node(self, node: &Host) -> Vec<Process> {
        match self {
            Routed | Calico | Azure | RoutedNetkit => {}
            Bridged | Gvisor => {
                // Without an address of its own, a bridge changes it as ports come and go.
                node.ip(&format!(
                    "link add {BRIDGE} address {MAC} type bridge mcast_snooping 0"
                ));
                node.bring_up(BRIDGE, POD_GATEWAY);
            }
            EksIpv6 => node
                .nft("add rule inet masquerading postrouting ip saddr 169.254.172.0/22 masquerade"),
            Cilium | CiliumHostRouting | CiliumNetkit => cilium::prepare(node),
            Antrea => return open_vswitch::start(node),
        }
        Vec::new()
    }

    pub(super) fn address(self, number: u8) -> Dual {
        let mut address = POD_GATEWAY.sibling(number);
        if self == EksIpv6 {
            address.v4 = Ipv4Addr::new(169, 254, 172, number);
        }
        address
    }

    /// The pod's side goes first, so that it can send the moment the link is up.
    pub(super) fn plug(self, node: &Host, pod: &Pod) {
        let (interface, [v4, v6]) = (&pod.interface, pod.address.both());
        match self {
            CiliumNetkit => netkit::wire(node, pod, NetkitMode::L3),
            RoutedNetkit => netkit::wire(node, pod, NetkitMode::L2),
            _ => node.wire(interface, pod, "eth0"),
        }
        match self {
            Routed | Azure => {
                let [gateway4, gateway6] = POD_GATEWAY.both();
                let ends = [(v4, gateway4), (v6, gateway6)];
                route(node, interface, pod, "eth0", &ends);
            }
            EksIpv6 => {
                route(node, interface, pod, "eth0", &[(v6, POD_GATEWAY.v6.into())]);
                let second = second_veth(pod);
                node.wire(&second, pod, "v4if0");
                let ends = [(v4, LINK_LOCAL_GATEWAY.into())];
                route(node, &second, pod, "v4if0", &ends);
            }
            Calico | RoutedNetkit => {
                self.link_with_no_gateway(node, pod);
                for step in ["add", "delete"] {
                    node.ip(&pod_routes(step, pod, ""));
                }
                node.ip(&pod_routes("add", pod, "metric 1024"));
            }
            Cilium | CiliumHostRouting | CiliumNetkit => {
                cilium::attach(self, node, pod);
                self.link_with_no_gateway(node, pod);
            }
            Bridged | Antrea => {
                pod.bring_up("eth0", pod.address);
                pod.route_by_default(POD_GATEWAY);
            }
            Gvisor => {
                let (gateway4, gateway6) = (POD_GATEWAY.v4, POD_GATEWAY.v6);
                let mac = format!("02:00:00:00:01:{:02x}", pod.address.v4.octets()[3]);
                pod.ip(&format!(
                    "address add {v4} dev lo
                     address add {v6} dev lo
                     link set eth0 address {mac} up
                     route add default via {gateway4} dev eth0 onlink src {v4}
                     route add default via {gateway6} dev eth0 onlink"
                ));
                node.ip(&format!("neighbour add {v6} lladdr {mac} dev {BRIDGE}"));
            }
        }
        match self {
            Bridged | Gvisor => {
                node.ip(&format!("link set {interface} master {BRIDGE} up"));
                node.wait_for_link(interface);
                node.wait_for_link(BRIDGE);
            }
            Antrea => open_vswitch::add_port(node, interface),
            _ => node.wait_for_link(interface),
        }
        pod.wait_for_link("eth0");
        if !self.skips_the_stack() {
            pod.denied.iter().for_each(|to| deny(node, pod, *to));
        }
    }

    fn link_with_no_gateway(self, node: &Host, pod: &Pod) {
        let interface = &pod.interface;
        if self != CiliumNetkit {
            pod.ip(&format!("link set eth0 address {MAC}"));
            node.ip(&format!("link set {interface} address {MAC}"));
        }
        pod.ip("link set eth0 up");
        for (own, gateway) in pod.address.both().into_iter().zip(POD_GATEWAY.both()) {
            let nodad = no_dad(own);
            pod.ip(&format!(
                "address add {own} dev eth0 {nodad}
                 neighbour add {gateway} lladdr {MAC} dev eth0
                 route add {gateway} dev eth0
                 route add default via {gateway}"
            ));
            if self == CiliumNetkit {
                let zeros = "00:00:00:00:00:00";
                pod.ip(&format!(
                    "neighbour replace {gateway} lladdr {zeros} dev eth0"
                ));
            }
        }
        node.ip(&format!("link set {interface} up"));
    }

    /// The node's ends of the pod's links, as the CNI's result names them.
    pub(super) fn recorded_interfaces(self, pod: &Pod) -> Vec<String> {
        match self {
            Azure => Vec::new(),
            EksIpv6 => vec![pod.interface.clone(), second_veth(pod)],
            _ => vec![pod.interface.clone()],
        }
    }
}

fn second_veth(pod: &Pod) -> String {
    format!("{}v4", pod.interface)
}

fn no_dad(address: IpAddr) -> &'static str {
    if address.is_ipv6() { "nodad" } else { "" }
}

/// Each of `ends` is an address of the pod, and its gateway's on the node's end.
fn route(node: &Host, interface: &str, pod: &Host, device: &str, ends: &[(IpAddr, IpAddr)]) {
    let mut inside = format!("link set {device} up\n");
    let mut outside = format!("link set {interface} up\n");
    for (own, gateway) in ends {
        let (bits, nodad) = (if own.is_ipv4() { 24 } else { 64 }, no_dad(*own));
        inside += &format!(
            "address add {own}/{bits} dev {device} noprefixroute {nodad}
             route add {gateway} dev {device}
             route add default via {gateway} dev {device}\n"
        );
        outside += &format!(
            "address add {gateway} dev {interface} {nodad}\nroute add {own} dev {interface}\n"
        );
    }
    pod.ip(&inside);
    node.ip(&outside);
}

fn pod_routes(verb: &str, pod: &Pod, rest: &str) -> String {
    let line = |own| format!("route {verb} {own} dev {} {rest}\n", pod.interface);
    pod.address.both().map(line).concat()
}

fn deny(node: &Host, pod: &Pod, to: Dual) {
    let Dual { v4, v6 } = pod.address;
    node.nft(&format!(
        "table inet denials {{
            chain forward {{
                type filter hook forward priority filter
                ip saddr {v4} ip daddr {} drop
                ip6 saddr {v6} ip6 daddr {} drop
            }}
        }}",
        to.v4, to.v6
    ));
}

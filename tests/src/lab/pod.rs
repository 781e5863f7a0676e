//! Pods, plugged in as the `ptp` and `bridge` CNI plugins do it.

use std::ops::Deref;

use super::{Dual, Host, Lab, addresses::POD_GATEWAY};

const BRIDGE: &str = "cni0";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodNetwork {
    Routed,
    Bridged,
}

impl PodNetwork {
    pub(super) fn prepare(self, node: &Host) {
        if self == Self::Bridged {
            // Without an address of its own, a bridge changes it as ports come and go.
            node.ip(&format!(
                "link add {BRIDGE} address 02:00:00:00:00:01 type bridge mcast_snooping 0"
            ));
            node.bring_up(BRIDGE, POD_GATEWAY);
        }
    }
}

#[derive(Clone)]
pub struct Pod {
    pub address: Dual,
    /// The node's end of the veth. The pod's end is `eth0`.
    pub interface: String,
    host: Host,
    node: Host,
    network: PodNetwork,
}

impl Pod {
    pub(super) fn new(lab: &Lab, number: u8) -> Self {
        let name = format!("pod{number}");
        Self {
            address: POD_GATEWAY.sibling(number),
            host: lab.host(&name),
            interface: name,
            node: lab.node.clone(),
            network: lab.pod_network,
        }
    }

    pub fn plug(&self) {
        let (interface, Dual { v4, v6 }) = (&self.interface, self.address);
        let (gateway4, gateway6) = (POD_GATEWAY.v4, POD_GATEWAY.v6);
        self.node.wire(interface, self, "eth0");
        // The pod's side goes first, so that it can send the moment the link is up.
        match self.network {
            PodNetwork::Routed => {
                self.ip(&format!(
                    "address add {v4}/24 dev eth0 noprefixroute
                     address add {v6}/64 dev eth0 noprefixroute nodad
                     link set eth0 up
                     route add {gateway4} dev eth0
                     route add {gateway6} dev eth0"
                ));
                self.route_by_default(POD_GATEWAY);
                self.node.ip(&format!(
                    "address add {gateway4}/32 dev {interface}
                     address add {gateway6}/128 dev {interface} nodad
                     link set {interface} up
                     route add {v4} dev {interface}
                     route add {v6} dev {interface}"
                ));
                self.node.wait_for_link(interface);
            }
            PodNetwork::Bridged => {
                self.bring_up("eth0", self.address);
                self.route_by_default(POD_GATEWAY);
                self.node
                    .ip(&format!("link set {interface} master {BRIDGE} up"));
                self.node.wait_for_link(interface);
                self.node.wait_for_link(BRIDGE);
            }
        }
        self.wait_for_link("eth0");
    }

    pub fn unplug(&self) {
        self.node.ip(&format!("link delete {}", self.interface));
    }
}

impl Deref for Pod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

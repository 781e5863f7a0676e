//! Pods, plugged in as their [`PodNetwork`] does it.

use std::{net::IpAddr, ops::Deref};

use serde_json::{Value, json};

use super::{Dual, Host, Lab, PodNetwork};

#[derive(Clone)]
pub struct Pod {
    pub address: Dual,
    /// The node's end of the veth. The pod's end is `eth0`.
    pub interface: String,
    /// What the network's policy keeps the pod from. [`Pod::plug`] applies it.
    pub denied: Vec<Dual>,
    host: Host,
    node: Host,
    network: PodNetwork,
}

impl Pod {
    pub(super) fn new(lab: &Lab, number: u8) -> Self {
        let name = format!("pod{number}");
        Self {
            address: lab.pod_network.address(number),
            host: lab.host(&name),
            interface: name,
            denied: Vec::new(),
            node: lab.node.clone(),
            network: lab.pod_network,
        }
    }

    pub(super) fn moved_to(self, node: &Host) -> Self {
        Self {
            node: node.clone(),
            ..self
        }
    }

    pub fn plug(&self) {
        self.network.plug(&self.node, self);
    }

    pub fn unplug(&self) {
        self.node.ip(&format!("link delete {}", self.interface));
    }

    /// Those that the CNI's result and the Pod's status have.
    pub fn reported_addresses(&self) -> Vec<IpAddr> {
        match self.network {
            PodNetwork::EksIpv6 => vec![self.address.v6.into()],
            _ => self.address.both().into(),
        }
    }

    pub fn cni_result(&self) -> Value {
        let own = match self.network {
            PodNetwork::Azure => json!({"name": "eth0"}),
            _ => json!({"name": "eth0", "sandbox": self.netns_path()}),
        };
        let on_node = self.network.recorded_interfaces(self).into_iter();
        let interfaces = on_node.map(|name| json!({"name": name})).chain([own]);
        let ips = self
            .reported_addresses()
            .into_iter()
            .map(|address| json!({"address": format!("{address}/{}", if address.is_ipv4() { 24 } else { 64 })}));
        json!({
            "cniVersion": "1.0.0",
            "interfaces": interfaces.collect::<Value>(),
            "ips": ips.collect::<Value>(),
        })
    }
}

impl Deref for Pod {
    type Target = Host;

    fn deref(&self) -> &Host {
        &self.host
    }
}

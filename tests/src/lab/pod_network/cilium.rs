//! Cilium's devices, and programs that forward as its own do.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use super::{
    MAC, PodNetwork,
    program::{Action, Program},
};
use crate::lab::{
    Host, Lab, Pod,
    addresses::{NODE, POD_GATEWAY},
    bpf::PinnedMap,
    tcx::{Direction, Hook},
};

const WHOLE: usize = 16;

pub fn prepare(node: &Host) {
    let (v4, v6) = (POD_GATEWAY.v4, POD_GATEWAY.v6);
    let pods = POD_GATEWAY.sibling(0);
    node.ip(&format!(
        "link add cilium_host address {MAC} arp off type veth peer name cilium_net address {MAC}
         link set cilium_net arp off up
         link set cilium_host up
         address add {v4} dev cilium_host
         address add {v6} dev cilium_host nodad
         route add {v4} dev cilium_host
         route add {}/24 via {v4} dev cilium_host
         route add {}/64 dev cilium_host",
        pods.v4, pods.v6
    ));
}

pub fn attach(network: PodNetwork, node: &Host, pod: &Pod) {
    let index = node.index_of(&pod.interface);
    let to_pod = |action| {
        let own = pod.address.both().into_iter();
        let rules = own.fold(Program::default(), |it, own| it.rule(own, WHOLE, action));
        rules.otherwise(Action::Next)
    };
    let ingress = |device: &str| Hook::new(node, device, Direction::Ingress);
    if !network.skips_the_stack() {
        ingress("cilium_net").attach_last(&to_pod(Action::Redirect(index)));
        ingress(&pod.interface).attach_last(&Program::default().otherwise(Action::Pass));
        return;
    }
    for device in ["cilium_net", "eth0"] {
        ingress(device).attach_last(&to_pod(Action::RedirectToPeer(index)));
    }

    let mut from_pod = Program::default();
    for denied in pod.denied.iter().flat_map(|it| it.both()) {
        from_pod = from_pod.rule(denied, WHOLE, Action::Drop);
    }
    let on_link = ["fe80::", "ff02::"].map(|it| (it.parse().expect("an address"), 2));
    let pods = POD_GATEWAY.both().map(|it| (it, 2));
    let own = NODE.both().map(|it| (it, WHOLE));
    for (address, bytes) in [on_link, pods, own].concat() {
        from_pod = from_pod.rule(address, bytes, Action::Pass);
    }
    for family in NODE.both() {
        let uplink = Action::RedirectToNeighbour(node.index_of("eth0"));
        from_pod = from_pod.rule(family, 0, uplink);
    }
    let direction = match network {
        PodNetwork::CiliumNetkit => Direction::NetkitPeer,
        _ => Direction::Ingress,
    };
    Hook::new(node, &pod.interface, direction).attach_last(&from_pod.otherwise(Action::Pass));
}

/// The map in which Cilium keeps each address's security identity.
pub struct IpCache(PinnedMap);

impl IpCache {
    pub fn pin(lab: &Lab) -> Self {
        let path = pin_path(lab, "cilium_ipcache_v2");
        Self(PinnedMap::new_trie(&lab.node, &path, 24, 24))
    }

    pub fn set(&self, address: IpAddr, identity: u32) {
        let (family, mut key) = match address {
            IpAddr::V4(it) => (1, it.octets().to_vec()),
            IpAddr::V6(it) => (2, it.octets().to_vec()),
        };
        let bits = 32 + 8 * key.len() as u32;
        key.resize(16, 0);
        let key = [&bits.to_ne_bytes(), &[0, 0, 0, family], &key[..]].concat();
        let value = [&identity.to_ne_bytes()[..], &[0; 20]].concat();
        self.0.set(&key, &value);
    }
}

/// Cilium's conntrack tables for all but TCP.
pub struct Conntrack([PinnedMap; 2]);

impl Conntrack {
    pub fn pin(lab: &Lab) -> Self {
        let tables = [("cilium_ct_any4_global", 14), ("cilium_ct_any6_global", 38)];
        Self(tables.map(|(name, key_size)| {
            PinnedMap::new_lru(&lab.node, &pin_path(lab, name), key_size, 56)
        }))
    }

    /// Enters a UDP exchange that `client` began.
    pub fn add_inbound(&self, client: SocketAddr, pod: SocketAddr) {
        let octets = |end: SocketAddr| match end.ip() {
            IpAddr::V4(it) => it.octets().to_vec(),
            IpAddr::V6(it) => it.octets().to_vec(),
        };
        let ports = [pod.port(), client.port()].map(u16::to_be_bytes).concat();
        let key = [octets(client), octets(pod), ports, vec![17, 1]].concat();
        self.0[usize::from(pod.is_ipv6())].set(&key, &[0; 56]);
    }
}

fn pin_path(lab: &Lab, name: &str) -> PathBuf {
    let directory = lab.bpffs().join("tc/globals");
    let made = lab.node.enter(|| fs::create_dir_all(&directory));
    made.expect("a directory in the BPF filesystem");
    directory.join(name)
}

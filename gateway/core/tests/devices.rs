//! Telling pods from uplinks, and whose address is whose, on the shapes that CNIs leave.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use byway_core::endpoints::{
    devices::{DeviceRoles, Role},
    network::{FALLBACK_PAIR, KernelRoute, Link, LinkAddress, LinkKind, Network, Peer},
    source_verification::{Claims, Owners},
};

const NONE: Claims = Claims::new();

#[derive(Default)]
struct Node(Network);

impl Node {
    fn link(
        &mut self,
        name: &str,
        kind: LinkKind,
        controller: Option<u32>,
        address: Option<&str>,
    ) -> u32 {
        let index = self.0.links.len() as u32 + 2;
        let peer = matches!(kind, LinkKind::Veth | LinkKind::Netkit).then_some(Peer {
            netns: index as i32,
            index: 2,
        });
        let addresses = address
            .iter()
            .map(|net| LinkAddress {
                net: net.parse().unwrap(),
                is_usable: true,
            })
            .collect();
        self.0.links.insert(
            index,
            Link {
                index,
                name: name.to_owned(),
                kind,
                controller,
                peer,
                addresses,
                ..Link::default()
            },
        );
        index
    }

    fn route(&mut self, prefix: &str, ifindex: u32, gateway: Option<&str>) {
        let gateway = gateway.map(|gateway| gateway.parse().unwrap());
        self.0.routes.push(KernelRoute {
            prefix: prefix.parse().unwrap(),
            ifindex,
            gateway,
            is_main: true,
            metric: 0,
        });
    }

    fn devices(&self) -> DeviceRoles {
        DeviceRoles::of(&self.0, &BTreeSet::new(), &[])
    }

    fn with_bridge() -> (Self, u32) {
        let mut node = Self::default();
        let bridge = node.link("cni0", LinkKind::Bridge, None, Some("10.244.0.1/24"));
        node.route("10.244.0.0/24", bridge, None);
        (node, bridge)
    }
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn holders(owners: &Owners) -> Vec<(IpAddr, u32)> {
    owners
        .iter()
        .map(|(address, owner)| (address, owner.ifindex))
        .collect()
}

#[test]
fn a_veth_with_a_gateway_is_an_uplink_whatever_its_name() {
    let mut node = Node::default();
    let uplink = node.link("veth0", LinkKind::Veth, None, Some("172.18.0.2/16"));
    node.route("0.0.0.0/0", uplink, Some("172.18.0.1"));
    let pod = node.link("eni1a2b", LinkKind::Veth, None, None);
    node.route("10.0.3.7/32", pod, None);

    let devices = node.devices();
    assert_eq!(
        devices.roles,
        BTreeMap::from([(uplink, Role::Uplink), (pod, Role::Pod)])
    );
    let protected = ["10.0.3.7/32", "172.18.0.2/32"].map(|net| net.parse().unwrap());
    assert_eq!(devices.protected, BTreeSet::from(protected));
}

#[test]
fn with_no_gateway_the_name_or_the_flag_decides() {
    let mut node = Node::default();
    let named = node.link("eth0", LinkKind::Veth, None, Some("192.0.2.2/24"));
    let other = node.link("link1", LinkKind::Veth, None, Some("10.244.1.1/24"));
    assert_eq!(
        node.devices().roles,
        BTreeMap::from([(named, Role::Uplink), (other, Role::Pod)])
    );
    assert_eq!(
        DeviceRoles::of(&node.0, &BTreeSet::new(), &["link1".to_owned()]).roles[&other],
        Role::Uplink
    );
}

#[test]
fn a_bond_is_hooked_and_its_ports_are_not() {
    let mut node = Node::default();
    let bond = node.link("bond0", LinkKind::Other, None, Some("192.0.2.2/24"));
    node.link("eno1", LinkKind::Wire, Some(bond), None);
    assert_eq!(node.devices().roles, BTreeMap::from([(bond, Role::Uplink)]));
}

#[test]
fn layouts_that_byway_cannot_serve_are_reported_once() {
    let (mut node, bridge) = Node::with_bridge();
    node.link("eno1", LinkKind::Wire, Some(bridge), None);
    for number in 0..2 {
        node.link(&format!("veth{number}"), LinkKind::Veth, Some(bridge), None);
    }
    let devices = node.devices();
    assert_eq!(devices.roles, BTreeMap::from([(bridge, Role::Uplink)]));
    let messages: Vec<_> = devices
        .problems
        .iter()
        .map(|problem| &problem.message)
        .collect();
    assert!(
        matches!(messages[..], [shared] if shared.contains("cni0")),
        "{messages:?}"
    );
}

#[test]
fn a_pod_on_a_bridge_keeps_its_first_address_and_gains_no_other() {
    let (mut node, bridge) = Node::with_bridge();
    let [first, second] =
        ["veth1", "veth2"].map(|name| node.link(name, LinkKind::Veth, Some(bridge), None));
    let (devices, mut owners) = (node.devices(), Owners::resume(BTreeMap::new(), 0));
    let (a, b, free) = (ip("10.244.0.2"), ip("10.244.0.3"), ip("10.244.0.9"));

    owners.update(&devices, &NONE, &[(first, vec![a, ip("192.0.2.1")])].into());
    assert_eq!(owners.awaited(&devices, |_| true), [second]);
    owners.update(
        &devices,
        &NONE,
        &[(first, vec![a]), (second, vec![b, a])].into(),
    );
    assert_eq!(owners.awaited(&devices, |_| true), [0; 0]);
    for claimed in [vec![b, free], vec![], vec![free]] {
        owners.update(
            &devices,
            &NONE,
            &[(first, vec![a]), (second, claimed)].into(),
        );
        assert_eq!(holders(&owners), [(a, first), (b, second)]);
    }
}

#[test]
fn an_address_that_two_new_pods_claim_is_neither_s() {
    let (mut node, bridge) = Node::with_bridge();
    let pods = ["veth1", "veth2"].map(|name| node.link(name, LinkKind::Veth, Some(bridge), None));
    let mut owners = Owners::resume(BTreeMap::new(), 0);
    owners.update(
        &node.devices(),
        &NONE,
        &pods.map(|pod| (pod, vec![ip("10.244.0.2")])).into(),
    );
    assert_eq!(holders(&owners), []);
}

#[test]
fn a_reused_address_gets_a_new_generation() {
    let mut node = Node::default();
    let [old, new] = ["cali1", "cali2"].map(|name| node.link(name, LinkKind::Veth, None, None));
    let mut owners = Owners::resume(BTreeMap::new(), u32::MAX);
    let generations = [old, old, new].map(|pod| {
        node.0.routes.clear();
        node.route("10.244.0.2/32", pod, None);
        owners.update(&node.devices(), &NONE, &NONE);
        assert_eq!(holders(&owners), [(ip("10.244.0.2"), pod)]);
        owners.iter().next().unwrap().1.generation
    });
    assert_eq!(generations, [16, 16, 17]);
}

#[test]
fn an_address_outlasts_its_route_and_not_its_interface() {
    let mut node = Node::default();
    let [pod, other] = ["cali1", "cali2"].map(|name| node.link(name, LinkKind::Veth, None, None));
    node.route("10.244.0.2/32", pod, None);
    let mut owners = Owners::resume(BTreeMap::new(), 0);
    owners.update(&node.devices(), &NONE, &NONE);
    let before = owners.clone();

    node.0.routes.clear();
    let forged = [(other, vec![ip("10.244.0.2")])].into();
    owners.update(&node.devices(), &NONE, &forged);
    assert_eq!(owners, before);
    node.0.links.remove(&pod);
    owners.update(&node.devices(), &NONE, &NONE);
    assert_eq!(holders(&owners), []);
}

#[test]
fn the_nodes_address_is_no_pods_even_if_its_route_was_read_first() {
    let mut node = Node::default();
    let pod = node.link("veth1", LinkKind::Veth, None, None);
    node.route("fd00::1/128", pod, None);
    node.route("fd00::2/128", pod, None);
    let mut owners = Owners::resume(BTreeMap::new(), 0);
    owners.update(&node.devices(), &NONE, &NONE);

    node.0.links.get_mut(&pod).unwrap().addresses = vec![LinkAddress {
        net: "fd00::1/128".parse().unwrap(),
        is_usable: true,
    }];
    owners.update(&node.devices(), &NONE, &NONE);
    assert_eq!(holders(&owners), [(ip("fd00::2"), pod)]);
}

#[test]
fn with_no_route_the_runtime_outweighs_what_a_namespace_shows() {
    let mut node = Node::default();
    let [pod, forger] = ["lxc1", "lxc2"].map(|name| node.link(name, LinkKind::Netkit, None, None));
    let (devices, mut owners) = (node.devices(), Owners::resume(BTreeMap::new(), 0));
    let (a, b, free) = (ip("10.244.0.2"), ip("10.244.0.3"), ip("10.244.0.9"));
    let shown = [(forger, vec![a, b, free, ip("fe80::1")])].into();
    owners.update(&devices, &NONE, &shown);
    assert_eq!(holders(&owners), [a, b, free].map(|it| (it, forger)));
    assert_eq!(owners.awaited(&devices, |_| true), [pod, forger]);
    assert_eq!(owners.awaited(&devices, |_| false), [pod]);

    owners.update(
        &devices,
        &[(pod, vec![a]), (forger, vec![b])].into(),
        &shown,
    );
    assert_eq!(holders(&owners), [(a, pod), (b, forger)]);
}

#[test]
fn a_route_outweighs_a_record_that_is_left_over() {
    let mut node = Node::default();
    let pod = node.link("cali1", LinkKind::Veth, None, None);
    node.route("10.244.0.2/32", pod, None);
    let mut owners = Owners::resume(BTreeMap::new(), 0);
    let recorded = [(pod, vec![ip("10.244.0.9")])].into();
    owners.update(&node.devices(), &recorded, &NONE);
    assert_eq!(holders(&owners), [(ip("10.244.0.2"), pod)]);
}

#[test]
fn ciliums_pod_range_is_protected() {
    let mut node = Node::default();
    let host = node.link("cilium_host", LinkKind::Veth, None, Some("10.0.0.80/32"));
    node.0.links.get_mut(&host).unwrap().peer = None;
    node.route("10.0.0.0/24", host, Some("10.0.0.80"));
    let devices = node.devices();
    assert_eq!(devices.roles, BTreeMap::new());
    assert!(devices.protected.contains(&"10.0.0.0/24".parse().unwrap()));
}

#[test]
fn an_uplink_on_open_vswitch_matters_only_beside_pods() {
    let mut node = Node::default();
    let switch = node.link("ovs-system", LinkKind::OpenVswitch, None, None);
    let wire = node.link("eno1", LinkKind::Wire, Some(switch), None);
    assert_eq!(node.devices().switched_uplink, None);
    let pod = node.link("1a2b_h", LinkKind::Veth, Some(switch), None);
    assert_eq!(node.devices().roles, BTreeMap::from([(pod, Role::Pod)]));
    assert_eq!(node.devices().switched_uplink, Some(wire));
    node.0.links.remove(&wire);
    assert_eq!(node.devices().switched_uplink, None);
}

#[test]
fn a_shapers_device_gets_no_hook_since_it_comes_before_the_firewall() {
    let mut node = Node::default();
    node.link("bwp1a2b", LinkKind::Ifb, None, None);
    assert_eq!(node.devices().roles, BTreeMap::new());
}

#[test]
fn a_route_by_way_of_a_pod_and_a_tap_on_its_bridge_leave_it_a_pod() {
    let (mut node, bridge) = Node::with_bridge();
    node.link("tap0", LinkKind::Other, Some(bridge), None);
    let bridged = node.link("veth1", LinkKind::Veth, Some(bridge), None);
    let router = node.link("cali1", LinkKind::Veth, None, None);
    node.route("10.77.0.0/24", router, Some("10.244.9.2"));
    assert_eq!(
        node.devices().roles,
        BTreeMap::from([(bridged, Role::Pod), (router, Role::Pod)])
    );
}

#[test]
fn a_users_tunnel_may_have_the_name_of_byways_own_device() {
    let mut node = Node::default();
    let tunnel = node.link("byway0", LinkKind::Other, None, None);
    assert_eq!(
        node.devices().roles,
        BTreeMap::from([(tunnel, Role::Uplink)])
    );
    assert_eq!(node.0.own_pair(FALLBACK_PAIR), None);
}

#[test]
fn what_stops_a_first_packet_short_of_the_hook_is_reported() {
    let mut node = Node::default();
    let uplink = node.link("eno1", LinkKind::Wire, None, Some("192.0.2.2/24"));
    node.route("192.0.2.0/24", uplink, None);
    node.route("0.0.0.0/0", uplink, Some("192.0.2.1"));
    node.0.dead_ends.push("100.64.0.0/10".parse().unwrap());
    let obstacles = |prefix: &str| {
        node.devices().obstacles(&node.0, |net| {
            [prefix.parse().unwrap()]
                .into_iter()
                .filter(move |it| net.contains(it))
        })
    };
    assert!(obstacles("100.64.0.7/32")[0].message.contains("blackhole"));
    assert!(
        obstacles("192.0.2.9/32")[0]
            .message
            .contains("own subnet 192.0.2.0/24")
    );
    assert_eq!(
        (obstacles("0.0.0.0/0"), obstacles("198.51.100.0/24")),
        (vec![], vec![])
    );
}

//! The node's interfaces and pods, as last read.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use anyhow::Result;
use bytemuck::Zeroable;
use byway_config::Config;
use byway_core::endpoints::{
    devices::{DeviceRoles, Role},
    identity::Attachment,
    network::{Framing, LinkKind, Network, RELAY},
    source_verification::{Claims, Owner, Owners},
};
use byway_datapath::{FlowTable, Inspector, Pins, net::Netlink};
use byway_ebpf::{
    address::{Address, family},
    flow::side,
    routing::{Node, Prefix, Uplink},
};

/// Nothing tells the node when a pod with no route gets its address, so it asks, less and less often.
const FIRST_POLL: Duration = Duration::from_millis(10);
const LAST_POLL: Duration = Duration::from_secs(2);
/// Longer than a CNI takes between a pod's first address and its second.
const NEW_FOR: Duration = Duration::from_secs(5);

pub struct Topology {
    pub network: Network,
    pub devices: DeviceRoles,
    pub owners: Owners,
    /// What the namespaces of pods that lacked an address showed at the last poll.
    shown: Claims,
    /// When each pod's interface was first seen.
    first_seen: BTreeMap<u32, Duration>,
    /// When to ask the pods that have no address yet, and how long the wait until then is.
    poll: Option<(Duration, Duration)>,
}

impl Topology {
    /// Pods keep their generations, or their flows would be taken for those of pods that are gone.
    pub fn resume(pins: &Pins, flows: &FlowTable) -> Result<Self> {
        let mut owners = BTreeMap::new();
        flows.for_each(|_, flow| {
            if flow.original.side == side::POD {
                owners.insert(
                    flow.original.sender().ip(),
                    Owner {
                        ifindex: flow.origin.ifindex,
                        generation: flow.origin.generation,
                    },
                );
            }
        })?;
        // Another release may have laid this table out differently; the flows then have to do.
        for (key, source) in Inspector::open(pins)
            .and_then(|kernel| kernel.sources())
            .unwrap_or_default()
        {
            owners.insert(
                key.ip(),
                Owner {
                    ifindex: key.ifindex(),
                    generation: source.generation,
                },
            );
        }
        let (network, devices, shown, first_seen) = Default::default();
        Ok(Self {
            network,
            devices,
            owners: Owners::resume(owners, rand::random()),
            shown,
            first_seen,
            poll: None,
        })
    }

    pub fn assign_roles(&mut self, config: &Config, uplinks: &[String]) {
        let exits = config
            .exits
            .values()
            .filter_map(|exit| exit.device())
            .collect();
        // An uplink stays one when it loses its routes.
        let known = self
            .devices
            .roles
            .iter()
            .filter(|(_, role)| **role == Role::Uplink);
        let known = known
            .filter_map(|(ifindex, _)| self.network.links.get(ifindex))
            .filter(|link| link.controller.is_none());
        let uplinks: Vec<String> = known
            .map(|link| &link.name)
            .chain(uplinks)
            .cloned()
            .collect();
        let devices = DeviceRoles::of(&self.network, &exits, &uplinks);
        if devices.pod_ranges != self.devices.pod_ranges {
            self.poll_now();
        }
        self.devices = devices;
    }

    pub fn poll_now(&mut self) {
        self.poll = Some((Duration::ZERO, FIRST_POLL / 2));
    }

    pub fn next_poll(&self) -> Option<Duration> {
        self.poll.map(|(at, _)| at)
    }

    /// Returns whether an address changed hands.
    pub async fn verify_addresses(
        &mut self,
        netlink: &Netlink,
        attachments: &[Attachment],
        now: Duration,
    ) -> bool {
        let before = self.owners.clone();
        let pods = self.devices.pod_ranges.keys();
        self.first_seen = pods
            .map(|pod| (*pod, self.first_seen.get(pod).copied().unwrap_or(now)))
            .collect();
        let recorded = Attachment::addresses_by_interface(attachments, &self.network);
        self.owners.update(&self.devices, &recorded, &self.shown);
        if let Some((_, waited)) = self.poll.filter(|(at, _)| *at <= now) {
            self.shown.clear();
            for ifindex in self.awaited(now) {
                if let Some(peer) = self.network.links.get(&ifindex).and_then(|link| link.peer) {
                    self.shown.insert(ifindex, netlink.addresses_of(peer).await);
                }
            }
            self.owners.update(&self.devices, &recorded, &self.shown);
            let wait = (waited * 2).min(LAST_POLL);
            self.poll = (!self.awaited(now).is_empty()).then_some((now + wait, wait));
        }
        self.owners != before
    }

    fn awaited(&self, now: Duration) -> Vec<u32> {
        let is_new = |pod| (self.first_seen.get(&pod)).is_some_and(|at| now < *at + NEW_FOR);
        self.owners.awaited(&self.devices, is_new)
    }

    pub fn uplinks(&self, config: &Config, has_virtual_ips: bool) -> BTreeMap<u32, Uplink> {
        let uplink = |(ifindex, role): (&u32, &Role)| {
            let link = self
                .network
                .links
                .get(ifindex)
                .filter(|_| *role != Role::Pod)?;
            let link_header_len = if link.framing == Framing::Ethernet {
                14
            } else {
                0
            };
            Some((
                *ifindex,
                Uplink {
                    link_header_len,
                    has_flows: (*role == Role::Exit || has_virtual_ips).into(),
                    is_fallback: (*role == Role::Fallback).into(),
                    is_exclusive: (config.exits.values())
                        .any(|exit| {
                            exit.exclusive && exit.device().is_some_and(|it| link.is_named(it))
                        })
                        .into(),
                    is_relay: (*role == Role::Exit && link.name == RELAY.near).into(),
                    is_xfrm: (link.kind == LinkKind::Xfrm).into(),
                    replies_to: (self.network.tailscale_device())
                        .filter(|_| *role == Role::Fallback)
                        .map_or(0, |device| device.index),
                },
            ))
        };
        self.devices.roles.iter().filter_map(uplink).collect()
    }

    /// The uplink by which pods' packets may leave without passing the node's stack. OVN-Kubernetes
    /// says in `ovn_gateway_mode` whether they do, and an administrator by naming the switch's port.
    pub fn bypass(&self, ovn_gateway_mode: Option<&str>, named_uplinks: &[String]) -> Option<&str> {
        let mut named = named_uplinks
            .iter()
            .filter_map(|it| self.network.link_named(it));
        let passes_the_stack = match ovn_gateway_mode {
            Some(mode) => mode == "local",
            None => named.any(|link| link.kind == LinkKind::OpenVswitch),
        };
        let uplink = self.devices.switched_uplink.filter(|_| !passes_the_stack);
        uplink.map(|ifindex| self.name_of(ifindex))
    }

    pub fn node(&self, is_bypassed: bool) -> Node {
        let mut links = self.network.links.values();
        let mut node = Node {
            is_bypassed: is_bypassed.into(),
            has_netkit: links.any(|link| link.kind == LinkKind::Netkit).into(),
            ..Node::zeroed()
        };
        let uplinks = self.devices.routed_uplinks(&self.network);
        for (place, ifindex) in node.routed_uplinks.iter_mut().zip(uplinks) {
            *place = ifindex;
        }
        node
    }

    /// Cilium may masquerade in a program that runs after ours.
    pub fn masquerade_addresses(&self) -> BTreeMap<Prefix, Address> {
        let mut addresses = BTreeMap::new();
        if self.network.link_named("cilium_host").is_none() {
            return addresses;
        }
        let uplinks = self.devices.routed_uplinks(&self.network).into_iter();
        for link in uplinks.filter_map(|ifindex| self.network.links.get(&ifindex)) {
            for address in link.addresses.iter().filter(|it| it.is_usable) {
                let address = address.net.addr();
                let key = Prefix::host(link.index, family::of(address), Address::default());
                addresses.entry(key).or_insert(address.into());
            }
        }
        addresses
    }

    /// An address of the node that `pod` can be sent to.
    pub fn address_for(&self, pod: IpAddr) -> Option<IpAddr> {
        let links = self.network.links.values().filter(|link| link.is_up);
        let usable = links
            .flat_map(|link| &link.addresses)
            .filter(|address| address.is_usable);
        usable
            .map(|address| address.net.addr())
            .find(|address| address.is_ipv4() == pod.is_ipv4())
    }

    pub fn name_of(&self, ifindex: u32) -> &str {
        self.network
            .links
            .get(&ifindex)
            .map_or("?", |link| &link.name)
    }
}

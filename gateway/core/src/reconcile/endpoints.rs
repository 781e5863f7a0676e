//! The node's interfaces and pods, as last read.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    sync::Arc,
    time::Duration,
};

use bytemuck::Zeroable;
use byway_config::{Config, Exit, problem::Problem};
use byway_ebpf::{
    address::{Address, family},
    dns::Situation,
    routing::{Node, Prefix, Uplink},
};

use crate::{
    endpoints::{
        devices::{DeviceRoles, HookState, Role},
        identity::{Attachment, Evidence, Identities, PodSource},
        network::{Framing, Link, LinkKind, Network, Peer, RELAY},
        pods::Pod,
        source_verification::{Claims, Owners},
    },
    exits::Health,
};

/// Nothing tells the node when a pod with no route gets its address, so it asks, less and less often.
const FIRST_POLL: Duration = Duration::from_millis(10);
const LAST_POLL: Duration = Duration::from_secs(2);
/// Longer than a CNI takes between a pod's first address and its second.
const NEW_FOR: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Endpoints {
    pub network: Arc<Network>,
    pub devices: DeviceRoles,
    pub owners: Owners,
    /// The devices by which other nodes' flows leave.
    pub serving: BTreeSet<u32>,
    /// The addresses that have left a pod whose conntrack entries are still to be deleted.
    pub released: BTreeSet<IpAddr>,
    pub identities: Identities,
    /// Cilium's, if a route depends on the pod.
    pub security_identities: BTreeMap<IpAddr, u32>,
    attachments: Vec<Attachment>,
    /// The last two, in Unix seconds. A change of the network that came before the older one has been seen.
    ticks: [Option<i64>; 2],
    /// What the namespaces of pods that lacked an address showed at the last poll.
    shown: Claims,
    /// When each pod's interface was first seen.
    first_seen: BTreeMap<u32, Duration>,
    /// When to ask the pods that have no address yet, and how long the wait until then is.
    poll: Option<(Duration, Duration)>,
}

impl Endpoints {
    pub fn resume(owners: Owners, identities: Identities) -> Self {
        Self {
            owners,
            identities,
            ..Self::default()
        }
    }

    /// Returns whether that changes what is never captured.
    pub fn assign_roles(&mut self, config: &Config, uplinks: &[String], health: &Health) -> bool {
        let is_default = |link: &&Link| {
            self.network
                .default_routes()
                .any(|it| it.ifindex == link.index)
        };
        let served = health
            .gateways()
            .filter_map(|(_, it)| self.network.link_named(it.device.as_ref()?));
        let served = Vec::from_iter(served);
        self.serving = served.iter().map(|it| it.index).collect();
        let tunnels = served
            .into_iter()
            .filter(|it| !is_default(it))
            .map(|it| &*it.name);
        let exits = config
            .exits
            .values()
            .filter_map(Exit::device)
            .chain(tunnels)
            .collect();
        // An uplink stays one when it loses its routes.
        let known = self.devices.with_role(Role::Uplink);
        let known = known.filter_map(|ifindex| self.network.links.get(&ifindex));
        let known = known.filter(|link| link.controller.is_none());
        let uplinks = Vec::from_iter(known.map(|link| &link.name).chain(uplinks).cloned());
        let devices = DeviceRoles::of(&self.network, &exits, &uplinks);
        if devices.pod_ranges != self.devices.pod_ranges {
            self.poll_now();
        }
        std::mem::replace(&mut self.devices, devices).protected != self.devices.protected
    }

    pub fn take_attachments(&mut self, attachments: Vec<Attachment>) {
        self.attachments = attachments;
        self.poll_now();
    }

    fn poll_now(&mut self) {
        self.poll = Some((Duration::ZERO, FIRST_POLL / 2));
    }

    pub fn next_poll(&self) -> Option<Duration> {
        self.poll.map(|(at, _)| at)
    }

    /// Returns whether an address changed hands.
    pub fn update_owners(&mut self) -> bool {
        let before = self.owners.clone();
        let recorded = Attachment::addresses_by_interface(&self.attachments, &self.network);
        self.owners.update(&self.devices, &recorded, &self.shown);
        let lost = before
            .iter()
            .filter(|it| self.owners.of(it.0) != Some(it.1));
        self.released.extend(lost.map(|(address, _)| address));
        self.owners != before
    }

    /// `None` unless a poll is due.
    pub fn interfaces_to_ask(&mut self, now: Duration) -> Option<Vec<(u32, Peer)>> {
        let pods = self.devices.pod_ranges.keys();
        self.first_seen = pods
            .map(|pod| (*pod, self.first_seen.get(pod).copied().unwrap_or(now)))
            .collect();
        self.poll.filter(|(at, _)| *at <= now)?;
        let with_peer = |ifindex| Some((ifindex, self.network.links.get(&ifindex)?.peer?));
        let awaited = self.awaited(now).into_iter();
        Some(awaited.filter_map(with_peer).collect())
    }

    /// Returns whether an address changed hands.
    pub fn take_shown(&mut self, shown: Claims, now: Duration) -> bool {
        self.shown = shown;
        let has_changed = self.update_owners();
        let wait = self.poll.map_or(FIRST_POLL, |it| LAST_POLL.min(it.1 * 2));
        self.poll = (!self.awaited(now).is_empty()).then_some((now + wait, wait));
        has_changed
    }

    /// Each with whether another pod has it by now.
    pub fn released_addresses(&self) -> Option<BTreeMap<IpAddr, bool>> {
        let with_holder = |address: &IpAddr| (*address, self.owners.of(*address).is_some());
        let released = self.released.iter().map(with_holder);
        (!self.released.is_empty()).then(|| released.collect())
    }

    pub fn families(&self) -> BTreeSet<u8> {
        self.owners.iter().map(|it| family::of(it.0)).collect()
    }

    pub fn tick(&mut self, unix_seconds: u64) {
        self.ticks = [self.ticks[1], Some(unix_seconds.cast_signed())];
    }

    pub fn identify(&mut self, pods: &[Pod], unix_seconds: u64) {
        let mut identities = std::mem::take(&mut self.identities);
        identities.update(&Evidence {
            confirmed_at: self.ticks[0],
            ..self.evidence(pods, unix_seconds)
        });
        self.identities = identities;
    }

    pub fn identity_problems(
        &self,
        pods: &[Pod],
        are_needed: bool,
        unix_seconds: u64,
    ) -> Vec<Problem> {
        self.identities
            .problems(&self.evidence(pods, unix_seconds), are_needed)
    }

    fn evidence<'a>(&'a self, pods: &'a [Pod], unix_seconds: u64) -> Evidence<'a> {
        Evidence {
            network: &self.network,
            owners: &self.owners,
            attachments: &self.attachments,
            pods,
            now: unix_seconds.cast_signed(),
            confirmed_at: None,
        }
    }

    pub fn sources(&self) -> Vec<PodSource> {
        let sources = self.owners.iter().map(|(address, owner)| PodSource {
            key: Prefix::new(owner.ifindex, address, 128),
            generation: owner.generation,
            sender: self.identities.sender(address),
        });
        sources.collect()
    }

    /// Those whose CNI has finished.
    pub fn recorded_interfaces(&self) -> BTreeSet<u32> {
        let recorded = self.attachments.iter().flat_map(|it| &it.addresses);
        let owners = recorded.filter_map(|address| self.owners.of(*address));
        owners.map(|owner| owner.ifindex).collect()
    }

    fn awaited(&self, now: Duration) -> Vec<u32> {
        let is_new = |pod| (self.first_seen.get(&pod)).is_some_and(|at| now < *at + NEW_FOR);
        self.owners.awaited(&self.devices, is_new)
    }

    pub fn uplinks(&self, config: &Config, has_virtual_ips: bool) -> BTreeMap<u32, Uplink> {
        let tailscale = self.network.tailscale_device().map_or(0, |it| it.index);
        let uplink = |(ifindex, &role): (&u32, &Role)| {
            let link = self
                .network
                .links
                .get(ifindex)
                .filter(|_| role != Role::Pod)?;
            let is_ethernet = link.framing == Framing::Ethernet;
            let uplink = Uplink {
                link_header_len: if is_ethernet { 14 } else { 0 },
                has_flows: (role == Role::Exit
                    || has_virtual_ips
                    || self.serving.contains(ifindex))
                .into(),
                gateway_exit: link.gateway_exit().unwrap_or(0),
                serves_nodes: self.serving.contains(ifindex).into(),
                is_fallback: (role == Role::Fallback).into(),
                is_exclusive: config
                    .exits
                    .values()
                    .any(|it| link.is_exclusive_to(it))
                    .into(),
                is_relay: (role == Role::Exit && link.name == RELAY.near).into(),
                is_xfrm: (link.kind == LinkKind::Xfrm).into(),
                is_exit: (role == Role::Exit).into(),
                replies_to: if role == Role::Fallback { tailscale } else { 0 },
            };
            Some((*ifindex, uplink))
        };
        self.devices.roles.iter().filter_map(uplink).collect()
    }

    /// OVN-Kubernetes says in `ovn_gateway_mode` whether pods' packets pass the stack, and
    /// an administrator by naming the switch's port.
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

    pub fn node(&self, is_bypassed: bool, lacks_pod_egress_hooks: bool) -> Node {
        let mut links = self.network.links.values();
        let mut node = Node {
            is_bypassed: is_bypassed.into(),
            has_netkit: links.any(|link| link.kind == LinkKind::Netkit).into(),
            lacks_pod_egress_hooks: lacks_pod_egress_hooks.into(),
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
        if !self.has_cilium() {
            return addresses;
        }
        let uplinks = self.devices.routed_uplinks(&self.network).into_iter();
        for link in uplinks.filter_map(|ifindex| self.network.links.get(&ifindex)) {
            for address in link.usable_addresses().map(|net| net.addr()) {
                let key = Prefix::host(link.index, family::of(address), Address::default());
                addresses.entry(key).or_insert(address.into());
            }
        }
        addresses
    }

    /// All of it that does not follow from the routes.
    pub fn dns_situation(
        &self,
        hooks: Option<&HookState>,
        lacks_pod_egress_hooks: bool,
    ) -> Situation {
        let is_pod = |ifindex: &u32| self.devices.roles.get(ifindex) == Some(&Role::Pod);
        let is_known = |ifindex: &&u32| {
            !is_pod(ifindex) || hooks.is_none_or(|it| it.complete.contains(ifindex))
        };
        let mut situation = Situation {
            may_skip_pod_egress: (self.has_cilium() || lacks_pod_egress_hooks).into(),
            lacks_pod_egress_hooks: lacks_pod_egress_hooks.into(),
            has_dns_proxy: self.has_cilium().into(),
            newest_link: self
                .network
                .links
                .keys()
                .rfind(is_known)
                .copied()
                .unwrap_or(u32::MAX),
            ..Situation::default()
        };
        let pods = self
            .devices
            .with_role(Role::Pod)
            .filter_map(|it| self.network.links.get(&it));
        let bridges = pods.filter_map(|pod| self.network.links.get(&pod.controller?));
        let bridges = BTreeSet::from_iter(
            bridges
                .filter(|it| it.kind == LinkKind::Bridge)
                .map(|it| it.index),
        );
        for (place, ifindex) in situation
            .pod_bridges
            .iter_mut()
            .zip(bridges.into_iter().rev())
        {
            *place = ifindex;
        }
        situation
    }

    pub fn has_cilium(&self) -> bool {
        self.network.link_named("cilium_host").is_some()
    }

    pub fn name_of(&self, ifindex: u32) -> &str {
        self.network.links.get(&ifindex).map_or("?", |it| &it.name)
    }
}

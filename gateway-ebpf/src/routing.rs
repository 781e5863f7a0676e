//! The tables that the agent derives: who sends, which route applies, and where its exit is.
//!
//! A lookup has two steps. `DESTINATIONS` maps an address to a group, which stands for the routes
//! that cover it. `RULES` maps a group, a class of sender and a port to the route that wins.

use core::net::IpAddr;

use bytemuck::{Pod, Zeroable};

use crate::{
    address::{Address, family},
    flow::Traffic,
};

pub const MAX_VIA: usize = 4;

/// Senders of one class get the same verdicts.
pub mod class {
    /// Applies to each pod whose own class has no rule in the group.
    pub const ANY_POD: u32 = 0;
    pub const HOST: u32 = 1;
    pub const UNIDENTIFIED: u32 = 2;
    pub const FIRST_POD: u32 = 3;
}

pub mod action {
    pub const DIRECT: u8 = 0;
    pub const FORWARD: u8 = 1;
    /// Drop with no answer until the pod is known.
    pub const HOLD: u8 = 2;
    pub const REFUSE_BROKEN: u8 = 3;
    pub const REFUSE_NO_TARGET: u8 = 4;
    pub const REFUSE_NOT_ALLOWED: u8 = 5;
}

/// The key of `DESTINATIONS` and `NEXT_HOPS`, and, at full length, of `SOURCES`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Prefix {
    /// Counts the bits of `scope` too.
    pub bits: u32,
    /// The interface, if any, and the family in the lowest bit.
    pub scope: u32,
    pub address: Address,
}

impl Prefix {
    #[inline(always)]
    pub fn host(ifindex: u32, family: u8, address: Address) -> Self {
        Self {
            bits: 32 + 128,
            scope: ifindex << 1 | u32::from(family),
            address,
        }
    }

    pub fn new(ifindex: u32, address: IpAddr, len: u8) -> Self {
        Self {
            bits: 32 + u32::from(len),
            ..Self::host(ifindex, family::of(address), address.into())
        }
    }

    /// The key in `SOURCES` of what Cilium's proxy dials for the pods with that security identity.
    #[inline(always)]
    pub fn of_cilium_identity(family: u8, identity: u32) -> Self {
        Self::host(0, family, Address(0, identity.into()))
    }

    pub fn ifindex(&self) -> u32 {
        self.scope >> 1
    }

    pub fn family(&self) -> u8 {
        (self.scope & 1) as u8
    }

    pub fn ip(&self) -> IpAddr {
        self.address.to_ip(self.family())
    }

    pub fn prefix_len(&self) -> u8 {
        self.bits.saturating_sub(32) as u8
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Destination {
    /// For a virtual IP: its name's own address.
    pub true_address: Address,
    /// Zero: no route covers it.
    pub group: u32,
    /// The uplink hook may need to know the pod, so even what goes direct takes a ticket.
    pub identify: u16,
    /// Some route does more with pods' packets than count them or let them go direct.
    pub captures_pods: u16,
    /// It is a name's address or virtual IP, which stays for as long as it is used.
    pub is_of_name: u32,
    /// For such a one, in units of [`USE_TICK`].
    pub last_used: u32,
}

/// In nanoseconds.
pub const USE_TICK: u64 = 1 << 28;

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct RuleKey {
    /// How much of the rest must match.
    pub bits: u32,
    pub group: u32,
    pub class: u32,
    pub protocol: u16,
    pub port: [u8; 2],
}

impl RuleKey {
    /// Group and class: every protocol and port.
    pub const ALL_PORTS: u32 = 64;
    pub const ONE_PORT: u32 = 96;

    #[inline(always)]
    pub fn new(bits: u32, group: u32, class: u32, protocol: u8, port: u16) -> Self {
        Self {
            bits,
            group,
            class,
            protocol: protocol.into(),
            port: port.to_be_bytes(),
        }
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Rule {
    pub route: u64,
    /// A route in `observe` mode that would have won, or zero.
    pub observer: u64,
    /// In order of preference; zero ends the list.
    pub exits: [u64; MAX_VIA],
    /// Unset or zero: as dialled, or for a virtual IP its true address.
    pub to: Address,
    pub to_port: u16,
    /// One of [`action`].
    pub action: u8,
    pub direct_on_failure: u8,
    pub is_virtual_ip: u8,
    /// There is no address to lead to, so only a proxy, which is given the name, can take it.
    pub needs_proxy: u8,
    /// For a virtual IP. Without one, what would go direct is refused.
    pub has_true_address: u8,
    /// For a name: bits of [`crate::dns::lookup`].
    pub lookup: u8,
}

impl Rule {
    /// Many virtual IPs share a rule, so their addresses are in `DESTINATIONS`.
    #[inline(always)]
    pub fn leads_to_true_address(&self) -> bool {
        self.is_virtual_ip != 0 && self.needs_proxy == 0 && self.to.is_unset()
    }
}

/// A pod's verified address.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Source {
    pub class: u32,
    pub generation: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct ExitKey {
    pub exit: u64,
    pub family: u64,
}

/// An exit that can forward a family. One that cannot has no entry.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Exit {
    pub address: Address,
    pub ifindex: u32,
    /// One of [`crate::flow::delivery`].
    pub delivery: u8,
    /// It was down a moment ago, so it serves only routes that have no other.
    pub is_held_down: u8,
    /// For a proxy: where the agent's relay listens.
    pub relay_port: u16,
}

/// A device by which traffic leaves the node. What arrives by any other comes from a pod.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Uplink {
    pub link_header_len: u16,
    /// It is an exit, or virtual IPs may go direct by it.
    pub has_flows: u8,
    /// byway's own device, which stands in for a missing default route.
    pub is_fallback: u8,
    /// Pods enter it only by a route.
    pub is_exclusive: u8,
    /// It leads to the agent's relay.
    pub is_relay: u8,
    pub is_xfrm: u8,
    pub is_exit: u8,
    /// For the fallback device: the index of Tailscale's, or zero.
    pub replies_to: u32,
    /// For a gateway exit's own device: that exit's [short id](crate::gateway::short_id).
    pub gateway_exit: u32,
    /// Other nodes' flows leave by it.
    pub serves_nodes: u32,
}

impl Uplink {
    /// An Ethernet device that is nothing but a way out.
    pub const PLAIN: Self = Self {
        link_header_len: 14,
        has_flows: 0,
        is_fallback: 0,
        is_exclusive: 0,
        is_relay: 0,
        is_xfrm: 0,
        is_exit: 0,
        replies_to: 0,
        gateway_exit: 0,
        serves_nodes: 0,
    };
}

/// The node's own UDP to these is never captured: VXLAN's, Linux's default for VXLAN, and Geneve's.
pub const OVERLAY_PORTS: [u16; 3] = [4789, 8472, 6081];

pub const MAX_ROUTED_UPLINKS: usize = 256;

/// The one entry of `NODE`.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Node {
    /// Pods' packets may leave the node past every uplink's hook.
    pub is_bypassed: u32,
    pub has_netkit: u32,
    /// Some pods have no hook on their egress, which would note the datagrams that reach them.
    pub lacks_pod_egress_hooks: u32,
    /// The devices by which a first packet may leave. Zero ends the list.
    pub routed_uplinks: [u32; MAX_ROUTED_UPLINKS],
}

/// A route's totals. A flow's traffic is added when the flow ends.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct RouteCounters {
    pub flows: u64,
    pub refused: u64,
    pub out: Traffic,
    pub back: Traffic,
}

/// A connection that a route in `observe` mode would have won.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Observation {
    pub route: u64,
    pub first_seen: u64,
    /// Of a TCP connection, only the SYN is seen.
    pub last_seen: u64,
    pub first_sequence: u64,
}

impl Observation {
    #[inline(always)]
    pub fn expires(&self) -> u64 {
        self.last_seen + 120 * 1_000_000_000
    }
}

/// The values of `OWN_SOCKETS`.
pub mod socket_use {
    pub const AGENT: u8 = 1;
    /// The explicit proxy's, going direct for a pod. It must not enter an exclusive exit.
    pub const FOR_POD: u8 = 2;
}

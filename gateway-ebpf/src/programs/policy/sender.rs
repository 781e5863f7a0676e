//! Telling, at an uplink, who sent a packet.

use byway_ebpf::{
    flow::generation,
    routing::{OVERLAY_PORTS, Prefix, Source, class},
};

use super::{cilium, ticket};
use crate::common::{
    maps::{OWN_SOCKETS, SOURCES, UPLINKS, entry, node},
    packet::Kind,
    scratch::Scratch,
    skb::Skb,
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sender {
    /// `scratch.ticket` says which pod.
    Pod,
    UnidentifiedPod,
    Host,
    /// Passing through from another uplink, a tunnel's transport, or the agent's own.
    Exempt,
}

#[inline(never)]
pub fn is_pod(skb: Skb, scratch: &mut Scratch) -> bool {
    match skb.ingress_ifindex() {
        // A netkit device's program may redirect a packet before it has arrived anywhere.
        0 => node().is_some_and(|node| node.has_netkit != 0) && !has_own_source(skb, scratch),
        arrived_by => UPLINKS.get_ptr(arrived_by).is_none(),
    }
}

#[inline(always)]
fn has_own_source(skb: Skb, scratch: &mut Scratch) -> bool {
    let tuple = &scratch.packet.tuple;
    !skb.forwards_to(tuple.source, &mut scratch.buffer)
}

/// Also what a proxy on the node sends for a pod.
#[inline(always)]
pub fn may_be_pod(skb: Skb, scratch: &mut Scratch) -> bool {
    // When the stack fragments an IPv6 packet anew, the fragments forget where it arrived.
    let is_refragmented = |scratch: &Scratch| {
        scratch.packet.is_first_fragment && !scratch.packet.is_v4() && skb.socket_cookie() == 0
    };
    is_pod(skb, scratch)
        || (skb.ingress_ifindex() == 0 && (is_refragmented(scratch) || cilium::is_from_proxy(skb)))
}

#[inline(never)]
pub fn identify(skb: Skb, scratch: &mut Scratch) -> Sender {
    if may_be_pod(skb, scratch) {
        return if ticket::redeem(skb, scratch) {
            Sender::Pod
        } else {
            Sender::UnidentifiedPod
        };
    }
    // Tailscale and wg-quick mark their own sockets, to keep them out of their own tunnels.
    let is_exempt = skb.ingress_ifindex() != 0
        || skb.socket_mark() != 0
        || OWN_SOCKETS.get_ptr(skb.socket_cookie()).is_some()
        || is_overlay(scratch)
        || is_ip_tunnel(scratch)
        || is_wireguard(skb, scratch);
    if is_exempt {
        Sender::Exempt
    } else {
        Sender::Host
    }
}

#[inline(always)]
fn is_overlay(scratch: &Scratch) -> bool {
    let [a, b, c] = OVERLAY_PORTS.map(|port| port == scratch.packet.tuple.destination_port);
    scratch.packet.kind == Kind::Udp && (a || b || c)
}

/// IP in IP in either family, GRE, ESP or AH.
#[inline(always)]
fn is_ip_tunnel(scratch: &Scratch) -> bool {
    matches!(scratch.packet.tuple.protocol, 4 | 41 | 47 | 50 | 51)
}

/// Known by its message type, three zero bytes, and its length or the empty half of its counter.
#[inline(always)]
fn is_wireguard(skb: Skb, scratch: &Scratch) -> bool {
    let payload = scratch.packet.l4 + 8;
    let mut words = [0u32; 4];
    if scratch.packet.kind != Kind::Udp || skb.load(payload, &mut words).is_err() {
        return false;
    }
    match (u32::from_le(words[0]), skb.len() - payload) {
        (1, 148) | (2, 92) | (3, 64) => true,
        (4, 32..) => words[3] == 0,
        _ => false,
    }
}

impl Sender {
    #[inline(always)]
    pub fn generation(self, scratch: &Scratch) -> u32 {
        match self {
            Self::Pod => scratch.ticket.origin.generation,
            Self::Host => generation::HOST,
            Self::UnidentifiedPod | Self::Exempt => generation::UNIDENTIFIED,
        }
    }

    /// Looked up anew, since a ticket may be from the programs of the agent before this one.
    #[inline(always)]
    pub fn class(self, skb: Skb, scratch: &mut Scratch) -> u32 {
        let (ticket, family) = (&scratch.ticket, scratch.packet.tuple.family);
        scratch.prefix = match self {
            Self::Pod => Prefix::host(ticket.origin.ifindex, family, ticket.tuple.source),
            Self::Host => return class::HOST,
            _ => Prefix::of_cilium_identity(family, cilium::proxied_identity(skb)),
        };
        entry(SOURCES.get_ptr_mut(&scratch.prefix))
            .map_or(class::UNIDENTIFIED, |source| source.class)
    }
}

/// A packet with an address that is not its interface's counts as from an unidentified pod.
#[inline(always)]
pub fn verified_source(skb: Skb, scratch: &mut Scratch) -> Option<&'static mut Source> {
    scratch.prefix = Prefix::host(
        skb.ifindex(),
        scratch.packet.tuple.family,
        scratch.packet.tuple.source,
    );
    entry(SOURCES.get_ptr_mut(&scratch.prefix))
}

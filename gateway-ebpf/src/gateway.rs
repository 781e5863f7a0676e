//! What passes between a node and a gateway, and the maps that both keep for it.
//!
//! A node translates a packet to the egress address and a port of its own, and wraps it in UDP. The
//! gateway has a *remote* flow for it, with the port that the server sees. The node learns that port
//! from the replies and names it in each packet, so any other gateway can make the same flow.

use core::{hash::Hasher, net::IpAddr};

use bytemuck::{Pod, Zeroable};
use siphasher::sip::SipHasher13;

use crate::{
    address::{Address, Tuple, family},
    flow::{Flow, delivery, side},
};

pub const PORT: u16 = 9944;
pub const MAX_ADDRESSES: usize = 8;
pub const MAX_GATEWAYS: usize = 16;

/// An address that moves has its flows on the ports from this one up.
pub const FIRST_STEADY_PORT: u16 = 16384;
/// Below those, each holder in turn has a quarter for the flows that open before it knows the old ones.
pub const TAKEOVER_PORTS: u16 = (FIRST_STEADY_PORT - 1024) / 4;

pub mod kind {
    /// A packet for the server.
    pub const OUT: u8 = 1;
    /// A packet from the server.
    pub const BACK: u8 = 2;
    /// As [`OUT`], only to make the flow.
    pub const BIND: u8 = 3;
    /// From one gateway to another: a server's packet for which the first has no flow.
    pub const STRAY: u8 = 4;
    /// A health check, with a [`Question`](super::Question).
    pub const ASK: u8 = 5;
    /// With an [`Offer`](super::Offer).
    pub const ANSWER: u8 = 6;
}

/// It follows the UDP header. Numbers are little-endian.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Header {
    /// One of [`kind`].
    pub kind: u8,
    /// Of the packet inside.
    pub family: u8,
    /// The one that the server sees, or zero. In an answer: whether the gateway's agent runs.
    pub port: u16,
    pub exit: u32,
    pub token: u64,
}

/// The headers in front of a packet between nodes with addresses of this family.
#[inline(always)]
pub const fn overhead(family: u8) -> u32 {
    (if family == family::V4 { 20 } else { 40 }) + 8 + size_of::<Header>() as u32
}

/// An exit's id on the wire and in these maps.
#[inline(always)]
pub const fn short_id(exit: u64) -> u32 {
    (exit ^ exit >> 32) as u32
}

/// Shows that an agent sent this tuple from this node. Whoever overhears it can use it for no other.
#[inline(always)]
pub fn token(key: &[u64; 2], exit: u32, node: &Address, tuple: &Tuple) -> u64 {
    let [a, b, c, d, rest] = *bytemuck::must_cast_ref::<_, [u64; 5]>(tuple);
    let mut hasher = SipHasher13::new_with_keys(key[0], key[1]);
    // Less the last two bytes, which only keys have.
    for word in [exit.into(), node.0, node.1, a, b, c, d, rest << 16] {
        hasher.write_u64(word);
    }
    hasher.finish() | 1
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Question {
    /// The asker's, if it is the holder. A holder with a lower one steps down.
    pub term: u64,
    pub nonce: u64,
}

impl Question {
    /// What its token is made of.
    #[inline(always)]
    pub fn as_tuple(&self) -> Tuple {
        Tuple {
            source: Address(self.term, self.nonce),
            ..Tuple::default()
        }
    }
}

/// What a gateway says of itself.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Offer {
    /// The highest that it knows of. Each new holder counts the upper half up.
    pub term: u64,
    pub is_holder: u8,
    /// It could become the holder.
    pub is_eligible: u8,
    pub is_ready: u8,
    pub is_draining: u8,
    pub mtu: u16,
    pub mac: [u8; 6],
    /// A bit for each of `addresses`.
    pub are_ipv6: u16,
    /// The same, for those that only the holder serves.
    pub are_movable: u16,
    /// The first unset one ends the list.
    pub addresses: [Address; MAX_ADDRESSES],
}

impl Offer {
    /// Each with whether it is movable.
    pub fn addresses(&self) -> impl Iterator<Item = (IpAddr, bool)> {
        let set = self.addresses.iter().take_while(|it| !it.is_unset());
        set.enumerate().map(|(index, address)| {
            let family = (self.are_ipv6 >> index & 1) as u8;
            (address.to_ip(family), self.are_movable >> index & 1 != 0)
        })
    }

    pub fn set_addresses(&mut self, addresses: &[(IpAddr, bool)]) {
        for (index, (place, (address, is_movable))) in
            self.addresses.iter_mut().zip(addresses).enumerate()
        {
            *place = (*address).into();
            self.are_ipv6 |= u16::from(address.is_ipv6()) << index;
            self.are_movable |= u16::from(*is_movable) << index;
        }
    }
}

/// The values of `GATEWAY_EXITS`, on every node.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Pod, Zeroable)]
pub struct Exit {
    pub key: [u64; 2],
    /// What gateways show each other with a [stray](kind::STRAY).
    pub stray_token: u64,
    /// byway's own, at whose egress packets are wrapped.
    pub device: u32,
    /// By family: how many of `choices` there are.
    pub counts: [u16; 2],
    /// The addresses among which new flows are spread.
    pub choices: [[Address; MAX_GATEWAYS]; 2],
}

/// The values of `GATEWAY_SERVICES`, on a gateway.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Service {
    pub offer: Offer,
    /// By family: where wrapped replies come from.
    pub local: [Address; 2],
    /// Until then, nodes are still telling a new holder of their flows.
    pub settles_at: u64,
    /// The device by which packets leave for the servers.
    pub ifindex: u32,
    /// One of [`delivery`].
    pub delivery: u32,
}

/// The keys of `GATEWAY_PATHS`, and with no exit those of `MOVABLE_ADDRESSES`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct AddressKey {
    /// An egress address. Unset, it stands for the gateway that gets this one's strays.
    pub address: Address,
    pub exit: u32,
    pub family: u32,
}

impl AddressKey {
    pub fn new(exit: u32, address: IpAddr) -> Self {
        let (family, address) = (family::of(address).into(), address.into());
        Self {
            address,
            exit,
            family,
        }
    }
}

/// The way to a gateway.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Path {
    pub gateway: Address,
    pub local: Address,
    /// Unset on a layer-3 device.
    pub next_hop: Address,
    /// Zero if this node is that gateway.
    pub ifindex: u32,
    pub family: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct MovableAddress {
    pub exit: u32,
    /// Who last claimed it by ARP or NDP, other than this node. The agent takes it, and leaves zeros.
    pub claimant: [u8; 6],
    /// The holder answers ARP or NDP for it.
    pub is_floating: u16,
}

/// What a node's flow through a gateway has in the place of a next hop.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Binding {
    /// Zero until its first packet is wrapped.
    pub token: u64,
    /// The one that the server sees. Zero until a reply has come.
    pub port: u16,
    pub padding: u16,
    /// A digest of the node's address for which `token` was made.
    pub made_for: u32,
}

/// Two exits' flows from one node may have the same port, so a remote flow's key has the node's
/// address mixed with the egress address. Mixing it again gives the node's.
#[inline(always)]
pub fn mix(node: Address, egress: Address) -> Address {
    let digest = (egress.0.rotate_left(29) ^ egress.1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    Address(node.0, node.1 ^ digest)
}

/// A remote flow has its token in `route`. Its `origin` has the exit's device for a generation, and the
/// family of the node's address for a header length.
impl Flow {
    #[inline(always)]
    pub fn is_remote(&self) -> bool {
        self.original.side == side::REMOTE
    }

    #[inline(always)]
    pub fn binding(&mut self) -> &mut Binding {
        bytemuck::must_cast_mut(&mut self.next_hop)
    }

    /// Where its replies are looked up. A node that is its own gateway has two flows for them.
    #[inline(always)]
    pub fn reply_side(&self) -> u8 {
        side::REPLY + u8::from(self.delivery == delivery::GATEWAY)
    }

    /// As far as this node knows it.
    pub fn seen_source(&self) -> core::net::SocketAddr {
        let mut source = self.translated.sender();
        if let (delivery::GATEWAY, port @ 1..) = (self.delivery, { *self }.binding().port) {
            source.set_port(port);
        }
        source
    }
}

//! Taking the node's route off a packet before it enters an Ethernet exit.
//!
//! A packet at an uplink still has that route. If it must wait for the exit's neighbour to be resolved,
//! Linux 6.1 never delivers it to the exit, and may send it on by that route. A turn through the
//! exit's ingress drops the route.

use aya_ebpf::bindings::BPF_F_INGRESS;

use crate::{
    common::{
        scratch::Scratch,
        skb::{Skb, tag},
    },
    policy::route,
};

/// For a packet that has had its NAT, and has its tag for the exit.
#[inline(always)]
pub fn begin(skb: Skb, exit_ifindex: u32) {
    skb.set_tag(skb.tag() - tag::HAIRPIN);
    skb.redirect(exit_ifindex, BPF_F_INGRESS);
}

#[inline(always)]
pub fn is_on_one(tag: u32) -> bool {
    matches!(tag + tag::HAIRPIN, tag::JUDGED | tag::OVERSIZE)
}

/// At the exit's ingress, where the packet came with `tag`.
#[inline(never)]
pub fn end(skb: Skb, scratch: &mut Scratch, tag: u32) {
    skb.set_tag(tag + tag::HAIRPIN);
    if scratch.device.gateway_exit != 0 {
        return skb.redirect(skb.ifindex(), 0);
    }
    let next_hop = route::next_hop(scratch, skb.ifindex(), scratch.packet.tuple.destination);
    skb.redirect_to_neighbour(skb.ifindex(), next_hop);
}

//! The hook on the egress of a pod's interface.

use byway_ebpf::flow::side;

use crate::{
    common::{
        packet,
        scratch::Scratch,
        skb::{ETHERNET_LEN, Skb},
        verdict::{Outcome, Stop},
    },
    conntrack::inbound,
    dns,
    nat::direct,
};

#[inline(always)]
pub fn to_pod(skb: Skb, scratch: &mut Scratch) -> Outcome {
    packet::parse(skb, scratch, ETHERNET_LEN).or(Err(Stop::Pass))?;
    if dns::is_query(skb, &scratch.packet) {
        dns::servers::note_query(skb, scratch);
    }
    inbound::record(scratch, side::POD);
    dns::tcp::restore(skb, scratch)?;
    direct::restore_in_refusal(skb, scratch)?;
    Err(Stop::Pass)
}

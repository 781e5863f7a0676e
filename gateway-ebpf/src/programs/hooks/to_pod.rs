//! The hook on the egress of a pod's interface.

use byway_ebpf::flow::side;

use super::{conclude::Hook, to_net};
use crate::{
    common::{
        maps::situation,
        packet,
        scratch::Scratch,
        skb::{ETHERNET_LEN, Skb},
        verdict::{Outcome, Stop},
    },
    conntrack::inbound,
    dns,
    dns::response::Place,
    nat::direct,
};

#[inline(always)]
pub fn to_pod(skb: Skb, scratch: &mut Scratch) -> Outcome {
    packet::parse(skb, scratch, ETHERNET_LEN).or(Err(Stop::Pass))?;
    if situation(|it| &it.has_names) != 0
        && dns::query::is_for_server(skb, &scratch.packet)
        && dns::client::may_be_local(skb)
        && dns::client::of_stack(skb, scratch)
    {
        let answered = to_net::answer_query(skb, scratch, Hook::ToPod);
        if answered != Err(Stop::Pass) {
            return answered;
        }
    }
    if dns::query::is_datagram(skb, &scratch.packet) {
        dns::servers::note_query(skb, scratch);
    }
    if dns::response::is_from_server(skb, &scratch.packet) {
        dns::response::check(
            skb,
            scratch,
            Place::Pod,
            scratch.packet.tuple.destination_port,
        )?;
    }
    inbound::record(scratch, side::POD);
    direct::restore_in_refusal(skb, scratch)?;
    Err(Stop::Pass)
}

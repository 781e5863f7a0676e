//! The hook on the ingress of every uplink and exit.

use aya_ebpf::bindings::BPF_F_INGRESS;
use byway_ebpf::{
    flow::{Flow, delivery, seen, side},
    gateway::{self, kind},
    reason::Reason,
};

use super::to_net;
use crate::{
    common::{
        packet,
        packet::{Kind, tcp},
        scratch::Scratch,
        skb::{ETHERNET_LEN, Skb, tag},
        verdict::{Outcome, Stop},
    },
    conntrack::{flows, inbound, late_replies, other_ports},
    dns,
    dns::response::Place,
    gateway::arrivals,
    nat::{forward, hairpin, later_fragments},
};

#[inline(always)]
pub fn from_net(skb: Skb, scratch: &mut Scratch) -> Outcome {
    let tag = skb.tag();
    skb.clear_foreign_tag();
    scratch.device = to_net::device(skb);
    if tag == tag::JUDGED && u32::from(scratch.device.is_xfrm) | scratch.device.gateway_exit != 0 {
        return Err(Stop::Pass);
    }
    if scratch.device.is_xfrm != 0 && !skb.starts_at_ip_header() {
        scratch.device.link_header_len = ETHERNET_LEN as u16;
    }
    if skb.vlan_present() != 0
        || packet::parse(skb, scratch, scratch.device.link_header_len.into()).is_err()
    {
        return Err(Stop::Pass);
    }
    if hairpin::is_on_one(tag) && scratch.device.has_flows != 0 {
        hairpin::end(skb, scratch, tag);
        return Ok(());
    }
    scratch.wrapping.header.kind = 0;
    if scratch.packet.tuple.destination_port == gateway::PORT || scratch.device.gateway_exit != 0 {
        arrivals::receive(skb, scratch)?;
    }
    let came_as = scratch.wrapping.header.kind;
    if came_as == kind::OUT {
        return Ok(());
    }
    let side = side::REPLY + u8::from(came_as == kind::BACK);
    let flow = match scratch.packet.kind {
        _ if scratch.device.has_flows | came_as == 0 => None,
        Kind::Other | Kind::OtherProtocol | Kind::EchoRequest => None,
        Kind::LaterFragment => match later_fragments::follow_first(skb, scratch) {
            Err(Stop::Pass) => None,
            found => found.map(|()| flows::at(scratch.slot))?,
        },
        _ => flows::of_packet(scratch, side),
    };
    let flow = flow.and_then(|flow| arrivals::is_for(skb, scratch, flow).then_some(flow));
    if flow.is_none() && scratch.wrapping.header.kind != 0 {
        return Err(Reason::FlowGone.into());
    }
    if dns::response::is_from_server(skb, &scratch.packet)
        && !flow.as_ref().is_some_and(|it| it.is_remote())
    {
        let own_port = scratch.packet.tuple.destination_port;
        let client_port = flow
            .as_ref()
            .map_or(own_port, |flow| flow.original.source_port);
        dns::response::check(skb, scratch, Place::Earlier, client_port)?;
    }
    if flow.is_none() && scratch.device.serves_nodes != 0 {
        let taken = arrivals::take_if_movable(skb, scratch);
        if taken != Err(Stop::Pass) {
            return taken;
        }
    }
    match flow {
        Some(flow) => hand_back(skb, scratch, flow),
        None if scratch.packet.kind == Kind::LaterFragment => Err(Stop::Pass),
        // The relay would otherwise hold a connection whose flow has ended, and what the node
        // forwards to the pair's addresses would go round and round.
        _ if scratch.device.is_relay != 0 && scratch.packet.kind != Kind::Other => {
            Err(Reason::FlowGone.into())
        }
        _ => {
            late_replies::refuse(skb, scratch)?;
            late_replies::note_arrival(skb, scratch);
            other_ports::count(scratch);
            inbound::record(scratch, side::STACK);
            Err(Stop::Pass)
        }
    }
}

#[inline(always)]
fn hand_back(skb: Skb, scratch: &mut Scratch, flow: &mut Flow) -> Outcome {
    let packet = &scratch.packet;
    scratch.route = flow.route;
    let goes_round_stack = flow.original.side == side::POD;
    if goes_round_stack && packet.ttl <= 1 {
        return Err(Reason::TtlExpired.into());
    }
    match packet.kind {
        Kind::Tcp => flow.track_received(&packet.segment(skb)),
        Kind::IcmpError => {}
        _ => flow.received |= seen::PACKET,
    }
    flows::refresh(flow, scratch.now);
    if packet.has_flag(tcp::SYN) {
        scratch.mtu = skb.mtu_of(flow.exit_ifindex).unwrap_or(u32::MAX);
    }
    scratch.target = flow.original.reversed(side::REPLY);
    if flow.is_remote() {
        fit_node(skb, scratch, flow)?;
    }
    forward::apply_nat(skb, scratch, &mut flow.back, goes_round_stack.into())?;
    if goes_round_stack {
        skb.set_ethernet_header(scratch.packet.l3, &flow.origin.macs)?;
    } else if flow.is_remote() {
        return arrivals::return_to_node(skb, scratch, flow);
    } else if flow.delivery == delivery::GATEWAY {
        // The agent's sockets take only what arrives by their device.
        skb.set_ethernet_header(scratch.packet.l3, &forward::RELAY_MACS)?;
        skb.set_tag(tag::JUDGED);
        skb.redirect(flow.exit_ifindex, BPF_F_INGRESS);
        return Ok(());
    }
    // IPsec's policy would refuse the translated packet, unless it forgets that it was decrypted.
    // A turn through an ingress does that.
    match (goes_round_stack, scratch.device.is_xfrm != 0) {
        (false, false) => return Err(Stop::Pass),
        (true, false) => skb.redirect_to_peer(flow.origin.ifindex),
        (false, true) => {
            skb.set_tag(tag::JUDGED);
            skb.redirect(skb.ifindex(), BPF_F_INGRESS);
        }
        (true, true) => {
            skb.set_tag(tag::FOR_POD);
            skb.redirect(flow.origin.ifindex, BPF_F_INGRESS);
        }
    }
    Ok(())
}

/// A remote flow's reply keeps the egress address, and must have room to be wrapped.
#[inline(never)]
fn fit_node(skb: Skb, scratch: &mut Scratch, flow: &Flow) -> Result<(), Reason> {
    scratch.target.destination = flow.translated.source;
    scratch.mtu = skb
        .mtu_of(flow.origin.generation)
        .ok_or(Reason::ExitMissing)?;
    if flow.origin.ifindex == 0 {
        return Ok(());
    }
    forward::fit_exit(skb, scratch, flow)
}

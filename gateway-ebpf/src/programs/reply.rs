//! The hook on the ingress of every uplink and exit.

use aya_ebpf::bindings::BPF_F_INGRESS;
use byway_ebpf::{
    flow::{Flow, seen, side},
    reason::Reason,
};

use crate::{
    carry, detour, flows, fragments, inbound,
    packet::{self, Kind, tcp},
    skb::{ETHERNET_LEN, Skb, note},
    uplink,
    verdict::{Outcome, Stop},
    work::Work,
};

#[inline(always)]
pub fn from_net(skb: Skb, work: &mut Work) -> Outcome {
    let note = skb.note();
    skb.clear_foreign_note();
    work.device = uplink::device(skb);
    if work.device.is_xfrm != 0 {
        if note == note::JUDGED {
            return Err(Stop::Pass);
        }
        if !skb.starts_at_ip_header() {
            work.device.link_header_len = ETHERNET_LEN as u16;
        }
    }
    if skb.vlan_present() != 0
        || packet::parse(skb, work, work.device.link_header_len.into()).is_err()
    {
        return Err(Stop::Pass);
    }
    if detour::is_on_one(note) && work.device.has_flows != 0 {
        detour::end(skb, work, note);
        return Ok(());
    }
    let flow = match work.packet.kind {
        _ if work.device.has_flows == 0 => None,
        Kind::Other | Kind::EchoRequest => None,
        Kind::LaterFragment => {
            fragments::follow_first(skb, work)?;
            flows::at(work.slot)
        }
        _ => flows::of_packet(work, side::REPLY),
    };
    match flow {
        Some(flow) if flow.exit_ifindex == skb.ifindex() => hand_back(skb, work, flow),
        // The relay would otherwise hold a connection whose flow has ended, and what the node
        // forwards to the pair's addresses would go round and round.
        _ if work.device.is_relay != 0 && work.packet.kind != Kind::Other => {
            Err(Reason::FlowGone.into())
        }
        _ => {
            inbound::note(work, side::STACK);
            Err(Stop::Pass)
        }
    }
}

#[inline(always)]
fn hand_back(skb: Skb, work: &mut Work, flow: &mut Flow) -> Outcome {
    let packet = &work.packet;
    work.route = flow.route;
    let goes_round_stack = flow.original.side == side::POD;
    if goes_round_stack && packet.ttl <= 1 {
        return Err(Reason::TtlExpired.into());
    }
    // A server that goes on after a reset did not mean it, or did not send it.
    let kept = if packet.kind == Kind::Tcp {
        !seen::RESET
    } else {
        !0
    };
    flow.received = flow.received & kept | carry::progress(packet);
    if flow.sent & seen::FIN != 0
        && packet.has_flag(tcp::ACK)
        && u32::from_be(packet.transport.ack) == flow.fin_end
    {
        flow.received |= seen::FIN_ACK;
    }
    flows::refresh(flow, work.now);
    if packet.has_flag(tcp::SYN) {
        work.mtu = skb.mtu_of(skb.ifindex()).unwrap_or(u32::MAX);
    }
    work.target = flow.original.reversed(side::REPLY);
    carry::translate(skb, work, &mut flow.back, goes_round_stack.into())?;
    if goes_round_stack {
        skb.set_ethernet_header(work.packet.l3, &flow.origin.macs)?;
    }
    // IPsec's policy would refuse the translated packet, unless it forgets that it was decrypted.
    // A turn through an ingress does that.
    match (goes_round_stack, work.device.is_xfrm != 0) {
        (false, false) => return Err(Stop::Pass),
        (true, false) => skb.redirect_to_peer(flow.origin.ifindex),
        (false, true) => {
            skb.set_note(note::JUDGED);
            skb.redirect(skb.ifindex(), BPF_F_INGRESS);
        }
        (true, true) => {
            skb.set_note(note::FOR_POD);
            skb.redirect(flow.origin.ifindex, BPF_F_INGRESS);
        }
    }
    Ok(())
}

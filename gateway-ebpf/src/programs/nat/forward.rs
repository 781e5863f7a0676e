//! Sending a flow's packet into its exit.

use byway_ebpf::{
    flow::{Flow, Traffic, delivery, seen},
    reason::Reason,
    relay,
};

use super::{fragment, hairpin, mss, rewrite};
use crate::{
    common::{
        atomic,
        packet::{Kind, Packet, tcp},
        scratch,
        scratch::Scratch,
        skb::{Skb, tag},
        verdict::{Outcome, Stop},
    },
    conntrack::flows,
};

pub const RELAY_MACS: [u32; 3] = bytemuck::must_cast([relay::MAC; 2]);

/// Whether the flow's exit still exists. If not, the flow ends here, with or without an agent.
#[inline(always)]
pub fn has_exit(skb: Skb, scratch: &mut Scratch, flow: &mut Flow) -> bool {
    let mtu = skb.mtu_of(flow.exit_ifindex);
    match mtu {
        Some(mtu) => scratch.mtu = mtu,
        None => flows::release(flow, scratch.slot),
    }
    mtu.is_some()
}

/// Makes the flow that `scratch.draft` describes, ready for [`send`].
#[inline(always)]
pub fn open(skb: Skb, scratch: &mut Scratch) -> Outcome {
    flows::open(skb, scratch)?;
    let flow = flows::at(scratch.slot).ok_or(Reason::TableFull)?;
    if has_exit(skb, scratch, flow) {
        Ok(())
    } else {
        Err(Reason::ExitDown.into())
    }
}

/// Sends the packet by the flow in `scratch.slot`, which [`has_exit`]. `hops` is 1 where the stack has
/// not counted this node already.
#[inline(always)]
pub fn send(skb: Skb, scratch: &mut Scratch, hops: u8) -> Outcome {
    let flow = flows::at(scratch.slot).ok_or(Reason::FlowGone)?;
    scratch.route = flow.route;
    flow.sent |= progress(&scratch.packet);
    if scratch.packet.has_flag(tcp::ACK) {
        flow.last_ack = u32::from_be(scratch.packet.transport.ack);
    }
    if scratch.packet.has_flag(tcp::FIN) {
        flow.fin_end = scratch.packet.sequence_end(skb);
    }
    flows::refresh(flow, scratch.now);
    if flow.delivery == delivery::IN_PLACE {
        skb.set_tag(tag::JUDGED);
    } else {
        fit_exit(skb, scratch, flow)?;
    }
    scratch::copy(&flow.translated, &mut scratch.target);
    apply_nat(skb, scratch, &mut flow.out, hops)?;

    match flow.delivery {
        delivery::IN_PLACE => return Err(Stop::Pass),
        // The stack has brought a direct flow's first packet to its uplink already.
        _ if hops == 0 && flow.is_direct() => return Err(Stop::Pass),
        delivery::LAYER3 => skb.redirect(flow.exit_ifindex, 0),
        delivery::RELAY => {
            skb.set_ethernet_header(scratch.packet.l3, &RELAY_MACS)?;
            skb.redirect(flow.exit_ifindex, 0);
        }
        _ => {
            if scratch.packet.l3 == 0 {
                skb.set_ethernet_header(0, &[0; 3])?;
            }
            if hops == 0 {
                hairpin::begin(skb, flow.exit_ifindex);
            } else {
                skb.redirect_to_neighbour(flow.exit_ifindex, flow.next_hop);
            }
        }
    }
    Ok(())
}

/// A redirect skips the kernel's MTU check, so this is it.
#[inline(always)]
fn fit_exit(skb: Skb, scratch: &mut Scratch, flow: &Flow) -> Result<(), Reason> {
    let packet = &scratch.packet;
    let len = match skb.gso_size() {
        0 => skb.len() - packet.l3,
        segment => packet.segments_ip_header_len() + packet.transport_header_len() + segment,
    };
    skb.set_tag(tag::JUDGED);
    if len <= scratch.mtu {
        return Ok(());
    }
    match fragment::fitness(skb, packet) {
        fragment::Fitness::Fragmentable => skb.set_tag(tag::OVERSIZE),
        // A tunnel takes it whole, and its own transport is fragmented.
        fragment::Fitness::OnlyWhole if flow.delivery == delivery::LAYER3 => {}
        _ => return Err(Reason::TooBig),
    }
    Ok(())
}

/// The part that both directions share: clamp, count, and rewrite to `scratch.target`.
#[inline(always)]
pub fn apply_nat(
    skb: Skb,
    scratch: &mut Scratch,
    traffic: &mut Traffic,
    hops: u8,
) -> Result<(), Reason> {
    if scratch.packet.has_flag(tcp::SYN) {
        mss::clamp(skb, &mut scratch.packet, scratch.mtu);
    }
    scratch.is_forwarded = true;
    atomic::add(&mut traffic.packets, 1);
    atomic::add(&mut traffic.bytes, (skb.len() - scratch.packet.l3).into());
    rewrite::apply_nat(skb, scratch, hops)
}

/// What the packet shows of its direction, as bits of [`seen`].
#[inline(always)]
pub fn progress(packet: &Packet) -> u8 {
    match packet.kind {
        Kind::Tcp => {
            let shows = |flag: u8, bit: u8| u8::from(packet.transport.flags & flag != 0) * bit;
            seen::PACKET
                | shows(tcp::ACK, seen::ACK)
                | shows(tcp::FIN, seen::FIN)
                | shows(tcp::RST, seen::RESET)
        }
        Kind::IcmpError => 0,
        _ => seen::PACKET,
    }
}

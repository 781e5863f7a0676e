//! Sending a flow's packet into its exit.

use byway_ebpf::{
    flow::{Flow, Traffic, delivery, seen},
    reason::Reason,
    relay,
};

use crate::{
    atomic, detour, flows, mss,
    packet::{Kind, Packet, tcp},
    rewrite,
    skb::{Skb, note},
    split,
    verdict::{Outcome, Stop},
    work::{self, Work},
};

pub const RELAY_MACS: [u32; 3] = bytemuck::must_cast([relay::MAC; 2]);

/// Whether the flow's exit still exists. If not, the flow ends here, with or without an agent.
#[inline(always)]
pub fn has_exit(skb: Skb, work: &mut Work, flow: &mut Flow) -> bool {
    let mtu = skb.mtu_of(flow.exit_ifindex);
    match mtu {
        Some(mtu) => work.mtu = mtu,
        None => flows::release(flow, work.slot),
    }
    mtu.is_some()
}

/// Makes the flow that `work.draft` describes, ready for [`send`].
#[inline(always)]
pub fn open(skb: Skb, work: &mut Work) -> Outcome {
    flows::open(skb, work)?;
    let flow = flows::at(work.slot).ok_or(Reason::TableFull)?;
    if has_exit(skb, work, flow) {
        Ok(())
    } else {
        Err(Reason::ExitDown.into())
    }
}

/// Sends the packet by the flow in `work.slot`, which [`has_exit`]. `hops` is 1 where the stack has
/// not counted this node already.
#[inline(always)]
pub fn send(skb: Skb, work: &mut Work, hops: u8) -> Outcome {
    let flow = flows::at(work.slot).ok_or(Reason::FlowGone)?;
    work.route = flow.route;
    flow.sent |= progress(&work.packet);
    if work.packet.has_flag(tcp::ACK) {
        flow.last_ack = u32::from_be(work.packet.transport.ack);
    }
    if work.packet.has_flag(tcp::FIN) {
        flow.fin_end = work.packet.sequence_end(skb);
    }
    flows::refresh(flow, work.now);
    if flow.delivery == delivery::IN_PLACE {
        skb.set_note(note::JUDGED);
    } else {
        fit_exit(skb, work, flow)?;
    }
    work::copy(&flow.translated, &mut work.target);
    translate(skb, work, &mut flow.out, hops)?;

    match flow.delivery {
        delivery::IN_PLACE => return Err(Stop::Pass),
        // The stack has brought a direct flow's first packet to its uplink already.
        _ if hops == 0 && flow.is_direct() => return Err(Stop::Pass),
        delivery::LAYER3 => skb.redirect(flow.exit_ifindex, 0),
        delivery::RELAY => {
            skb.set_ethernet_header(work.packet.l3, &RELAY_MACS)?;
            skb.redirect(flow.exit_ifindex, 0);
        }
        _ => {
            if work.packet.l3 == 0 {
                skb.set_ethernet_header(0, &[0; 3])?;
            }
            if hops == 0 {
                detour::begin(skb, flow.exit_ifindex);
            } else {
                skb.redirect_to_neighbour(flow.exit_ifindex, flow.next_hop);
            }
        }
    }
    Ok(())
}

/// A redirect skips the kernel's MTU check, so this is it.
#[inline(always)]
fn fit_exit(skb: Skb, work: &mut Work, flow: &Flow) -> Result<(), Reason> {
    let packet = &work.packet;
    let len = match skb.gso_size() {
        0 => skb.len() - packet.l3,
        segment => packet.segments_ip_header_len() + packet.transport_header_len() + segment,
    };
    skb.set_note(note::JUDGED);
    if len <= work.mtu {
        return Ok(());
    }
    match split::fitness(skb, packet) {
        split::Fitness::Splittable => skb.set_note(note::OVERSIZE),
        // A tunnel takes it whole, and its own transport is fragmented.
        split::Fitness::OnlyWhole if flow.delivery == delivery::LAYER3 => {}
        _ => return Err(Reason::TooBig),
    }
    Ok(())
}

/// The part that both directions share: clamp, count, and rewrite to `work.target`.
#[inline(always)]
pub fn translate(skb: Skb, work: &mut Work, traffic: &mut Traffic, hops: u8) -> Result<(), Reason> {
    if work.packet.has_flag(tcp::SYN) {
        mss::clamp(skb, &mut work.packet, work.mtu);
    }
    work.is_carried = true;
    atomic::add(&mut traffic.packets, 1);
    atomic::add(&mut traffic.bytes, (skb.len() - work.packet.l3).into());
    rewrite::translate(skb, work, hops)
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

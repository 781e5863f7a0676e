//! Sending a flow's packet into its exit.

use byway_ebpf::{
    flow::{Flow, Traffic, delivery, flag, seen},
    gateway::kind,
    reason::Reason,
    relay,
    settings::{FROZEN_AFTER_SECONDS, duty},
};

use super::{fragment, hairpin, mss, rewrite};
use crate::{
    common::{
        atomic, liveness_socket,
        maps::SECOND,
        packet::{Kind, tcp},
        scratch,
        scratch::Scratch,
        skb::{Skb, tag},
        verdict::{Outcome, Stop},
    },
    conntrack::flows,
};

pub const RELAY_MACS: [u32; 3] = bytemuck::must_cast([relay::MAC; 2]);

/// With no agent, a connection waits this long for its exit's device to come back.
const LONGEST_OUTAGE: u64 = 90 * SECOND;

/// Whether the flow's exit still exists. If not, the flow is gone and the packet may open another.
#[inline(always)]
pub fn has_exit(skb: Skb, scratch: &mut Scratch, flow: &mut Flow) -> Result<bool, Stop> {
    let Some(mtu) = skb.mtu_of(flow.exit_ifindex) else {
        return wait_or_end(skb, scratch, flow).map(|()| false);
    };
    scratch.mtu = mtu;
    Ok(true)
}

#[inline(never)]
fn wait_or_end(skb: Skb, scratch: &mut Scratch, flow: &mut Flow) -> Outcome {
    if flow.has_ended() {
        if scratch.packet.has_flag(tcp::RST) {
            flow.track_sent(&scratch.packet.segment(skb));
        }
        if flow.needs_reset() {
            return Err(Reason::FlowGone.into());
        }
    } else if may_wait(skb, flow) {
        flow.expires = flow.expires.min(scratch.now + LONGEST_OUTAGE);
        if scratch.now < flow.expires {
            scratch.route = flow.route;
            return Err(Reason::ExitMissing.into());
        }
    }
    let is_last_word = flow.has_ended();
    flows::end(flow, scratch.slot);
    match (is_last_word, scratch.packet.may_open()) {
        (true, _) => Err(Stop::Consumed),
        (false, true) => Ok(()),
        (false, false) => Err(Reason::FlowGone.into()),
    }
}

/// The backup may be down too, which a running agent sees to. UDP loses nothing by trying it.
#[inline(always)]
fn may_wait(skb: Skb, flow: &Flow) -> bool {
    flow.is_established()
        && !flow.is_direct()
        && (flow.flags & flag::HAS_BACKUP == 0
            || (flow.is_tcp()
                && liveness_socket::is_agent_alive(skb, duty::LOOP, FROZEN_AFTER_SECONDS)))
}

/// Makes the flow that `scratch.draft` describes, ready for [`send`].
#[inline(always)]
pub fn open(skb: Skb, scratch: &mut Scratch) -> Outcome {
    flows::open(skb, scratch)?;
    let flow = flows::at(scratch.slot).ok_or(Reason::TableFull)?;
    // Its exit was there a moment ago.
    scratch.mtu = skb.mtu_of(flow.exit_ifindex).ok_or(Reason::ExitDown)?;
    Ok(())
}

/// Sends the packet by the flow in `scratch.slot`, which [`has_exit`]. `hops` is 1 where the stack has
/// not counted this node already.
#[inline(always)]
pub fn send(skb: Skb, scratch: &mut Scratch, hops: u8) -> Outcome {
    let flow = flows::at(scratch.slot).ok_or(Reason::FlowGone)?;
    scratch.route = flow.route;
    match scratch.packet.kind {
        Kind::Tcp => flow.track_sent(&scratch.packet.segment(skb)),
        Kind::IcmpError => {}
        _ => flow.sent |= seen::PACKET,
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
            if flow.delivery == delivery::GATEWAY {
                note_flow(skb, kind::OUT, flow, scratch.slot);
            }
            if hops == 0 && !flow.is_remote() {
                hairpin::begin(skb, flow.exit_ifindex);
            } else if flow.delivery == delivery::GATEWAY {
                skb.redirect(flow.exit_ifindex, 0);
            } else {
                skb.redirect_to_neighbour(flow.exit_ifindex, flow.next_hop);
            }
        }
    }
    Ok(())
}

/// Tells the program on a gateway exit's device what to wrap the packet as.
#[inline(always)]
pub fn note_flow(skb: Skb, kind: u8, flow: &Flow, slot: u32) {
    skb.set_notes([kind.into(), slot, flow.opened as u32]);
}

/// A redirect skips the kernel's MTU check, so this is it.
#[inline(always)]
pub fn fit_exit(skb: Skb, scratch: &mut Scratch, flow: &Flow) -> Result<(), Reason> {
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
        fragment::Fitness::OnlyWhole if flow.delivery == delivery::LAYER3 && !flow.is_remote() => {}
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

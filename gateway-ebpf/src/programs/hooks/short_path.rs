//! The short path, for the [plain](crate::common::plain) packets of a known flow that goes round the stack.
//!
//! It does just what the full path would, and changes nothing before it knows that it can. It also lets
//! a TCP segment pass that belongs to no flow, although a route covers its address.

use aya_ebpf::bindings::TC_ACT_REDIRECT;
use byway_ebpf::{
    address::Tuple,
    flow::{Flow, Traffic, delivery, seen, side},
    gateway::{self, kind},
    prefilter::{self, Device},
    reason::Reason,
};

use crate::{
    common::{
        atomic, flow_events,
        likely::equal,
        maps::{SECOND, prefilter_bit, setting},
        plain::{self, Handler, Plain},
        records::FlowCache,
        scratch::{self, Scratch},
        skb::{ETHERNET_LEN, Skb, tag},
        verdict::{NEXT, discard},
    },
    conntrack::{flow_cache, flows, ports, stamp},
    nat::forward::{self, RELAY_MACS},
};

/// No verdict: the full path must decide.
pub const UNDECIDED: i32 = i32::MAX;

#[inline(never)]
pub fn from_pod(skb: Skb) -> i32 {
    plain::dispatch::<FromPod>(skb, ETHERNET_LEN).unwrap_or(UNDECIDED)
}

#[inline(never)]
pub fn from_net(skb: Skb) -> i32 {
    if !equal(
        device_bit(skb, Device::Special) | u64::from(skb.vlan_present()),
        0,
    ) {
        return UNDECIDED;
    }
    // A guess, which the flow must confirm.
    let l3 = (device_bit(skb, Device::Layer3) as u32 ^ 1) * ETHERNET_LEN;
    plain::dispatch::<FromNet>(skb, l3).unwrap_or(UNDECIDED)
}

#[inline(never)]
pub fn to_net(skb: Skb) -> i32 {
    if device_bit(skb, Device::NotPlain) != 0 {
        return UNDECIDED;
    }
    plain::dispatch::<ToNet>(skb, ETHERNET_LEN).unwrap_or(UNDECIDED)
}

#[inline(always)]
fn device_bit(skb: Skb, kind: Device) -> u64 {
    prefilter_bit(prefilter::device(skb.ifindex(), kind))
}

enum Found {
    Flow(&'static mut Flow, u32),
    Nothing,
}

/// `None` for a flow that has expired, or is changing hands.
#[inline(always)]
fn find<const LEN: usize>(
    cache: &mut FlowCache,
    packet: Plain<LEN>,
    side: u8,
    now: u64,
) -> Option<Found> {
    if let Some((flow, slot)) = cache.recall(&packet.tuple(side), now) {
        return Some(Found::Flow(flow, slot));
    }
    // Read anew, so that only this path puts it on the stack.
    let Some(slot) = flows::slot_of(&packet.tuple(side)) else {
        return Some(Found::Nothing);
    };
    // These lie in the flow's last two cache lines, which then arrive along with the first two.
    if let Some(flow) = flows::at(slot) {
        scratch::fresh(&flow.origin.ifindex);
        scratch::fresh(&flow.server_end);
    }
    let tuple = packet.tuple(side);
    let flow = flow_cache::confirmed(slot, &tuple, now)?;
    cache.record(&tuple, slot);
    Some(Found::Flow(flow, slot))
}

struct FromPod;

impl Handler for FromPod {
    #[inline(always)]
    fn handle<const LEN: usize>(skb: Skb, packet: Plain<LEN>) -> Option<i32> {
        let Scratch {
            tick, flow_cache, ..
        } = Scratch::of_last_hook()?;
        let now = tick.now();
        let Found::Flow(flow, slot) = find(flow_cache, packet, side::POD, now)? else {
            return (Plain::<LEN>::IS_TCP && passes_with_a_stamp(skb, &packet.tuple(side::POD)))
                .then_some(NEXT);
        };
        let (exit, way) = (flow.exit_ifindex, flow.delivery);
        if !equal(flow.origin.ifindex.into(), skb.ifindex().into()) || way == delivery::IN_PLACE {
            return None;
        }

        let len = skb.len() - ETHERNET_LEN;
        let on_the_wire = match skb.gso_size() {
            0 => len,
            segment => packet.headers_len() + segment,
        };
        if !tick.fits(skb, exit, on_the_wire) {
            return None;
        }
        if !Plain::<LEN>::IS_TCP {
            note_datagram(flow, true, now);
        } else if is_steady(flow, packet) {
            flow.track_steady_sent(&packet.segment(len, false));
            keep_for(flow, now, setting!(tcp_idle_seconds));
        } else {
            flow.track_sent(&packet.segment(len, packet.is_fin()));
            refresh(flow, now);
        }
        count(&mut flow.out, len);
        skb.set_tag(tag::JUDGED);
        let to = &flow.translated;
        let sent = packet.rewrite(
            skb,
            [&to.source, &to.destination],
            [to.source_port, to.destination_port],
        );
        Some(verdict(sent.and_then(|()| {
            match way {
                delivery::ETHERNET => {
                    skb.redirect_to_neighbour(exit, flow.next_hop);
                    return Ok(());
                }
                delivery::RELAY => skb.set_ethernet_header(ETHERNET_LEN, &RELAY_MACS)?,
                delivery::GATEWAY => forward::note_flow(skb, kind::OUT, flow, slot),
                _ => {}
            }
            skb.redirect(exit, 0);
            Ok(())
        })))
    }
}

#[inline(always)]
fn passes_with_a_stamp(skb: Skb, tuple: &Tuple) -> bool {
    let passes = stamp::all_until() == 0
        && !flows::has_ended(tuple)
        && !stamp::is_noted(tuple.destination_port, stamp::THROUGH_THE_STACK)
        && !flow_events::is_watched();
    if passes {
        stamp::set(skb, tuple.source_port ^ tuple.destination_port);
    }
    passes
}

struct FromNet;

impl Handler for FromNet {
    #[inline(always)]
    fn handle<const LEN: usize>(skb: Skb, packet: Plain<LEN>) -> Option<i32> {
        let Scratch {
            tick, flow_cache, ..
        } = Scratch::of_last_hook()?;
        let now = tick.now();
        if packet.tuple(side::REPLY).destination_port == gateway::PORT {
            return None;
        }
        let Found::Flow(flow, _) = find(flow_cache, packet, side::REPLY, now)? else {
            return (Plain::<LEN>::IS_TCP && device_bit(skb, Device::NotPlain) == 0)
                .then_some(NEXT);
        };
        let is_layer3 = flow.delivery == delivery::LAYER3;
        let oddities = flow.exit_ifindex ^ skb.ifindex()
            | u32::from(flow.original.side ^ side::POD)
            | u32::from(is_layer3 != (packet.l3 == 0));
        if !equal(oddities.into(), 0) {
            return None;
        }
        let len = skb.len() - packet.l3;
        if !Plain::<LEN>::IS_TCP {
            note_datagram(flow, false, now);
        } else if is_steady(flow, packet) {
            flow.track_steady_received(&packet.segment(len, false));
            keep_for(flow, now, setting!(tcp_idle_seconds));
        } else {
            flow.track_received(&packet.segment(len, packet.is_fin()));
            refresh(flow, now);
        }
        count(&mut flow.back, len);
        let to = &flow.original;
        let sent = packet.rewrite(
            skb,
            [&to.destination, &to.source],
            [to.destination_port, to.source_port],
        );
        Some(verdict(sent.and_then(|()| {
            skb.set_ethernet_header(packet.l3, &flow.origin.macs)?;
            skb.redirect_to_peer(flow.origin.ifindex);
            Ok(())
        })))
    }
}

struct ToNet;

impl Handler for ToNet {
    #[inline(always)]
    fn handle<const LEN: usize>(skb: Skb, packet: Plain<LEN>) -> Option<i32> {
        let tuple = packet.tuple(side::STACK);
        let passes = Plain::<LEN>::IS_TCP
            && stamp::is_on(skb)
            && stamp::all_until() == 0
            && (prefilter_bit(prefilter::HAS_VIRTUAL_IPS) == 0
                || !ports::is_shared(tuple.source_port))
            && flows::slot_of(&tuple).is_none()
            && !flows::has_ended(&tuple);
        passes.then_some(NEXT)
    }
}

/// Whether the connection is open, and the segment leaves it so.
#[inline(always)]
fn is_steady<const LEN: usize>(flow: &Flow, packet: Plain<LEN>) -> bool {
    const OPEN: u8 = seen::PACKET | seen::ACK;
    equal(
        ((flow.sent ^ OPEN) | (flow.received ^ OPEN) | u8::from(packet.is_fin())).into(),
        0,
    )
}

#[inline(always)]
fn note_datagram(flow: &mut Flow, is_sent: bool, now: u64) {
    if equal((flow.sent & flow.received).into(), seen::PACKET.into()) {
        return keep_for(flow, now, flows::udp_idle_seconds(flow, now));
    }
    *(if is_sent {
        &mut flow.sent
    } else {
        &mut flow.received
    }) |= seen::PACKET;
    refresh(flow, now);
}

/// The clock moves only with the timer's tick, so most packets need not write.
#[inline(always)]
fn keep_for(flow: &mut Flow, now: u64, seconds: u32) {
    let expires = now + u64::from(seconds) * SECOND;
    if !equal(flow.expires, expires) {
        flow.expires = expires;
    }
}

#[inline(never)]
fn refresh(flow: &mut Flow, now: u64) {
    flows::refresh(flow, now);
}

#[inline(always)]
fn count(traffic: &mut Traffic, len: u32) {
    atomic::add(&mut traffic.packets, 1);
    atomic::add(&mut traffic.bytes, len.into());
}

#[inline(always)]
fn verdict(sent: Result<(), Reason>) -> i32 {
    sent.map_or_else(discard, |()| TC_ACT_REDIRECT)
}

//! The short path, for the [plain](crate::common::plain) packets of a known flow that goes round the stack.
//!
//! It does just what the full path would, and changes nothing before it knows that it can. It also lets
//! packets with no flow pass, if the [`pass_cache`] or a look at the flow table settles them.

use aya_ebpf::bindings::TC_ACT_REDIRECT;
use byway_ebpf::{
    address::Tuple,
    flow::{Flow, delivery, seen, side},
    gateway::{self, kind},
    prefilter::{self, Device},
    reason::Reason,
    tcp::{self, Segment},
};

use crate::{
    common::{
        atomic, flow_events,
        likely::equal,
        maps::{SECOND, prefilter_bit, setting},
        plain::{self, Handler, Plain},
        scratch::{NO_SLOT, Scratch},
        skb::{ETHERNET_LEN, Skb, tag},
        verdict::{NEXT, discard},
    },
    conntrack::{address_pairs, flow_cache, flows, pass_cache, ports, stamp},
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
    on_uplink::<FromNet>(skb)
}

#[inline(never)]
pub fn to_net(skb: Skb) -> i32 {
    on_uplink::<ToNet>(skb)
}

#[inline(never)]
pub fn to_pod(skb: Skb) -> i32 {
    plain::dispatch::<ToPod>(skb, ETHERNET_LEN).unwrap_or(UNDECIDED)
}

#[inline(always)]
fn on_uplink<H: Handler>(skb: Skb) -> i32 {
    if !equal(
        device_bit(skb, Device::Special) | u64::from(skb.vlan_present()),
        0,
    ) {
        return UNDECIDED;
    }
    // A guess, which a flow or an entry of the pass cache must confirm.
    let l3 = (device_bit(skb, Device::Layer3) as u32 ^ 1) * ETHERNET_LEN;
    plain::dispatch::<H>(skb, l3).unwrap_or(UNDECIDED)
}

#[inline(always)]
fn device_bit(skb: Skb, kind: Device) -> u64 {
    prefilter_bit(prefilter::device(skb.ifindex(), kind))
}

enum Found {
    Flow(&'static mut Flow, u32),
    Pass,
    Nothing,
}

/// `None` for a flow that has expired, or is changing hands.
#[inline(always)]
fn find<const LEN: usize>(
    skb: Skb,
    scratch: &mut Scratch,
    packet: Plain<LEN>,
    side: u8,
    now: u64,
) -> Option<Found> {
    if let Some((flow, slot)) = scratch.flow_cache.recall(&packet.tuple(side), now) {
        return Some(Found::Flow(flow, slot));
    }
    if pass_cache::repeat(skb, scratch, &packet.tuple(side)) {
        return Some(Found::Pass);
    }
    pass_cache::note_arrival(skb, scratch);
    // Read anew, so that only this path puts it on the stack.
    let slot = scratch.flow_cache.look_up(&packet.tuple(side), now);
    if slot == NO_SLOT {
        return Some(Found::Nothing);
    }
    let flow = flow_cache::confirmed(slot, &packet.tuple(side), now)?;
    Some(Found::Flow(flow, slot))
}

struct FromPod;

impl Handler for FromPod {
    #[inline(always)]
    fn handle<const LEN: usize>(skb: Skb, packet: Plain<LEN>) -> Option<i32> {
        let scratch = Scratch::of_last_hook()?;
        let now = scratch.tick.now();
        let (flow, slot) = match find(skb, scratch, packet, side::POD, now)? {
            Found::Flow(flow, slot) => (flow, slot),
            Found::Pass => return Some(NEXT),
            Found::Nothing if Plain::<LEN>::IS_TCP => {
                return pass_with_a_stamp(skb, scratch, &packet.tuple(side::POD)).then_some(NEXT);
            }
            Found::Nothing => return None,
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
        if !scratch.tick.fits(skb, exit, on_the_wire) {
            return None;
        }
        track::<LEN, true>(flow, packet, len, now);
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

#[inline(never)]
fn pass_with_a_stamp(skb: Skb, scratch: &mut Scratch, tuple: &Tuple) -> bool {
    let passes = stamp::all_until() == 0
        && !flows::has_ended(tuple)
        && !stamp::is_noted(tuple.destination_port, stamp::THROUGH_THE_STACK)
        && !flow_events::is_watched();
    if passes {
        stamp::set(skb, tuple.source_port ^ tuple.destination_port);
        pass_cache::record(skb, scratch, tuple);
    }
    passes
}

struct FromNet;

impl Handler for FromNet {
    const REFUSED_FLAGS: u8 = tcp::RST;

    #[inline(always)]
    fn handle<const LEN: usize>(skb: Skb, packet: Plain<LEN>) -> Option<i32> {
        let scratch = Scratch::of_last_hook()?;
        let now = scratch.tick.now();
        if packet.tuple(side::REPLY).destination_port == gateway::PORT {
            return None;
        }
        let flow = match find(skb, scratch, packet, side::REPLY, now)? {
            Found::Flow(flow, _) => flow,
            Found::Pass => return Some(NEXT),
            Found::Nothing if Plain::<LEN>::IS_TCP && device_bit(skb, Device::NotPlain) == 0 => {
                pass_cache::record(skb, scratch, &packet.tuple(side::REPLY));
                return Some(NEXT);
            }
            Found::Nothing => return None,
        };
        let is_layer3 = flow.delivery == delivery::LAYER3;
        let oddities = flow.exit_ifindex ^ skb.ifindex()
            | u32::from(flow.original.side ^ side::POD)
            | u32::from(is_layer3 != (packet.l3 == 0));
        if !equal(oddities.into(), 0) {
            return None;
        }
        if !equal(packet.has_flag(tcp::SYN).into(), 0)
            && packet.announced_mss(skb)? + LEN as u32 > skb.mtu_of(flow.exit_ifindex)?
        {
            return None;
        }
        let len = skb.len() - packet.l3;
        track::<LEN, false>(flow, packet, len, now);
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
        let scratch = Scratch::of_last_hook()?;
        scratch.tick.now();
        // A FIN shortens the time for which flows keep off the connection's port.
        if !packet.has_flag(tcp::FIN)
            && pass_cache::repeat(skb, scratch, &packet.tuple(side::STACK))
        {
            return Some(NEXT);
        }
        (Plain::<LEN>::IS_TCP && pass_by_its_stamp(skb, scratch, &packet.tuple(side::STACK)))
            .then_some(NEXT)
    }
}

#[inline(never)]
fn pass_by_its_stamp(skb: Skb, scratch: &mut Scratch, tuple: &Tuple) -> bool {
    pass_cache::note_arrival(skb, scratch);
    let passes = stamp::is_on(skb)
        && device_bit(skb, Device::NotPlain) | stamp::all_until() == 0
        && (prefilter_bit(prefilter::HAS_VIRTUAL_IPS) == 0 || !ports::is_shared(tuple.source_port))
        && !(address_pairs::may_have_flow(tuple) && flows::slot_of(tuple).is_some())
        && !flows::has_ended(tuple);
    if passes {
        pass_cache::record(skb, scratch, tuple);
    }
    passes
}

struct ToPod;

impl Handler for ToPod {
    #[inline(always)]
    fn handle<const LEN: usize>(skb: Skb, packet: Plain<LEN>) -> Option<i32> {
        let scratch = Scratch::of_last_hook()?;
        scratch.tick.now();
        (!Plain::<LEN>::IS_TCP && pass_cache::repeat(skb, scratch, &packet.tuple(side::STACK)))
            .then_some(NEXT)
    }
}

/// Follows the connection's state, puts off its expiry, and counts the packet.
#[inline(always)]
fn track<const LEN: usize, const IS_SENT: bool>(
    flow: &mut Flow,
    packet: Plain<LEN>,
    len: u32,
    now: u64,
) {
    if !Plain::<LEN>::IS_TCP {
        note_datagram(flow, IS_SENT, now);
    } else if is_steady(flow, packet) {
        let track = if IS_SENT {
            Flow::track_steady_sent
        } else {
            Flow::track_steady_received
        };
        track(flow, &packet.segment(len, tcp::ACK));
        keep_for(flow, now, setting!(tcp_idle_seconds));
    } else {
        track_change::<IS_SENT>(flow, &packet.segment(len, packet.flags()), now);
    }
    let traffic = if IS_SENT {
        &mut flow.out
    } else {
        &mut flow.back
    };
    atomic::add(&mut traffic.packets, 1);
    atomic::add(&mut traffic.bytes, len.into());
}

/// Whether the connection is open, and the segment leaves it so.
#[inline(always)]
fn is_steady<const LEN: usize>(flow: &Flow, packet: Plain<LEN>) -> bool {
    const OPEN: u8 = seen::PACKET | seen::ACK;
    let changes = packet.flags() & (tcp::SYN | tcp::FIN);
    equal(
        ((flow.sent ^ OPEN) | (flow.received ^ OPEN) | changes).into(),
        0,
    )
}

#[inline(never)]
fn track_change<const IS_SENT: bool>(flow: &mut Flow, segment: &Segment, now: u64) {
    if IS_SENT {
        flow.track_sent(segment);
    } else {
        flow.track_received(segment);
    }
    refresh(flow, now);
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
fn verdict(sent: Result<(), Reason>) -> i32 {
    sent.map_or_else(discard, |()| TC_ACT_REDIRECT)
}

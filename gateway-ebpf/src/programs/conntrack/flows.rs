//! The flow table: finding, making and freeing flows.

use aya_ebpf::bindings::BPF_NOEXIST;
use byway_ebpf::{
    address::{Tuple, protocol},
    flow::{Flow, FlowTable, NO_EXIT, Phase, delivery, flag, holder, seen, side, slot},
    reason::Reason,
};

use super::{address_pairs, late_replies, other_ports, pass_cache, ports};
use crate::common::{
    atomic, flow_events,
    maps::{
        ENDED, FLOW_COUNTS, FLOW_INDEX, FLOW_TABLE, FLOWS, ROUTE_COUNTERS, SECOND, entry, now,
        random, setting,
    },
    packet::{Kind, Packet},
    scratch,
    scratch::{NO_SLOT, Scratch},
    skb::{Skb, repeat},
    verdict,
};

/// At most four in five slots are taken, so this many probes all fail less than once in 10^12.
const SLOT_PROBES: u32 = 128;
/// As in conntrack, UDP is a stream only if it goes on for longer than this.
const EXCHANGE: u64 = 2 * SECOND;
/// After this much silence, a UDP exchange may lose its port to a flow that finds no other.
const EXCHANGE_OVER: u64 = 10 * SECOND;
/// Until the agent asks again whether an ended flow's sender is gone.
const ASK_AGAIN: u64 = 60 * SECOND;

#[inline(always)]
pub fn at(slot: u32) -> Option<&'static mut Flow> {
    entry(FLOWS.get_ptr_mut(slot))
}

#[inline(always)]
pub fn slot_of(key: &Tuple) -> Option<u32> {
    entry(FLOW_INDEX.get_ptr_mut(key)).copied()
}

/// The flow of the packet, or of the one that it quotes, as seen at `side`.
#[inline(always)]
pub fn of_packet(scratch: &mut Scratch, side: u8) -> Option<&'static mut Flow> {
    scratch.packet.tuple.side = side;
    if scratch.packet.kind == Kind::IcmpError {
        scratch.key = scratch.quoted.tuple.reversed(side);
        return find(&scratch.key, &mut scratch.slot);
    }
    let (cache, tuple) = (&mut scratch.flow_cache, &scratch.packet.tuple);
    // It seldom has a flow, so the shared cache would only add a cache miss.
    if scratch.packet.is_syn() {
        return find_if_paired(tuple, &mut scratch.slot);
    }
    if let Some((flow, slot)) = cache.recall(tuple, scratch.now) {
        scratch.slot = slot;
        return Some(flow);
    }
    unexpired(cache.look_up(tuple, scratch.now), tuple, &mut scratch.slot)
}

/// The flow under `key`, unless it has expired. Its place goes into `found_at`.
#[inline(always)]
pub fn find(key: &Tuple, found_at: &mut u32) -> Option<&'static mut Flow> {
    unexpired(slot_of(key)?, key, found_at)
}

/// As [`find`], for a key whose addresses may well never have had a flow.
#[inline(always)]
pub fn find_if_paired(key: &Tuple, found_at: &mut u32) -> Option<&'static mut Flow> {
    address_pairs::may_have_flow(key).then(|| find(key, found_at))?
}

#[inline(always)]
fn unexpired(slot: u32, key: &Tuple, found_at: &mut u32) -> Option<&'static mut Flow> {
    let flow = at(slot)?;
    // Another CPU may have given the slot to a new flow since the lookup. One that is only being
    // freed still serves: its segments would otherwise pass for those of an older connection.
    let same_ports = if side::is_reply(key.side) {
        flow.translated.source_port == key.destination_port
    } else {
        flow.original.source_port == key.source_port
    };
    if !same_ports || flow.state == slot::FREE {
        return None;
    }
    if now() >= flow.expires && !flow.needs_reset() {
        release(flow, slot);
        return None;
    }
    *found_at = slot;
    Some(flow)
}

/// The device by which the flow under `key` leaves the node, or zero.
#[inline(always)]
pub fn exit_of(key: &Tuple) -> u32 {
    match slot_of(key).and_then(at) {
        Some(flow)
            if matches!(flow.delivery, delivery::LAYER3 | delivery::ETHERNET)
                && !flow.has_ended() =>
        {
            flow.exit_ifindex
        }
        _ => 0,
    }
}

/// Whether the packet starts a new connection on the tuple of `flow`, which the firewall must see.
#[inline(always)]
pub fn is_superseded(flow: &Flow, packet: &Packet) -> bool {
    packet.is_syn()
        && (packet.transport.sequence != flow.first_sequence
            || (flow.sent | flow.received) & seen::RESET != 0)
}

/// A TCP segment with no flow is either from a connection that byway never forwarded, or from one
/// whose flow has ended. The second kind must not leave by the default route.
#[inline(always)]
pub fn refuse_if_ended(packet: &Packet) -> Result<(), Reason> {
    if packet.kind == Kind::Tcp && has_ended(&packet.tuple) {
        return Err(Reason::FlowGone);
    }
    Ok(())
}

/// For a tuple that the index does not have.
#[inline(always)]
pub fn has_ended(tuple: &Tuple) -> bool {
    // `release` notes the end before it removes the key.
    atomic::order_loads();
    address_pairs::may_have_flow(tuple) && ENDED.get_ptr(tuple).is_some()
}

#[inline(always)]
pub fn forget_ended(packet: &Packet) {
    if packet.kind == Kind::Tcp && has_ended(&packet.tuple) {
        let _ = ENDED.remove(&packet.tuple);
    }
}

/// Puts off the flow's expiry, by as long as its phase allows.
#[inline(always)]
pub fn refresh(flow: &mut Flow, now: u64) {
    let seconds = match (flow.original.protocol, flow.phase()) {
        (protocol::TCP, Phase::Open) => setting!(tcp_idle_seconds),
        (protocol::TCP, Phase::Closing) => setting!(tcp_idle_seconds).min(3600),
        (protocol::TCP, Phase::Opening) => setting!(tcp_idle_seconds).min(60),
        (protocol::TCP, Phase::Closed) => {
            flow_events::closed(flow);
            setting!(tcp_idle_seconds).min(5)
        }
        (protocol::UDP, Phase::Open) => udp_idle_seconds(flow, now),
        _ => exchange_idle_seconds(),
    };
    flow.expires = now + u64::from(seconds) * SECOND;
}

/// For a flow that has had an answer.
#[inline(always)]
pub fn udp_idle_seconds(flow: &Flow, now: u64) -> u32 {
    if now > flow.opened + EXCHANGE {
        setting!(udp_idle_seconds)
    } else {
        exchange_idle_seconds()
    }
}

#[inline(always)]
fn exchange_idle_seconds() -> u32 {
    setting!(udp_idle_seconds).min(30)
}

/// Whether `flow` was a short UDP exchange, whose answer would not go to a stranger if `heir` had its port.
#[inline(always)]
pub fn is_finished_exchange(flow: &Flow, heir: &Flow) -> bool {
    let last_packet = flow
        .expires
        .wrapping_sub(u64::from(exchange_idle_seconds()) * SECOND);
    flow.original.protocol == protocol::UDP
        && last_packet <= flow.opened + EXCHANGE
        && now() >= last_packet + EXCHANGE_OVER
        && (flow.received != 0 || flow.holder == heir.holder)
}

/// Makes `scratch.draft` a live flow with a source port of its own, and leaves its place in `scratch.slot`.
#[inline(never)]
pub fn open(skb: Skb, scratch: &mut Scratch) -> Result<(), Reason> {
    // What holds the key belongs to an earlier pod or connection, unless another CPU has just made it.
    if let Some(earlier) = find(&scratch.draft.original, &mut scratch.slot) {
        if is_same_connection(earlier, scratch) {
            return Ok(());
        }
        release(earlier, scratch.slot);
    }
    // Behind a bridge, only the ticket says which port it was.
    scratch.draft.holder = holder(if scratch.has_ticket {
        scratch.ticket.origin.ifindex
    } else if scratch.draft.original.side == side::POD {
        skb.ifindex()
    } else if scratch.draft.is_remote() {
        (scratch.draft.original.source.0 ^ scratch.draft.original.source.1)
            .wrapping_mul(0x9e37_79b9_7f4a_7c15)
            .rotate_left(32) as u32
    } else {
        skb.ingress_ifindex()
    });
    scratch.slot = NO_SLOT;
    repeat(SLOT_PROBES, &mut &mut *scratch, probe_slot);
    let flow = at(scratch.slot).ok_or_else(why_no_slot)?;

    scratch.draft.state = slot::BUSY;
    scratch.draft.flags |= flag::END_IS_TOLD;
    scratch.draft.opened = now();
    scratch.draft.first_sequence = scratch.packet.transport.sequence;
    scratch.draft.expires = scratch.draft.opened + SECOND;
    address_pairs::add(&scratch.draft.original);
    let has_port = ports::allocate(skb, scratch);
    scratch::copy(&scratch.draft, flow);
    atomic::exchange(&mut flow.state, slot::BUSY, slot::LIVE);
    if !has_port {
        release(flow, scratch.slot);
        return Err(Reason::NoFreePort);
    }
    if FLOW_INDEX
        .insert(&flow.original, &scratch.slot, BPF_NOEXIST.into())
        .is_err()
    {
        release(flow, scratch.slot);
        let rival = find(&scratch.draft.original, &mut scratch.slot).ok_or(Reason::TableFull)?;
        return if is_same_connection(rival, scratch) {
            Ok(())
        } else {
            Err(Reason::TableFull)
        };
    }
    pass_cache::invalidate();
    scratch.flow_cache.record(&flow.original, scratch.slot);
    if let Some(counters) = entry(ROUTE_COUNTERS.get_ptr_mut(&flow.route)) {
        atomic::add(&mut counters.flows, 1);
    }
    other_ports::expect(scratch);
    flow_events::opened(flow);
    verdict::log(skb, &flow.original, None);
    Ok(())
}

#[inline(always)]
fn is_same_connection(flow: &Flow, scratch: &Scratch) -> bool {
    flow.origin.generation == scratch.draft.origin.generation
        && flow.exit_ifindex == scratch.draft.exit_ifindex
        && !is_superseded(flow, &scratch.packet)
}

/// Expired flows are freed on the way, so the table renews itself with no agent.
extern "C" fn probe_slot(attempt: u64, scratch: &mut &mut Scratch) -> u64 {
    // The processor has most likely fetched the next slot already.
    let mut slot = scratch.last_new_slot.wrapping_add(1);
    if attempt != 0 || slot >= setting!(slots) {
        slot = ((u64::from(random()) * u64::from(setting!(slots))) >> 32) as u32;
    }
    let (Some(flow), Some(table), Some(held)) = (at(slot), table(), flow_count(&scratch.draft))
    else {
        return 1;
    };
    release_if_expired(flow, slot);
    if table.taken >= table.max_flows.into()
        || !table.has_share_for(*held)
        || !atomic::exchange(&mut flow.state, slot::FREE, slot::BUSY)
    {
        return 0;
    }
    atomic::add(&mut table.taken, 1);
    atomic::add(held, 1);
    (scratch.slot, scratch.last_new_slot) = (slot, slot);
    1
}

#[inline(always)]
fn table() -> Option<&'static mut FlowTable> {
    entry(FLOW_TABLE.get_ptr_mut(0))
}

/// The number of flows that the sender of `flow` has.
#[inline(always)]
fn flow_count(flow: &Flow) -> Option<&'static mut u64> {
    entry(FLOW_COUNTS.get_ptr_mut(flow.holder))
}

#[inline(always)]
fn why_no_slot() -> Reason {
    if table().is_some_and(|table| table.taken < table.max_flows.into()) {
        Reason::ShareUsed
    } else {
        Reason::TableFull
    }
}

#[inline(always)]
pub fn release_if_expired(flow: &mut Flow, slot: u32) {
    if flow.state == slot::LIVE && now() >= flow.expires && !flow.needs_reset() {
        release(flow, slot);
    }
}

/// A pod may miss its reset and send again at any time. `ENDED` forgets, so such a flow keeps its slot
/// and refuses all, until the pod itself answers with a reset.
#[inline(never)]
pub fn end(flow: &mut Flow, slot: u32) {
    if !flow.needs_reset() || flow.original.side != side::POD {
        return release(flow, slot);
    }
    flow_events::closed(flow);
    expect_late_replies(flow);
    (flow.exit_ifindex, flow.expires) = (NO_EXIT, now() + ASK_AGAIN);
}

#[inline(always)]
fn expect_late_replies(flow: &Flow) {
    let server_has_finished =
        flow.received & (seen::FIN_ACK | seen::RESET) != 0 && flow.phase() == Phase::Closed;
    let has_exits_address = match flow.delivery {
        delivery::IN_PLACE => flow.translated.source != flow.original.source,
        delivery => delivery < delivery::RELAY,
    };
    if has_exits_address && !server_has_finished && !flow.has_ended() {
        late_replies::expect(&flow.translated.reversed(side::REPLY), &flow.exit_ifindex);
    }
}

#[inline(never)]
pub fn release(flow: &mut Flow, slot: u32) {
    if !atomic::exchange(&mut flow.state, slot::LIVE, slot::BUSY) {
        return;
    }
    flow_events::closed(flow);
    // Before the key goes, so that no segment finds neither.
    if (flow.sender_may_continue() || flow.has_ended()) && !flow.is_remote() {
        let _ = ENDED.insert(&flow.original, &flow.route, 0);
    }
    unindex(&flow.original, slot);
    expect_late_replies(flow);
    unindex(&flow.translated.reversed(flow.reply_side()), slot);
    if let Some(counters) = entry(ROUTE_COUNTERS.get_ptr_mut(&flow.route)) {
        atomic::add(&mut counters.out.packets, flow.out.packets);
        atomic::add(&mut counters.out.bytes, flow.out.bytes);
        atomic::add(&mut counters.back.packets, flow.back.packets);
        atomic::add(&mut counters.back.bytes, flow.back.bytes);
    }
    if let Some(held) = flow_count(flow) {
        atomic::add(held, 1u64.wrapping_neg());
    }
    if let Some(table) = table() {
        atomic::add(&mut table.taken, 1u64.wrapping_neg());
    }
    atomic::exchange(&mut flow.state, slot::BUSY, slot::FREE);
}

#[inline(always)]
fn unindex(key: &Tuple, slot: u32) {
    if slot_of(key) == Some(slot) {
        let _ = FLOW_INDEX.remove(key);
    }
}

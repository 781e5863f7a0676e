//! Writing the flow events. While nobody watches, a flow pays for reading one word.

use byway_ebpf::{
    address::Tuple,
    flow::{Flow, delivery, flag, generation},
    flow_events::{ADMISSIONS, Event, FLOWS, REFUSALS, Ring, WATCHED_UNTIL, kind},
    reason::Reason,
};

use super::{
    atomic,
    maps::{FLOW_EVENTS, FLOW_EVENTS_STATE, entry, now, true_address},
    records::purpose,
    scratch,
    scratch::Scratch,
};

#[inline(always)]
pub fn is_watched() -> bool {
    let Some(until) = entry(FLOW_EVENTS_STATE.get_ptr_mut(WATCHED_UNTIL)) else {
        return false;
    };
    let deadline = *until;
    // Zero spares the clock. A watcher may have put the deadline off meanwhile.
    deadline != 0 && (now() < deadline || !atomic::exchange(until, deadline, 0))
}

#[inline(always)]
fn write(ring: Ring, kind: u8, tuple: &Tuple, fill: impl FnOnce(&mut Event)) {
    let Some(counter) = entry(FLOW_EVENTS_STATE.get_ptr_mut(ring.counter)) else {
        return;
    };
    let number = atomic::next(counter);
    let Some(event) = entry(FLOW_EVENTS.get_ptr_mut(ring.place_of(number))) else {
        return;
    };
    scratch::clear(event);
    scratch::copy(tuple, &mut event.tuple);
    (event.number, event.at, event.kind) = (number, now(), kind);
    fill(event);
    event.seal = event.digest();
}

#[inline(always)]
pub fn opened(flow: &mut Flow) {
    // Its own node tells of it.
    if flow.is_remote() {
        return;
    }
    flow.flags &= !flag::END_IS_TOLD;
    if is_watched() {
        write_flow(flow, kind::OPENED);
    }
}

/// Once for each flow: when TCP closes it, or else when it is freed.
#[inline(always)]
pub fn closed(flow: &mut Flow) {
    if flow.flags & flag::END_IS_TOLD == 0 {
        flow.flags |= flag::END_IS_TOLD;
        if is_watched() {
            write_flow(flow, kind::CLOSED);
        }
    }
}

#[inline(never)]
fn write_flow(flow: &mut Flow, kind: u8) {
    let gateways_port = flow.binding().port;
    write(FLOWS, kind, &flow.original, |event| {
        scratch::copy(&flow.translated, &mut event.translated);
        if flow.delivery == delivery::GATEWAY {
            event.translated.source_port = gateways_port;
        }
        (event.route, event.exit) = (flow.route, flow.exit);
        (event.opened, event.expires) = (flow.opened, flow.expires);
        (event.bytes_out, event.bytes_in) = (flow.out.bytes, flow.back.bytes);
        (event.sent, event.received) = (flow.sent, flow.received);
        event.generation = flow.origin.generation;
    });
}

/// Of `scratch.ticket`, which was just issued for a route.
#[inline(always)]
pub fn waiting(scratch: &Scratch) {
    if is_watched() {
        write_admission(scratch, kind::WAITING);
    }
}

/// Of `scratch.ticket`, which was just redeemed.
#[inline(always)]
pub fn admitted(scratch: &Scratch) {
    if is_watched() {
        write_admission(scratch, kind::ADMITTED);
    }
}

#[inline(never)]
fn write_admission(scratch: &Scratch, kind: u8) {
    write_ticket(ADMISSIONS, kind, scratch);
}

/// Of `scratch.ticket`, whose forerunner has expired unused.
#[inline(never)]
pub fn blocked(scratch: &Scratch) {
    write_ticket(REFUSALS, kind::BLOCKED, scratch);
}

/// With the destination that the firewall sees.
#[inline(always)]
fn write_ticket(ring: Ring, kind: u8, scratch: &Scratch) {
    let is_readdressed = scratch.ticket.purpose == purpose::READDRESSED;
    let judged = is_readdressed
        .then(|| true_address(&scratch.ticket.tuple))
        .flatten();
    write(ring, kind, &scratch.ticket.tuple, |event| {
        (event.route, event.generation) = (scratch.route, scratch.ticket.origin.generation);
        if let Some(address) = judged {
            event.tuple.destination = *address;
        }
    });
}

#[inline(never)]
pub fn refused(scratch: &Scratch, reason: Reason, is_the_nodes: bool) {
    // After the masquerade, only the ticket says who sent it.
    let (tuple, sender) = if scratch.has_ticket {
        (&scratch.ticket.tuple, scratch.ticket.origin.generation)
    } else if is_the_nodes {
        (&scratch.packet.tuple, generation::HOST)
    } else {
        (&scratch.packet.tuple, generation::UNIDENTIFIED)
    };
    write(REFUSALS, kind::REFUSED, tuple, |event| {
        (event.route, event.generation, event.reason) = (scratch.route, sender, reason as u8);
    });
}

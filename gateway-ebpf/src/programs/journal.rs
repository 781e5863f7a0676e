//! Writing the journal. While nobody watches, a flow pays for reading one word.

use byway_ebpf::{
    address::Tuple,
    flow::{Flow, flag, generation},
    journal::{ADMISSIONS, Event, FLOWS, REFUSALS, Ring, WATCHED_UNTIL, kind},
    reason::Reason,
};

use crate::{
    atomic, direct,
    maps::{JOURNAL, JOURNAL_STATE, entry, now},
    ticket,
    work::{self, Work},
};

#[inline(always)]
pub fn is_watched() -> bool {
    let Some(until) = entry(JOURNAL_STATE.get_ptr_mut(WATCHED_UNTIL)) else {
        return false;
    };
    let deadline = *until;
    // Zero spares the clock. A watcher may have put the deadline off meanwhile.
    deadline != 0 && (now() < deadline || !atomic::exchange(until, deadline, 0))
}

#[inline(always)]
fn write(ring: Ring, kind: u8, tuple: &Tuple, fill: impl FnOnce(&mut Event)) {
    let Some(counter) = entry(JOURNAL_STATE.get_ptr_mut(ring.counter)) else {
        return;
    };
    let number = atomic::next(counter);
    let Some(event) = entry(JOURNAL.get_ptr_mut(ring.place_of(number))) else {
        return;
    };
    work::clear(event);
    work::copy(tuple, &mut event.tuple);
    (event.number, event.at, event.kind) = (number, now(), kind);
    fill(event);
    event.seal = event.digest();
}

#[inline(always)]
pub fn opened(flow: &mut Flow) {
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
fn write_flow(flow: &Flow, kind: u8) {
    write(FLOWS, kind, &flow.original, |event| {
        (event.route, event.exit) = (flow.route, flow.exit);
        (event.opened, event.expires) = (flow.opened, flow.expires);
        (event.bytes_out, event.bytes_in) = (flow.out.bytes, flow.back.bytes);
        (event.sent, event.received) = (flow.sent, flow.received);
        event.generation = flow.origin.generation;
    });
}

/// Of `work.ticket`, which was just issued for a route.
#[inline(always)]
pub fn waiting(work: &Work) {
    if is_watched() {
        write_admission(work, kind::WAITING);
    }
}

/// Of `work.ticket`, which was just redeemed.
#[inline(always)]
pub fn admitted(work: &Work) {
    if is_watched() {
        write_admission(work, kind::ADMITTED);
    }
}

#[inline(never)]
fn write_admission(work: &Work, kind: u8) {
    write_ticket(ADMISSIONS, kind, work);
}

/// Of `work.ticket`, whose forerunner has expired unused.
#[inline(never)]
pub fn blocked(work: &Work) {
    write_ticket(REFUSALS, kind::BLOCKED, work);
}

/// With the destination that the firewall sees.
#[inline(always)]
fn write_ticket(ring: Ring, kind: u8, work: &Work) {
    let is_readdressed = work.ticket.purpose == ticket::purpose::READDRESSED;
    let judged = is_readdressed
        .then(|| direct::true_address(&work.ticket.tuple))
        .flatten();
    write(ring, kind, &work.ticket.tuple, |event| {
        (event.route, event.generation) = (work.route, work.ticket.origin.generation);
        if let Some(address) = judged {
            event.tuple.destination = *address;
        }
    });
}

#[inline(never)]
pub fn refused(work: &Work, reason: Reason, is_the_nodes: bool) {
    // After the masquerade, only the ticket says who sent it.
    let (tuple, sender) = if work.has_ticket {
        (&work.ticket.tuple, work.ticket.origin.generation)
    } else if is_the_nodes {
        (&work.packet.tuple, generation::HOST)
    } else {
        (&work.packet.tuple, generation::UNIDENTIFIED)
    };
    write(REFUSALS, kind::REFUSED, tuple, |event| {
        (event.route, event.generation, event.reason) = (work.route, sender, reason as u8);
    });
}

//! Tickets: how the uplink hook knows a packet that the pod hook let into the stack.
//!
//! The ticket's number travels as the packet's hash. The number alone proves nothing, since other
//! packets carry arbitrary hashes: it must match a pending entry.

use aya_ebpf::bindings::BPF_NOEXIST;
use byway_ebpf::address::{Address, Tuple};

use crate::common::{
    atomic, flow_events,
    maps::{ADMISSIONS, SECOND, TICKETS, entry, is_current, now, setting},
    packet::Kind,
    records::{Ticket, purpose},
    scratch::Scratch,
    skb::Skb,
};

/// Long enough for a firewall that decides in user space, and short of a second.
const LIFETIME: u64 = SECOND * 9 / 10;
/// For datagrams that no route takes. Those that follow get the number from the pass cache.
const MANY_USES: u64 = 1 << 30;

/// Stamps the packet. `scratch.ticket` holds its origin.
#[inline(never)]
pub fn issue(skb: Skb, scratch: &mut Scratch, purpose: u64) {
    let is_logged = scratch.route != 0 || purpose == purpose::READDRESSED;
    if is_logged {
        scratch.never_repeat();
    }
    let is_reusable = !is_logged && scratch.packet.kind == Kind::Udp;
    let ticket = &mut scratch.ticket;
    ticket.tuple = scratch.packet.tuple;
    ticket.purpose = purpose;
    ticket.expires = now() + LIFETIME;
    ticket.uses = if is_reusable { MANY_USES } else { 1 };
    let number = number_of(ticket);
    skb.set_hash(number);
    let ticket = &scratch.ticket;
    // Two CPUs may come here at once with a flow's first datagrams, and each needs a use.
    let mut pending = entry(TICKETS.get_ptr_mut(number));
    if pending.is_none() && TICKETS.insert(number, ticket, BPF_NOEXIST.into()).is_err() {
        pending = entry(TICKETS.get_ptr_mut(number));
    }
    match pending {
        Some(pending) if is_reusable && is_same_flow(pending, ticket) => {
            (pending.purpose, pending.uses, pending.expires) = (purpose, MANY_USES, ticket.expires);
        }
        Some(pending) if is_same_flow(pending, ticket) => {
            let (expires, unused) = (pending.expires, pending.uses);
            let is_waiting = (1..MANY_USES / 2).contains(&unused);
            let has_expired = now() >= expires || unused as i64 >= MANY_USES as i64 / 2;
            if has_expired && atomic::exchange(&mut pending.expires, expires, ticket.expires) {
                atomic::add(&mut pending.uses, unused.wrapping_neg());
            }
            pending.purpose = ticket.purpose;
            atomic::add(&mut pending.uses, 1);
            // Left to expire, or a steady sender would never be found blocked.
            if is_waiting && !has_expired && is_logged {
                return;
            }
            pending.expires = ticket.expires;
            if is_waiting && is_logged {
                flow_events::blocked(scratch);
            }
        }
        Some(_) => drop(TICKETS.insert(number, ticket, 0)),
        None => {}
    }
    if is_logged {
        flow_events::waiting(scratch);
    }
}

#[inline(always)]
fn is_same_flow(a: &Ticket, b: &Ticket) -> bool {
    a.origin.generation == b.origin.generation
        && a.tuple.source_port == b.tuple.source_port
        && has_same_destination(&a.tuple, &b.tuple)
}

#[inline(always)]
pub fn has_same_destination(a: &Tuple, b: &Tuple) -> bool {
    a.destination == b.destination
        && a.destination_port == b.destination_port
        && a.protocol == b.protocol
}

/// The same for all of a flow's packets, since the hash also picks queues and paths.
#[inline(always)]
fn number_of(ticket: &Ticket) -> u32 {
    let words = bytemuck::must_cast_ref::<_, [u64; 5]>(&ticket.tuple);
    let mixed = words.iter().fold(
        setting!(secret) ^ u64::from(ticket.origin.generation),
        |mixed, word| {
            let product = (mixed ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            product ^ product >> 29
        },
    );
    ((mixed.wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) as u32).max(1)
}

#[inline(always)]
pub fn is_readdressed(skb: Skb) -> bool {
    entry(TICKETS.get_ptr_mut(skb.hash())).is_some_and(|it| it.purpose == purpose::READDRESSED)
}

/// For a pod's TCP segment that has no flow. If its SYN has a ticket, a proxy on the node took that,
/// and no firewall.
#[inline(never)]
pub fn withdraw(scratch: &mut Scratch, generation: u32) {
    scratch.ticket.tuple = scratch.packet.tuple;
    scratch.ticket.origin.generation = generation;
    let pending = entry(TICKETS.get_ptr_mut(number_of(&scratch.ticket)));
    if let Some(pending) =
        pending.filter(|it| it.uses as i64 > 0 && is_same_flow(it, &scratch.ticket))
    {
        pending.uses = 0;
        scratch.ticket = *pending;
        flow_events::admitted(scratch);
    }
}

/// Uses up the packet's ticket, if it has one, and copies it to `scratch.ticket`.
#[inline(always)]
pub fn redeem(skb: Skb, scratch: &mut Scratch) -> bool {
    let Some(pending) = entry(TICKETS.get_ptr_mut(skb.hash())) else {
        return false;
    };
    let tuple = &scratch.packet.tuple;
    let fits = pending.tuple.protocol == tuple.protocol && pending.tuple.family == tuple.family;
    if !fits || pending.uses as i64 <= 0 || now() >= pending.expires {
        return false;
    }
    atomic::add(&mut pending.uses, 1u64.wrapping_neg());
    scratch.ticket = *pending;
    scratch.has_ticket = true;
    // The next ticket then gets this entry, which is in the processor's cache. Another datagram may need it.
    if scratch.packet.is_syn() && scratch.ticket.uses == 0 {
        let _ = TICKETS.remove(skb.hash());
    }
    flow_events::admitted(scratch);
    skb.clear_hash();
    true
}

/// Leaves in `scratch.key` who, by generation, dials what.
#[inline(always)]
fn admission_key(scratch: &mut Scratch) {
    scratch.key = Tuple {
        source_port: 0,
        ..scratch.draft.original
    };
    scratch.key.source = Address::from_v4(scratch.draft.origin.generation);
}

/// Each packet that the stack admits leaves a conntrack entry that is never answered. Remembering
/// the admission bounds those to about one a second for each pod, destination and port.
#[inline(always)]
pub fn remember_admission(scratch: &mut Scratch) {
    admission_key(scratch);
    let _ = ADMISSIONS.insert(&scratch.key, &scratch.ticket.expires, 0);
}

#[inline(always)]
pub fn was_just_admitted(scratch: &mut Scratch) -> bool {
    admission_key(scratch);
    is_current(&ADMISSIONS, &scratch.key)
}

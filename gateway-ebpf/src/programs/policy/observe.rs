//! Counting the connections that a route in `observe` mode would have won.

use byway_ebpf::{address::Tuple, routing::Observation};

use crate::common::{
    atomic,
    maps::{OBSERVED, ROUTE_COUNTERS, entry, now},
    packet::Packet,
};

/// `tuple` is the sender's own, so that both hooks, and every retry, count a connection once.
#[inline(never)]
pub fn count(route: u64, tuple: &Tuple, packet: &Packet) {
    let first_sequence = if packet.is_syn() {
        packet.transport.sequence.into()
    } else {
        0
    };
    let now = now();
    let is_same = |seen: &&mut Observation| {
        seen.route == route && seen.first_sequence == first_sequence && now < seen.expires()
    };
    if let Some(seen) = entry(OBSERVED.get_ptr_mut(tuple)).filter(is_same) {
        seen.last_seen = now;
        return;
    }
    let _ = OBSERVED.insert(
        tuple,
        Observation {
            route,
            first_seen: now,
            last_seen: now,
            first_sequence,
        },
        0,
    );
    if let Some(counters) = entry(ROUTE_COUNTERS.get_ptr_mut(route)) {
        atomic::add(&mut counters.flows, 1);
    }
}

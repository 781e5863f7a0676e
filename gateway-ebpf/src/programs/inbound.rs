//! Telling the reply to an inbound UDP datagram from the start of a new flow.

use byway_ebpf::address::Tuple;

use crate::{
    maps::{INBOUND, SECOND, entry, now, setting},
    packet::Kind,
    route,
    work::Work,
};

/// Notes a datagram from a routed address, under the tuple that its reply will have at `side`.
#[inline(always)]
pub fn note(work: &mut Work, side: u8) {
    if work.packet.kind != Kind::Udp || !route::covers(work, work.packet.tuple.source) {
        return;
    }
    work.key = work.packet.tuple.reversed(side);
    match entry(INBOUND.get_ptr_mut(&work.key)) {
        Some(expires) => *expires = deadline(),
        None => drop(INBOUND.insert(&work.key, deadline(), 0)),
    }
}

/// A reply keeps the exchange alive too, as it does in conntrack.
#[inline(always)]
pub fn is_reply(tuple: &Tuple) -> bool {
    let Some(expires) = entry(INBOUND.get_ptr_mut(tuple)).filter(|expires| now() < **expires)
    else {
        return false;
    };
    *expires = deadline();
    true
}

#[inline(always)]
fn deadline() -> u64 {
    now() + u64::from(setting!(udp_idle_seconds)) * SECOND
}

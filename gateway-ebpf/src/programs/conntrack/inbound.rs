//! Telling the reply to an inbound UDP datagram from the start of a new flow.
//!
//! `INBOUND` holds the tuples that keep their path, each until a deadline.

use byway_ebpf::{
    address::{Address, Tuple},
    flow::side,
};

use crate::{
    common::{
        maps::{INBOUND, SECOND, entry, is_current, now, setting},
        packet::Kind,
        scratch,
        scratch::Scratch,
    },
    policy::{cilium, route},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reply {
    No,
    /// Its destination has sent the node a datagram, which a NodePort may have led to this pod.
    Perhaps,
    Yes,
}

/// Notes a datagram from a routed address, under the tuple that its reply will have at `side`.
#[inline(always)]
pub fn record(scratch: &mut Scratch, side: u8) {
    if scratch.packet.kind != Kind::Udp || !route::covers(scratch, scratch.packet.tuple.source) {
        return;
    }
    scratch.key = scratch.packet.tuple.reversed(side);
    remember(&scratch.key);
    if side == side::STACK {
        forget_source(&mut scratch.key);
        remember(&scratch.key);
    }
}

#[inline(always)]
fn forget_source(key: &mut Tuple) {
    (key.source, key.source_port) = (Address::default(), 0);
}

#[inline(never)]
pub fn remember(tuple: &Tuple) {
    match entry(INBOUND.get_ptr_mut(tuple)) {
        Some(expires) => *expires = deadline(),
        None => drop(INBOUND.insert(tuple, deadline(), 0)),
    }
}

/// For a pod's datagram, whose tuple is in `scratch.target`. Cilium's BPF host routing delivers past
/// the hook on the pod's interface, so the uplink's notes count too.
#[inline(never)]
pub fn is_reply(scratch: &mut Scratch) -> Reply {
    scratch::copy(&scratch.target, &mut scratch.key);
    scratch.key.side = side::STACK;
    if keeps_its_path(&scratch.target) || keeps_its_path(&scratch.key) {
        return Reply::Yes;
    }
    forget_source(&mut scratch.key);
    if !is_current(&INBOUND, &scratch.key) {
        return Reply::No;
    }
    if !cilium::has_delivered(&scratch.target, &mut scratch.buffer) {
        return Reply::Perhaps;
    }
    // Cilium may undo the NodePort's DNAT only after the uplink's hook.
    scratch::copy(&scratch.target, &mut scratch.key);
    scratch.key.side = side::STACK;
    remember(&scratch.key);
    Reply::Yes
}

/// A reply keeps the exchange alive too, as it does in conntrack.
#[inline(always)]
pub fn keeps_its_path(tuple: &Tuple) -> bool {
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

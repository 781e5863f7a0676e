//! The slots of flows that have lately had a packet, which spares the next ones the flow index.
//!
//! The index costs a helper call and two cache misses in a row, and this one word of an array. An entry
//! is only a guess, which the flow itself must confirm, so none is ever removed and CPUs need no lock.

use byway_ebpf::{
    address::Tuple,
    flow::{Flow, side, slot},
};

use super::flows;
use crate::common::{
    likely::{at_most, equal},
    maps::{FLOW_CACHE, FLOW_CACHE_SETS, entry},
};

/// An entry has the slot below this bit, and a byte of the tuple's hash from it on.
const SLOT_BITS: u32 = 24;

/// The two entries that `tuple` may have, the newer one first, and its part of an entry.
#[inline(always)]
fn set_of(tuple: &Tuple) -> Option<(&'static mut [u32; 2], u32)> {
    let hash = hash_of(tuple);
    let set = entry(FLOW_CACHE.get_ptr_mut(hash >> (32 - FLOW_CACHE_SETS.ilog2())))?;
    Some((set, hash << SLOT_BITS))
}

/// The live flow of `tuple`, and its slot.
#[inline(always)]
pub fn recall(tuple: &Tuple, now: u64) -> Option<(&'static mut Flow, u32)> {
    let (&mut [newer, older], tag) = set_of(tuple)?;
    // Another tuple's entry gives a number that is too high for a slot.
    let mut slot = newer ^ tag;
    if !at_most(slot.into(), (older ^ tag).into()) {
        slot = older ^ tag;
    }
    Some((confirmed(slot, tuple, now)?, slot))
}

#[inline(always)]
pub fn record(tuple: &Tuple, slot: u32) {
    if let Some(([newer, older], tag)) = set_of(tuple) {
        if (*newer ^ tag) >> SLOT_BITS != 0 {
            *older = *newer;
        }
        *newer = tag | slot;
    }
}

/// The flow in `slot`, if it is live and that of `tuple`.
#[inline(always)]
pub fn confirmed(slot: u32, tuple: &Tuple, now: u64) -> Option<&'static mut Flow> {
    let flow = flows::at(slot)?;
    let differences = if side::is_reply(tuple.side) {
        let sent = tuple.reversed(flow.translated.side);
        differences(&sent, &flow.translated) | u64::from(tuple.side ^ flow.reply_side())
    } else {
        differences(tuple, &flow.original)
    };
    (equal(differences | (flow.state ^ slot::LIVE), 0) && at_most(now + 1, flow.expires))
        .then_some(flow)
}

#[inline(always)]
pub fn hash_of(tuple: &Tuple) -> u32 {
    let [a, b, c, d, rest] = *bytemuck::must_cast_ref::<_, [u64; 5]>(tuple);
    let folded = (a ^ b).rotate_left(32) ^ (c ^ d).rotate_left(16) ^ rest;
    (folded.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
}

/// With no branch, so that the verifier has one path to walk.
#[inline(always)]
pub fn differences(a: &Tuple, b: &Tuple) -> u64 {
    let [a, b] = [a, b].map(bytemuck::must_cast_ref::<_, [u64; 5]>);
    (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]) | (a[4] ^ b[4])
}

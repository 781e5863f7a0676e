//! The slots of flows that have lately had a packet, which spares the next ones the flow index.
//!
//! Each CPU has a few, which stay in the processor's cache. Behind them is a large array for all CPUs,
//! which costs one cache miss where the index costs two and a helper call. An entry is only a guess,
//! which the flow itself must confirm, so none is ever removed and CPUs need no lock.

use byway_ebpf::{
    address::Tuple,
    flow::{Flow, side, slot},
};

use super::{address_pairs, flows};
use crate::common::{
    likely::{at_most, equal},
    records::FlowCache,
    scratch::{self, NO_SLOT},
};

/// An entry has the slot below this bit, and seven bits of the tuple's hash from it on.
const SLOT_BITS: u32 = 24;
/// Enough that 99 in 100 of 100,000 busy flows find their entry.
const SETS: usize = 1 << 17;

/// Each set has its newest entry first.
#[unsafe(link_section = ".bss.flows")]
#[unsafe(no_mangle)]
static mut SHARED_FLOW_CACHE: [[u32; 4]; SETS] = [[0; 4]; SETS];

/// Turns a slot into an entry, and back. Another tuple's entry gives a number that is too high for a slot.
#[inline(always)]
fn flip(number: u32, hash: u32) -> u32 {
    // The set bit keeps an empty entry from passing for slot zero's.
    number ^ (hash | 1) << SLOT_BITS
}

impl FlowCache {
    /// The live flow of `tuple` and its slot, if this CPU has lately seen it.
    #[inline(always)]
    pub fn recall(&self, tuple: &Tuple, now: u64) -> Option<(&'static mut Flow, u32)> {
        let hash = hash_of(tuple);
        let slot = flip(self.0[scratch::byte_index(hash >> 24)], hash);
        Some((confirmed(slot, tuple, now)?, slot))
    }

    #[inline(always)]
    pub fn record(&mut self, tuple: &Tuple, slot: u32) {
        let hash = hash_of(tuple);
        self.0[scratch::byte_index(hash >> 24)] = flip(slot, hash);
    }

    /// The slot that the flow index has for `tuple`, or [`NO_SLOT`].
    #[inline(always)]
    pub fn look_up(&mut self, tuple: &Tuple, now: u64) -> u32 {
        if address_pairs::may_have_flow(tuple) {
            self.look_further(tuple, now)
        } else {
            NO_SLOT
        }
    }

    #[inline(never)]
    fn look_further(&mut self, tuple: &Tuple, now: u64) -> u32 {
        let hash = hash_of(tuple);
        let set = scratch::index_below::<SETS>(hash >> (32 - SETS.ilog2()));
        // SAFETY: any value that another CPU writes is valid.
        let set = unsafe { &mut SHARED_FLOW_CACHE[set] };
        let mut slot = (set.iter()).fold(NO_SLOT, |slot, it| slot.min(flip(*it, hash)));
        // These lie in the flow's last two cache lines, which then arrive along with the first two.
        if let Some(flow) = flows::at(slot) {
            scratch::fresh(&flow.origin.ifindex);
            scratch::fresh(&flow.server_end);
        }
        if confirmed(slot, tuple, now).is_none() {
            let Some(indexed) = flows::slot_of(tuple) else {
                return NO_SLOT;
            };
            slot = indexed;
            let mut moving = flip(slot, hash);
            for entry in set {
                moving = core::mem::replace(entry, moving);
                if flip(moving, hash) >> SLOT_BITS == 0 {
                    break;
                }
            }
        }
        self.record(tuple, slot);
        slot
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

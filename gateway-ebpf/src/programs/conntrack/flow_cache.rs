//! The slots of the flows that this CPU has lately seen, which spares their packets the flow index.

use byway_ebpf::{
    address::Tuple,
    flow::{Flow, side, slot},
};

use super::flows;
use crate::common::{records::FlowCache, scratch};

impl FlowCache {
    /// The live flow of `tuple`, and its slot. An entry is only a guess, which the flow itself must confirm.
    #[inline(always)]
    pub fn recall(&self, tuple: &Tuple, now: u64) -> Option<(&'static mut Flow, u32)> {
        let hash = hash_of(tuple);
        let [noted, slot] = self.0[scratch::byte_index(hash >> 24)];
        if noted != hash {
            return None;
        }
        Some((confirmed(slot, tuple, now)?, slot))
    }

    #[inline(always)]
    pub fn record(&mut self, tuple: &Tuple, slot: u32) {
        let hash = hash_of(tuple);
        self.0[scratch::byte_index(hash >> 24)] = [hash, slot];
    }
}

/// The flow in `slot`, if it is live and that of `tuple`.
#[inline(always)]
pub fn confirmed(slot: u32, tuple: &Tuple, now: u64) -> Option<&'static mut Flow> {
    let flow = flows::at(slot)?;
    let differences = if side::is_reply(tuple.side) {
        differences(tuple, &flow.translated.reversed(flow.reply_side()))
    } else {
        differences(tuple, &flow.original)
    };
    (differences | (flow.state ^ slot::LIVE) == 0 && now < flow.expires).then_some(flow)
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

//! The slots of the flows that this CPU has lately seen, which spares their packets the flow index.

use byway_ebpf::{
    address::Tuple,
    flow::{Flow, side, slot},
};

use super::flows;
use crate::common::{scratch, scratch::Scratch};

/// The live flow of the packet's tuple. An entry is only a guess, which the flow itself must confirm.
#[inline(always)]
pub fn recall(scratch: &mut Scratch, side: u8) -> Option<&'static mut Flow> {
    let (tuple, hash) = (&scratch.packet.tuple, hash_of(&scratch.packet.tuple));
    let [noted, slot] = scratch.flow_cache.0[scratch::byte_index(hash >> 24)];
    if noted != hash {
        return None;
    }
    let flow = flows::at(slot)?;
    let differences = if side::is_reply(side) {
        differences(tuple, &flow.translated.reversed(flow.reply_side()))
    } else {
        differences(tuple, &flow.original)
    };
    if differences != 0 || flow.state != slot::LIVE || scratch.now >= flow.expires {
        return None;
    }
    scratch.slot = slot;
    Some(flow)
}

/// That the packet's flow is in `scratch.slot`.
#[inline(always)]
pub fn record(scratch: &mut Scratch) {
    let hash = hash_of(&scratch.packet.tuple);
    scratch.flow_cache.0[scratch::byte_index(hash >> 24)] = [hash, scratch.slot];
}

#[inline(always)]
fn hash_of(tuple: &Tuple) -> u32 {
    let [a, b, c, d, rest] = *bytemuck::must_cast_ref::<_, [u64; 5]>(tuple);
    let folded = (a ^ b).rotate_left(32) ^ (c ^ d).rotate_left(16) ^ rest;
    (folded.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32
}

/// With no branch, so that the verifier has one path to walk.
#[inline(always)]
fn differences(a: &Tuple, b: &Tuple) -> u64 {
    let [a, b] = [a, b].map(bytemuck::must_cast_ref::<_, [u64; 5]>);
    (a[0] ^ b[0]) | (a[1] ^ b[1]) | (a[2] ^ b[2]) | (a[3] ^ b[3]) | (a[4] ^ b[4])
}

//! Checking that the uplinks still have their hooks, before a first packet is let into the stack.
//!
//! Another program may remove one while no agent runs, and the packet would then go direct. So the
//! pod's hook sends each uplink a probe, which the uplink's hook counts and drops before the call
//! returns. A probe can only be a copy of the packet, and reaches the wire if the hook is missing, so
//! the packet is zeroed for that long. An uplink that no agent has seen has no hook either.

use aya_ebpf::bindings::TC_ACT_SHOT;
use byway_ebpf::{reason::Reason, routing::MAX_ROUTED_UPLINKS};

use crate::common::{
    maps::{PROBES_SEEN, SAVED_BYTES, UPLINKS, entry, node, situation},
    records::CHUNK_LEN,
    scratch,
    scratch::Scratch,
    skb::{Skb, repeat, tag},
};

static ZEROS: [u8; CHUNK_LEN] = [0; CHUNK_LEN];

struct Probing {
    skb: Skb,
    has_failed: u64,
}

/// At an uplink's hook, for a packet with [`tag::PROBE`].
#[inline(always)]
pub fn answer() -> i32 {
    if let Some(seen) = entry(PROBES_SEEN.get_ptr_mut(0)) {
        *seen += 1;
    }
    TC_ACT_SHOT
}

#[inline(never)]
pub fn check_uplinks(skb: Skb, scratch: &mut Scratch) -> Result<(), Reason> {
    scratch.never_repeat();
    let way_out = skb.way_out(&scratch.packet.tuple, &mut scratch.buffer);
    let is_unknown =
        way_out > situation(|it| &it.newest_link) && UPLINKS.get_ptr(way_out).is_none();
    if is_unknown || node().is_some_and(|node| node.is_bypassed != 0) {
        return Err(Reason::UplinkUnhooked);
    }
    let (chunks, own_tag) = (skb.len().div_ceil(CHUNK_LEN as u32), skb.tag());
    let mut probing = Probing { skb, has_failed: 0 };
    repeat(chunks, &mut probing, blank);
    if probing.has_failed != 0 {
        return Err(Reason::KernelRefused);
    }
    skb.set_tag(tag::PROBE);
    repeat(MAX_ROUTED_UPLINKS as u32, &mut probing, probe);
    skb.set_tag(own_tag);
    if probing.has_failed != 0 {
        return Err(Reason::UplinkUnhooked);
    }
    repeat(chunks, &mut probing, restore);
    if probing.has_failed != 0 {
        return Err(Reason::KernelRefused);
    }
    Ok(())
}

extern "C" fn blank(index: u64, probing: &mut Probing) -> u64 {
    on_chunk(index, probing, |skb, at, saved, len| {
        skb.load_some(at, saved, len)?;
        skb.store_some(at, &ZEROS, len)
    })
}

extern "C" fn restore(index: u64, probing: &mut Probing) -> u64 {
    on_chunk(index, probing, |skb, at, saved, len| {
        skb.store_some(at, saved, len)
    })
}

#[inline(always)]
fn on_chunk(
    index: u64,
    probing: &mut Probing,
    change: impl FnOnce(Skb, u32, &mut [u8; CHUNK_LEN], u32) -> Result<(), Reason>,
) -> u64 {
    let (skb, at) = (probing.skb, index as u32 * CHUNK_LEN as u32);
    let len = skb.len().wrapping_sub(at).min(CHUNK_LEN as u32);
    let saved = entry(SAVED_BYTES.get_ptr_mut(index as u32));
    probing.has_failed = saved
        .is_none_or(|saved| change(skb, at, saved, len).is_err())
        .into();
    probing.has_failed
}

extern "C" fn probe(index: u64, probing: &mut Probing) -> u64 {
    let (Some(node), Some(seen)) = (node(), entry(PROBES_SEEN.get_ptr_mut(0))) else {
        return 1;
    };
    let uplink = node.routed_uplinks[scratch::index_below::<MAX_ROUTED_UPLINKS>(index as u32)];
    if uplink == 0 {
        return 1;
    }
    let before = scratch::fresh(seen);
    // It reports the hook's drop as a failure.
    let _ = probing.skb.send_copy(uplink, 0);
    let is_unhooked = scratch::fresh(seen) == before && probing.skb.mtu_of(uplink).is_some();
    probing.has_failed = is_unhooked.into();
    probing.has_failed
}

//! Handing a message to the agent, which writes the maps and only then replies.

use aya_ebpf::helpers;
use byway_ebpf::{
    dns::{Handoff, handoff},
    reason::Reason,
    settings::{FROZEN_AFTER_SECONDS, duty},
};

use crate::common::{
    liveness_socket,
    maps::{HANDOFF_BUDGETS, HANDOFFS, SECOND, entry},
    records::{HEAD_LEN, PREFIX_LEN, READ_LEN},
    scratch,
    scratch::Scratch,
    skb::Skb,
};

/// Each sender may ask 2000 times a second, and 2048 times at once: less than the ring holds.
const COST: u64 = SECOND / 2000;
const BURST: u64 = 2048 * COST;

/// A slow agent is given longer when the kernel has no answer of its own.
#[inline(always)]
pub fn is_agent_alive(skb: Skb, has_answer: bool) -> bool {
    liveness_socket::is_agent_alive(
        skb,
        duty::LOOP,
        if has_answer { 2 } else { FROZEN_AFTER_SECONDS },
    )
}

/// Puts the packet's bytes from `from` to `end` after the first `kept` of the message, as far as they fit.
#[inline(never)]
pub fn load(skb: Skb, scratch: &mut Scratch, kept: u32, from: u32, end: u32) {
    let message = &mut scratch.dns.message;
    let kept = scratch::index_below::<HEAD_LEN>(kept);
    let len = end.saturating_sub(from).min((READ_LEN - 1 - kept) as u32);
    let bytes = bytemuck::must_cast_mut::<_, [u8; READ_LEN + HEAD_LEN]>(&mut message.bytes);
    let into = bytes[kept..].first_chunk_mut::<READ_LEN>();
    let is_loaded = into.is_some_and(|into| skb.load_some(from, into, len).is_ok());
    message.handoff.len = kept as u32 + if is_loaded { len } else { 0 };
}

#[inline(always)]
pub fn load_datagram(skb: Skb, scratch: &mut Scratch) {
    load(
        skb,
        scratch,
        PREFIX_LEN as u32,
        scratch.packet.l4 + 8,
        skb.len(),
    );
}

/// Sends what was loaded, for the client in `scratch.dns.lookup`.
#[inline(never)]
pub fn agent(scratch: &mut Scratch, kind: u32) -> Result<(), Reason> {
    let (client, message) = (&scratch.dns.lookup.client, &mut scratch.dns.message);
    // A passed query has paid for its response.
    if kind != handoff::ANSWERED && (kind == handoff::PASSED || scratch.dns.lookup.passed_hash == 0)
    {
        match entry(HANDOFF_BUDGETS.get_ptr_mut(&client.origin.ifindex)) {
            Some(paid_until) if *paid_until > scratch.now + BURST => return Err(Reason::DnsFlood),
            Some(paid_until) => *paid_until = scratch.now.max(*paid_until) + COST,
            None => drop(HANDOFF_BUDGETS.insert(&client.origin.ifindex, &scratch.now, 0)),
        }
    }
    scratch::copy(client, &mut message.handoff.client);
    message.handoff.kind = kind;
    let len = size_of::<Handoff>() + scratch::index_below::<READ_LEN>(message.handoff.len);
    // SAFETY: the ring is a map, and `len` is within `message`, which the helper only reads.
    let status = unsafe {
        let ring = core::ptr::from_ref(&HANDOFFS).cast_mut().cast();
        helpers::bpf_ringbuf_output(ring, core::ptr::from_mut(message).cast(), len as u64, 0)
    };
    if status < 0 {
        Err(Reason::DnsFlood)
    } else {
        Ok(())
    }
}

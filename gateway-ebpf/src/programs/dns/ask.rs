//! Handing a query to the agent, which writes the maps and only then replies.

use byway_ebpf::{dns::Miss, reason::Reason};

use super::question::HEADER_LEN;
use crate::common::{
    liveness_socket,
    maps::{HEARTBEAT, MISS_BUDGETS, MISSES, SECOND, entry, now},
    scratch,
    scratch::Scratch,
    skb::Skb,
    verdict::{Outcome, Stop},
};

/// Each sender may ask 2000 times a second, and 2048 times at once: less than the ring holds.
const COST: u64 = SECOND / 2000;
const BURST: u64 = 2048 * COST;

/// A dead agent has no liveness socket, and a hung one no heartbeat. A slow one is given longer when the
/// kernel has no answer of its own.
#[inline(always)]
pub fn is_agent_alive(skb: Skb, has_answer: bool) -> bool {
    let patience = if has_answer { 2 * SECOND } else { 10 * SECOND };
    if entry(HEARTBEAT.get_ptr_mut(0)).is_none_or(|beat| *beat + patience < now()) {
        return false;
    }
    liveness_socket::is_lit(skb)
}

#[inline(never)]
pub fn agent(skb: Skb, scratch: &mut Scratch) -> Outcome {
    let asked = &mut scratch.query.asked;
    let now = now();
    match entry(MISS_BUDGETS.get_ptr_mut(asked.origin.ifindex)) {
        Some(paid_until) if *paid_until > now + BURST => return Err(Reason::DnsFlood.into()),
        Some(paid_until) => *paid_until = now.max(*paid_until) + COST,
        None => drop(MISS_BUDGETS.insert(asked.origin.ifindex, now, 0)),
    }
    let name_at = scratch.packet.l4 + 8 + HEADER_LEN as u32;
    skb.load_some(name_at, &mut asked.name, asked.name_len)?;
    scratch::copy(&scratch.packet.tuple, &mut asked.tuple);
    MISSES
        .output::<Miss>(&*asked, 0)
        .or(Err(Reason::DnsFlood))?;
    Err(Stop::Consumed)
}

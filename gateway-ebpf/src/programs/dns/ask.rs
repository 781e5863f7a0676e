//! Handing a query to the agent, which writes the maps and only then replies.

use aya_ebpf::{bindings::BPF_F_CURRENT_NETNS, helpers};
use byway_ebpf::{
    dns::{BEACON, Miss},
    reason::Reason,
};

use crate::{
    maps::{HEARTBEAT, MISS_BUDGETS, MISSES, SECOND, entry, now, setting},
    skb::Skb,
    verdict::{Outcome, Stop},
    work::{self, Work},
};

/// Each sender may ask 2000 times a second, and 2048 times at once: less than the ring holds.
const COST: u64 = SECOND / 2000;
const BURST: u64 = 2048 * COST;

/// A dead agent has no beacon, and a hung one no heartbeat. A slow one is given longer when the
/// kernel has no answer of its own.
#[inline(never)]
pub fn is_agent_alive(skb: Skb, has_answer: bool) -> bool {
    let patience = if has_answer { 2 * SECOND } else { 10 * SECOND };
    if entry(HEARTBEAT.get_ptr_mut(0)).is_none_or(|beat| *beat + patience < now()) {
        return false;
    }
    let beacon = u32::from_ne_bytes(BEACON);
    let mut lookup = [
        beacon,
        beacon,
        bytemuck::must_cast([1, setting!(agent_port).to_be()]),
    ];
    // SAFETY: `lookup` is the IPv4 form of `struct bpf_sock_tuple`, and a socket that is found is
    // read before it is released, once.
    unsafe {
        let socket = helpers::bpf_sk_lookup_udp(
            skb.raw().cast(),
            lookup.as_mut_ptr().cast(),
            12,
            BPF_F_CURRENT_NETNS as u64,
            0,
        );
        if socket.is_null() {
            return false;
        }
        let is_beacon = (*socket).src_ip4 == beacon;
        helpers::bpf_sk_release(socket.cast());
        is_beacon
    }
}

#[inline(never)]
pub fn agent(work: &mut Work) -> Outcome {
    let asked = &mut work.query.asked;
    let now = now();
    match entry(MISS_BUDGETS.get_ptr_mut(asked.origin.ifindex)) {
        Some(paid_until) if *paid_until > now + BURST => return Err(Reason::DnsFlood.into()),
        Some(paid_until) => *paid_until = now.max(*paid_until) + COST,
        None => drop(MISS_BUDGETS.insert(asked.origin.ifindex, now, 0)),
    }
    work::copy(&work.packet.tuple, &mut asked.tuple);
    MISSES
        .output::<Miss>(&*asked, 0)
        .or(Err(Reason::DnsFlood))?;
    Err(Stop::Consumed)
}

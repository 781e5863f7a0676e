//! Pods that serve DNS. Their own queries pass, or the agent's lookups would come back to it.

use aya_ebpf::helpers;
use byway_ebpf::dns::{ALL_NAMES, PORT};

use crate::common::{
    maps::{DNS_SERVERS, SECOND, entry, now},
    packet::{Kind, tcp},
    scratch::Scratch,
    skb::Skb,
};

/// In the place of a name's hash.
const NOT_LISTENING: u64 = 1;

#[inline(always)]
fn is_noted(skb: Skb, name: u64, for_another: u64) -> bool {
    entry(DNS_SERVERS.get_ptr_mut([skb.ifindex().into(), name]))
        .is_some_and(|until| now() + for_another < *until)
}

#[inline(always)]
fn record(skb: Skb, name: u64, lifetime: u64) {
    let _ = DNS_SERVERS.insert([skb.ifindex().into(), name], now() + lifetime, 0);
}

/// The pod and the present sixteen timer ticks. The verifier turns this clock into a plain load.
#[inline(always)]
fn sighting(skb: Skb) -> u64 {
    // SAFETY: the helper takes no argument.
    let ticks = unsafe { helpers::bpf_jiffies64() };
    ticks >> 4 << 32 | u64::from(skb.ifindex())
}

#[inline(always)]
pub fn was_just_seen(skb: Skb) -> bool {
    Scratch::of_last_hook().is_some_and(|scratch| scratch.query.last_server == sighting(skb))
}

/// For each packet from a pod. What its kernel sends from a closed port must not make it a server,
/// or any neighbour could turn its routes by name off.
#[inline(always)]
pub fn note_answer(skb: Skb, scratch: &mut Scratch) {
    let packet = &scratch.packet;
    let is_answer =
        packet.tuple.source_port == PORT && (packet.kind == Kind::Udp || packet.has_flag(tcp::SYN));
    if is_answer && scratch.query.last_server != sighting(skb) {
        if is_noted(skb, ALL_NAMES, 3500 * SECOND) {
            scratch.query.last_server = sighting(skb);
        } else {
            record(skb, ALL_NAMES, 3600 * SECOND);
        }
    }
    if packet.kind == Kind::IcmpError && scratch.quoted.tuple.destination_port == PORT {
        record(skb, NOT_LISTENING, 10 * SECOND);
    }
}

/// For a query to a pod, which may forward it before it has ever answered one.
#[inline(always)]
pub fn note_query(skb: Skb, scratch: &mut Scratch) {
    let is_known =
        scratch.query.last_server == sighting(skb) || is_noted(skb, ALL_NAMES, 5 * SECOND);
    if !is_known && super::question::read(skb, scratch).is_ok() {
        record(skb, scratch.query.hash, 5 * SECOND);
    }
}

#[inline(always)]
pub fn is_forwarding(skb: Skb, name_hash: u64) -> bool {
    is_noted(skb, ALL_NAMES, 0) || (is_noted(skb, name_hash, 0) && !is_noted(skb, NOT_LISTENING, 0))
}

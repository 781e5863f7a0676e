//! The connections with no flow that this CPU's hooks have let pass in this tick of the timer.
//!
//! Their next packets pass in the same way, with no lookup. What the full path notes of a connection
//! lasts for seconds, so once in a tick is enough. A new flow may have any tuple, so it empties the cache.

use byway_ebpf::address::Tuple;

use super::{
    address_pairs,
    flow_cache::{differences, hash_of},
};
use crate::common::{
    atomic,
    maps::entry,
    packet::{Kind, tcp},
    records::{Arrival, PASSES, Pass},
    scratch,
    scratch::{NO_SLOT, Scratch},
    skb::{Skb, tag},
};

/// Only the middle word counts. The rest keep its cache line from what the prefilter reads.
#[unsafe(link_section = ".data.state")]
#[unsafe(no_mangle)]
static mut FLOWS_OPENED: [u64; 15] = [0; 15];

#[inline(always)]
fn flows_opened() -> *mut u64 {
    (&raw mut FLOWS_OPENED).cast::<u64>().wrapping_add(7)
}

/// Call it once a new flow is in the index.
#[inline(always)]
pub fn invalidate() {
    if let Some(count) = entry(Some(flows_opened())) {
        // Unlike a plain addition, this is a barrier.
        atomic::next(count);
    }
}

/// It changes with each tick and each new flow.
#[inline(always)]
fn epoch(scratch: &Scratch) -> u64 {
    // SAFETY: the word is aligned, and any value that another CPU writes is valid.
    let opened = unsafe { flows_opened().read_volatile() };
    opened.wrapping_add(scratch.tick.number())
}

#[inline(always)]
fn devices(skb: Skb) -> u64 {
    u64::from(skb.ifindex()) << 32 | u64::from(skb.ingress_ifindex())
}

#[inline(always)]
fn place(tuple: &Tuple) -> usize {
    scratch::index_below::<PASSES>(hash_of(tuple) >> 24)
}

/// Call it before a hook looks for the packet's flow, or changes its hash.
#[inline(always)]
pub fn note_arrival(skb: Skb, scratch: &mut Scratch) {
    address_pairs::review(skb, scratch.tick.number());
    scratch.arrival = Arrival {
        epoch: epoch(scratch),
        hash: skb.hash(),
        may_repeat: (skb.tag() & !0xff == tag::NONE).into(),
    };
    atomic::order_loads();
}

/// Whether the packet may pass. It then has the hash and the tag that the last one got.
#[inline(always)]
pub fn repeat(skb: Skb, scratch: &Scratch, tuple: &Tuple) -> bool {
    let pass = &scratch.passes[place(tuple)];
    if pass.epoch != epoch(scratch)
        || differences(tuple, &pass.tuple)
            | (pass.devices ^ devices(skb))
            | u64::from(pass.hash_before ^ skb.hash())
            != 0
    {
        return false;
    }
    match pass.hash_after {
        hash if hash == pass.hash_before => {}
        0 => skb.clear_hash(),
        hash => skb.set_hash(hash),
    }
    if pass.is_judged != 0 {
        skb.set_tag(tag::JUDGED);
    }
    true
}

/// The tuple's side tells the hooks of one device apart.
#[inline(always)]
pub fn record(skb: Skb, scratch: &mut Scratch, tuple: &Tuple) {
    let Pass {
        tuple: known,
        devices: by,
        epoch,
        hash_before,
        hash_after,
        is_judged,
    } = &mut scratch.passes[place(tuple)];
    scratch::copy(tuple, known);
    (*by, *epoch) = (devices(skb), scratch.arrival.epoch);
    (*hash_before, *hash_after) = (scratch.arrival.hash, skb.hash());
    *is_judged = (skb.tag() == tag::JUDGED).into();
}

/// For a packet that the full path has let pass.
#[inline(never)]
pub fn record_if_plain(skb: Skb, scratch: &mut Scratch, side: u8) {
    let packet = &scratch.packet;
    let flags = packet.transport.flags & (tcp::SYN | tcp::RST | tcp::ACK);
    let is_plain = packet.kind == Kind::Udp || (packet.kind == Kind::Tcp && flags == tcp::ACK);
    if is_plain && scratch.arrival.may_repeat != 0 && scratch.slot == NO_SLOT {
        let tuple = Tuple {
            side,
            ..packet.tuple
        };
        record(skb, scratch, &tuple);
    }
}

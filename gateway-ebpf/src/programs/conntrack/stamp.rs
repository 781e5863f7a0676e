//! Keeping a flow's packets off the uplinks while its pod has lost its hook.
//!
//! Such a packet reaches an uplink masqueraded, and looks like one of a connection that goes direct.
//! So the pod's hook stamps the hash of what it lets pass, and the uplink's hook drops what has no
//! stamp and is for a routed address and for a port that flows use.
//!
//! The prefilter lets a packet for a Service pass with no stamp. So after a drop it is off for some
//! seconds, in which the sender's next try gets a stamp and the connection is remembered.

use byway_ebpf::{reason::Reason, routing::class};

use super::inbound;
use crate::{
    common::{
        maps::{FLOW_PORTS, SECOND, entry},
        scratch,
        scratch::Scratch,
        skb::Skb,
    },
    policy::{route, sender},
};

/// The hash also picks queues and paths, so there are this many stamps, spread over all its bits.
const STAMPS: u32 = 1024;
const SPREAD: u32 = 0x9e37_79b1;
const INVERSE: u32 = 0x0e8b_2f51;
const _: () = assert!(SPREAD.wrapping_mul(INVERSE) == 1);

/// Until when pods' hooks stamp every packet, or zero.
#[unsafe(link_section = ".data.state")]
#[unsafe(no_mangle)]
static mut STAMP_ALL_UNTIL: u64 = 0;

#[inline(always)]
pub fn all_until() -> u64 {
    // SAFETY: the word is aligned, and any value that another CPU writes is valid.
    unsafe { (&raw const STAMP_ALL_UNTIL).read_volatile() }
}

#[inline(always)]
fn set_all_until(deadline: u64) {
    // SAFETY: as above.
    unsafe { (&raw mut STAMP_ALL_UNTIL).write_volatile(deadline) }
}

#[inline(always)]
pub fn set(skb: Skb, ports: u16) {
    skb.set_hash((u32::from(ports) % STAMPS + 1).wrapping_mul(SPREAD));
}

#[inline(always)]
pub fn is_on(skb: Skb) -> bool {
    skb.hash().wrapping_mul(INVERSE).wrapping_sub(1) < STAMPS
}

/// At a pod's hook, for a packet that opens no connection and belongs to no flow.
#[inline(always)]
pub fn apply(skb: Skb, scratch: &Scratch) {
    let tuple = &scratch.packet.tuple;
    set(skb, tuple.source_port ^ tuple.destination_port);
    if (1..scratch.now).contains(&all_until()) {
        set_all_until(0);
    }
}

#[inline(always)]
fn ways_of(port: u16) -> Option<&'static mut u8> {
    let ports = entry(FLOW_PORTS.get_ptr_mut(u32::from(port >> 8)))?;
    Some(&mut ports[scratch::byte_index(port.into())])
}

/// The bits of a destination port's byte: a pod's flow to it has gone round the stack, or through it.
pub const ROUND_THE_STACK: u8 = 1;
pub const THROUGH_THE_STACK: u8 = 2;

#[inline(always)]
pub fn note_port(port: u16, way: u8) {
    if let Some(ways) = ways_of(port).filter(|ways| **ways & way == 0) {
        *ways |= way;
    }
}

/// Whether a flow to the packet's port has gone that way.
#[inline(always)]
pub fn has_port_gone(scratch: &Scratch, way: u8) -> bool {
    is_noted(scratch.servers_port().1, way)
}

#[inline(always)]
pub fn is_noted(port: u16, way: u8) -> bool {
    ways_of(port).is_some_and(|ways| *ways & way != 0)
}

/// At an uplink, for a packet that opens no connection and belongs to no flow there.
#[inline(never)]
pub fn check(skb: Skb, scratch: &mut Scratch) -> Result<(), Reason> {
    let has_stamp = is_on(skb);
    if has_stamp && all_until() == 0 {
        return Ok(());
    }
    if !has_port_gone(scratch, ROUND_THE_STACK)
        || !sender::is_pod(skb, scratch)
        || !route::covers(scratch, scratch.packet.tuple.destination)
    {
        return Ok(());
    }
    if has_stamp {
        inbound::remember(&scratch.packet.tuple);
        return Ok(());
    }
    if !route::must_not_go_direct(scratch, class::UNIDENTIFIED)
        || inbound::keeps_its_path(&scratch.packet.tuple)
    {
        return Ok(());
    }
    set_all_until(scratch.now + 10 * SECOND);
    Err(Reason::PodUnhooked)
}

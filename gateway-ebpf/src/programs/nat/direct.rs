//! A pod's connection to a virtual IP that is to go direct.
//!
//! The firewall must judge the true address, so the pod's hook writes that into the first packet.
//! The uplink by which the packet then leaves becomes the exit of its flow. Replies cannot be left
//! to the stack, since Cilium would hand them to the pod with the true address, past every hook.

use byway_ebpf::{
    address::Address,
    flow::{delivery, side},
    reason::Reason,
};

use super::rewrite;
use crate::{
    common::{
        atomic,
        maps::{READDRESSED, SECOND, entry, true_address},
        packet::{Kind, tcp},
        scratch,
        scratch::Scratch,
        skb::Skb,
        verdict::{Outcome, Stop},
    },
    policy::{cilium, route},
};

/// The prefilter lists true addresses, but the node may lead one elsewhere, as it does a Service's. So
/// until this time, the uplinks look at every first packet. [`FOR_EVER`] once such a flow has opened.
#[unsafe(link_section = ".data.state")]
#[unsafe(no_mangle)]
static mut READDRESSING_UNTIL: u64 = 0;
const FOR_EVER: u64 = u64::MAX;

#[inline(always)]
pub fn readdressing_until() -> u64 {
    // SAFETY: the word is aligned, and any value that another CPU writes is valid.
    unsafe { (&raw const READDRESSING_UNTIL).read_volatile() }
}

/// One or zero.
#[inline(always)]
pub fn has_unlisted_server() -> u64 {
    readdressing_until() >> 63
}

/// False if another CPU has changed it since it was `old`.
#[inline(always)]
fn move_deadline(old: u64, new: u64) -> bool {
    entry(Some(&raw mut READDRESSING_UNTIL)).is_some_and(|word| atomic::exchange(word, old, new))
}

#[inline(never)]
fn put_off_deadline(until: u64) {
    for _ in 0..3 {
        let old = readdressing_until();
        if old >= until || move_deadline(old, until) {
            return;
        }
    }
}

#[inline(always)]
pub fn end_readdressing_if_over(now: u64) {
    let until = readdressing_until();
    if (1..now).contains(&until) {
        move_deadline(until, 0);
    }
}

/// At the pod's hook, for the first packet and its later fragments.
#[inline(never)]
pub fn to_true_address(skb: Skb, scratch: &mut Scratch) -> Outcome {
    let address = true_address(&scratch.packet.tuple).filter(|address| !address.is_unset());
    scratch::copy(&scratch.packet.tuple, &mut scratch.target);
    scratch.target.destination = *address.ok_or(Reason::NoTarget)?;
    rewrite::rewrite(skb, &scratch.packet, &scratch.target, 0)?;
    scratch.is_readdressed = true;
    scratch.never_repeat();
    put_off_deadline(scratch.now + 2 * SECOND);
    let _ = READDRESSED.insert(&scratch.target, &scratch.packet.tuple.destination, 0);
    Err(Stop::Pass)
}

/// On the way to the pod: makes the stack's refusal of that packet come from the virtual IP.
#[inline(never)]
pub fn restore_in_refusal(skb: Skb, scratch: &mut Scratch) -> Result<(), Reason> {
    if scratch.packet.kind == Kind::IcmpError {
        scratch::copy(&scratch.quoted.tuple, &mut scratch.key);
        scratch.key.side = side::POD;
    } else if scratch.packet.has_flag(tcp::RST) {
        scratch.key = scratch.packet.tuple.reversed(side::POD);
    } else {
        return Ok(());
    }
    let Some(virtual_ip) = entry(READDRESSED.get_ptr_mut(&scratch.key)) else {
        return Ok(());
    };
    scratch.target = scratch.key.reversed(side::REPLY);
    scratch.target.source = *virtual_ip;
    let _ = READDRESSED.remove(&scratch.key);
    rewrite::apply_nat(skb, scratch, 0)
}

/// At the uplink, for that first packet, which came with `scratch.ticket`.
#[inline(always)]
pub fn draft_flow(skb: Skb, scratch: &mut Scratch) -> Outcome {
    if scratch.device.is_fallback != 0 || scratch.device.is_exclusive != 0 {
        return Err(Stop::Pass);
    }
    if true_address(&scratch.ticket.tuple) != Some(&scratch.packet.tuple.destination) {
        put_off_deadline(FOR_EVER);
    }
    let delivery = if scratch.device.link_header_len == 0 {
        delivery::LAYER3
    } else {
        delivery::ETHERNET
    };
    route::start_draft(scratch, skb.ifindex(), delivery);
    // A masquerade after this hook would hide the replies from it.
    if scratch.draft.translated.source == scratch.ticket.tuple.source
        && let Some(address) = cilium::masquerade_address(skb, scratch)
    {
        scratch.draft.translated.source = *address;
    }
    let (draft, ticket) = (&mut scratch.draft, &scratch.ticket);
    (draft.original, draft.origin) = (ticket.tuple, ticket.origin);
    draft.next_hop = Address::default();
    scratch::copy(&ticket.tuple, &mut scratch.key);
    scratch.key.destination = scratch.packet.tuple.destination;
    let _ = READDRESSED.remove(&scratch.key);
    Ok(())
}

//! Only a datagram's first fragment has ports, so the later ones share its fate.

use byway_ebpf::{flow::slot, reason::Reason};

use super::direct;
use crate::{
    common::{
        maps::{FRAGMENTS, SECOND, entry, now},
        records::{Datagram, Fate},
        scratch::{NO_SLOT, Scratch},
        skb::Skb,
        verdict,
        verdict::{Outcome, Stop},
    },
    conntrack::flows,
};

const LIFETIME: u64 = 5 * SECOND;
/// In the place of a slot: the first fragment was given its virtual IP's true address.
const READDRESSED: u32 = NO_SLOT - 1;
/// Or a later fragment came before the first, and went into the stack.
const EARLY: u32 = NO_SLOT - 2;

#[inline(always)]
fn datagram(skb: Skb, scratch: &Scratch) -> Datagram {
    let packet = &scratch.packet;
    let (source, destination) = (packet.tuple.source, packet.tuple.destination);
    Datagram {
        source,
        destination,
        id: packet.fragment_id,
        ifindex: skb.ifindex(),
    }
}

#[inline(never)]
pub fn record(skb: Skb, scratch: &Scratch, was_dropped: bool) {
    let slot = match (scratch.is_forwarded, scratch.is_readdressed) {
        (true, _) => scratch.slot,
        (_, true) => READDRESSED,
        _ => NO_SLOT,
    };
    if scratch.is_forwarded && fate(skb, scratch).is_some_and(|fate| fate.slot == EARLY) {
        verdict::discard(Reason::StrayFragment);
    }
    note(skb, scratch, slot, was_dropped);
}

#[inline(never)]
fn note(skb: Skb, scratch: &Scratch, slot: u32, was_dropped: bool) {
    let fate = Fate {
        recorded: now(),
        slot,
        was_dropped: was_dropped.into(),
    };
    let _ = FRAGMENTS.insert(datagram(skb, scratch), &fate, 0);
}

#[inline(never)]
fn fate(skb: Skb, scratch: &Scratch) -> Option<&'static mut Fate> {
    entry(FRAGMENTS.get_ptr_mut(datagram(skb, scratch)))
        .filter(|fate| now() < fate.recorded + LIFETIME)
}

#[inline(always)]
pub fn first_was_seen(skb: Skb, scratch: &Scratch) -> bool {
    fate(skb, scratch).is_some()
}

/// Finds the flow that forwarded the first fragment of this one's datagram, if one did.
#[inline(always)]
pub fn follow_first(skb: Skb, scratch: &mut Scratch) -> Outcome {
    let Some(fate) = fate(skb, scratch) else {
        note(skb, scratch, EARLY, false);
        return Err(Stop::Pass);
    };
    if fate.was_dropped != 0 {
        return Err(Reason::StrayFragment.into());
    }
    if fate.slot == READDRESSED {
        return direct::to_true_address(skb, scratch);
    }
    scratch.slot = fate.slot;
    let flow = flows::at(fate.slot).ok_or(Stop::Pass)?;
    let is_same_flow = flow.state == slot::LIVE && flow.opened <= fate.recorded;
    let mtu = skb.mtu_of(flow.exit_ifindex).filter(|_| is_same_flow);
    scratch.mtu = mtu.ok_or(Reason::StrayFragment)?;
    Ok(())
}

//! The hooks on a pod's interface.

use byway_ebpf::{
    flow::side,
    routing::{Prefix, Source},
};

use crate::{
    carry, flows, fragments, inbound,
    maps::{SOURCES, entry},
    packet::{self, Kind},
    route,
    skb::{ETHERNET_LEN, Skb},
    ticket,
    verdict::{Outcome, Stop},
    work::Work,
};

/// Whatever this hook lets into the stack meets the uplink hook before it can leave the node.
#[inline(always)]
pub fn from_pod(skb: Skb, work: &mut Work) -> Outcome {
    skb.clear_foreign_note();
    packet::parse(skb, work, ETHERNET_LEN).or(Err(Stop::Pass))?;
    find_flow(skb, work)?;
    if work.packet.ttl <= 1 {
        // The stack sends the time-exceeded error.
        return Err(Stop::Pass);
    }
    carry::send(skb, work, 1)
}

#[inline(always)]
fn find_flow(skb: Skb, work: &mut Work) -> Outcome {
    match work.packet.kind {
        Kind::Other | Kind::EchoReply => return Err(Stop::Pass),
        Kind::LaterFragment => return fragments::follow_first(skb, work),
        _ => {}
    }
    let own = flows::of_packet(work, side::POD).filter(|flow| flow.origin.ifindex == skb.ifindex());
    if let Some(flow) = own {
        if flows::is_superseded(flow, &work.packet) {
            flows::release(flow, work.slot);
        } else if carry::has_exit(skb, work, flow) {
            return Ok(());
        }
    }
    if !work.packet.may_open() {
        flows::refuse_if_ended(&work.packet)?;
        return Err(Stop::Pass);
    }
    admit(skb, work)?;
    carry::open(skb, work)
}

/// `Ok` if the new flow may skip the stack. Else the packet goes on, with a ticket if it needs one.
#[inline(never)]
fn admit(skb: Skb, work: &mut Work) -> Outcome {
    flows::forget_ended(&work.packet);
    let is_covered = route::covers(work, work.packet.tuple.destination);
    if !is_covered && work.destination.identify == 0 {
        return Err(Stop::Pass);
    }
    let source = verified_source(skb, work).ok_or(Stop::Pass)?;
    let origin = &mut work.ticket.origin;
    (origin.ifindex, origin.generation) = (skb.ifindex(), source.generation);
    origin.link_header_len = ETHERNET_LEN;
    skb.reversed_macs(&mut origin.macs)?;

    let is_reply = work.packet.kind == Kind::Udp && inbound::is_reply(&work.packet.tuple);
    let way = if is_covered && !is_reply {
        route::choose(skb, work, source.class, false)
    } else {
        Err(Stop::Pass)
    };
    if way.is_ok() {
        work.draft.origin = work.ticket.origin;
        if ticket::was_just_admitted(work) {
            return Ok(());
        }
    } else if way != Err(Stop::Pass) || (!is_reply && work.destination.identify == 0) {
        return way;
    }
    // The node may have masqueraded an inbound datagram, and then only its own note can tell.
    ticket::issue(skb, work, is_reply || !is_covered);
    Err(Stop::Pass)
}

/// A packet with an address that is not its interface's counts as from an unidentified pod.
#[inline(always)]
fn verified_source(skb: Skb, work: &mut Work) -> Option<&'static mut Source> {
    work.prefix = Prefix::host(
        skb.ifindex(),
        work.packet.tuple.family,
        work.packet.tuple.source,
    );
    entry(SOURCES.get_ptr_mut(&work.prefix))
}

#[inline(always)]
pub fn to_pod(skb: Skb, work: &mut Work) -> Outcome {
    if packet::parse(skb, work, ETHERNET_LEN).is_ok() {
        inbound::note(work, side::POD);
    }
    Err(Stop::Pass)
}

//! The hooks on a pod's interface.

use byway_ebpf::{
    flow::{Flow, side},
    reason::Reason,
    routing::{Prefix, Source},
};

use crate::{
    carry, flows, fragments, inbound,
    maps::{SOURCES, entry},
    packet::{self, Kind},
    route::{self, Way},
    skb::{ETHERNET_LEN, Skb},
    ticket,
    verdict::{Action, Outcome},
    work::Work,
};

/// Whatever this hook lets into the stack meets the uplink hook before it can leave the node.
#[inline(always)]
pub fn from_pod(skb: Skb, work: &mut Work) -> Outcome {
    skb.clear_foreign_note();
    if packet::parse(skb, work, ETHERNET_LEN).is_err() {
        return Ok(Action::Next);
    }
    match flow_for(skb, work)? {
        // The stack sends the time-exceeded error.
        Some(flow) if work.packet.ttl > 1 => carry::send(skb, work, flow, 1),
        _ => Ok(Action::Next),
    }
}

#[inline(always)]
fn flow_for(skb: Skb, work: &mut Work) -> Result<Option<&'static mut Flow>, Reason> {
    match work.packet.kind {
        Kind::Other | Kind::EchoReply => return Ok(None),
        Kind::LaterFragment => return fragments::flow(skb, work),
        _ => {}
    }
    let own = flows::of_packet(work, side::POD).filter(|flow| flow.origin.ifindex == skb.ifindex());
    if let Some(flow) = own {
        if flows::is_superseded(flow, &work.packet) {
            flows::release(flow, work.slot);
        } else if carry::has_exit(skb, work, flow) {
            return Ok(Some(flow));
        }
    }
    if !work.packet.may_open() {
        return flows::refuse_if_ended(&work.packet).map(|()| None);
    }
    match admit(skb, work)? {
        Way::Exit => carry::open(skb, work).map(Some),
        Way::Direct => Ok(None),
    }
}

/// [`Way::Exit`] if the new flow may skip the stack. Else the packet goes on, with a ticket if it needs one.
#[inline(never)]
fn admit(skb: Skb, work: &mut Work) -> Result<Way, Reason> {
    flows::forget_ended(&work.packet);
    let is_covered = route::covers(work, work.packet.tuple.destination);
    let wants_identity = work.destination.identify != 0;
    let Some(source) = (is_covered || wants_identity)
        .then(|| verified_source(skb, work))
        .flatten()
    else {
        return Ok(Way::Direct);
    };
    let origin = &mut work.ticket.origin;
    (origin.ifindex, origin.generation) = (skb.ifindex(), source.generation);
    origin.link_header_len = ETHERNET_LEN;
    skb.reversed_macs(&mut origin.macs)?;

    if work.packet.kind == Kind::Udp && inbound::is_reply(&work.packet.tuple) {
        ticket::issue(skb, work, true);
        return Ok(Way::Direct);
    }
    let way = if is_covered {
        route::choose(skb, work, source.class, false)?
    } else {
        Way::Direct
    };
    if way == Way::Exit {
        work.draft.origin = work.ticket.origin;
        if ticket::was_just_admitted(work) {
            return Ok(Way::Exit);
        }
    }
    if way == Way::Exit || work.destination.identify != 0 {
        ticket::issue(skb, work, false);
    }
    Ok(Way::Direct)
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
    Ok(Action::Next)
}

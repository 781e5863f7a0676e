//! The hook on the ingress of a pod's interface.

use byway_ebpf::{
    flow::{delivery, side},
    reason::Reason,
    routing::class,
};

use super::conclude::{Hook, send_back};
use crate::{
    common::{
        flow_events,
        maps::situation,
        packet,
        packet::Kind,
        records::{CHUNK_LEN, CHUNKS, purpose},
        scratch,
        scratch::Scratch,
        skb::{ETHERNET_LEN, Skb},
        verdict::{Outcome, Stop},
    },
    conntrack::{flows, inbound, inbound::Reply, late_replies, stamp},
    dns,
    dns::response::Place,
    nat::{direct, forward, later_fragments},
    policy::{door, hook_probe, route, sender::verified_source, ticket},
};

/// Whatever this hook lets into the stack meets the uplink hook before it can leave the node.
#[inline(always)]
pub fn from_pod(skb: Skb, scratch: &mut Scratch) -> Outcome {
    packet::parse(skb, scratch, ETHERNET_LEN).or(Err(Stop::Pass))?;
    dns::servers::note_answer(skb, scratch);
    if dns::response::is_from_server(skb, &scratch.packet) {
        if scratch.packet.kind == Kind::Udp {
            dns::response::mark_if_forged(skb, scratch)?;
        }
        dns::response::check(
            skb,
            scratch,
            Place::Earlier,
            scratch.packet.tuple.destination_port,
        )?;
    }
    let mut has_flow = false;
    if situation(|it| &it.has_names) != 0 && dns::query::is_for_server(skb, &scratch.packet) {
        scratch.dns.needs_flow = 0;
        let answered = answer_query(skb, scratch);
        if answered != Err(Stop::Pass) {
            return answered;
        }
        if scratch.dns.needs_flow != 0 {
            has_flow = open_flow_to_resolver(skb, scratch)?;
        }
    }
    if !has_flow {
        find_flow(skb, scratch)?;
    }
    if scratch.packet.ttl <= 1 {
        // The stack sends the time-exceeded error.
        return Err(Stop::Pass);
    }
    forward::send(skb, scratch, 1)
}

#[inline(never)]
fn answer_query(skb: Skb, scratch: &mut Scratch) -> Outcome {
    dns::client::of_pod(skb, scratch);
    dns::query::handle(skb, scratch)?;
    send_back(skb, Hook::Pod);
    Ok(())
}

/// False if the exit is down and the query may go on. Like the agent's own lookups, it skips the firewall.
#[inline(never)]
fn open_flow_to_resolver(skb: Skb, scratch: &mut Scratch) -> Result<bool, Stop> {
    let rule = dns::query::rule(scratch).ok_or(Reason::DnsUnroutable)?;
    scratch.packet.tuple.side = side::POD;
    if scratch.packet.ttl <= 1
        || !route::pick_exit(skb, scratch, rule)
        || scratch.draft.delivery == delivery::RELAY
    {
        return if rule.direct_on_failure != 0 {
            Ok(false)
        } else {
            Err(Reason::ExitDown.into())
        };
    }
    (scratch.draft.origin, scratch.draft.original.is_for_lookups) =
        (scratch.dns.lookup.client.origin, 1);
    forward::open(skb, scratch)?;
    Ok(true)
}

#[inline(always)]
fn find_flow(skb: Skb, scratch: &mut Scratch) -> Outcome {
    match scratch.packet.kind {
        Kind::Other | Kind::EchoReply => return Err(Stop::Pass),
        Kind::LaterFragment => return later_fragments::follow_first(skb, scratch),
        _ => {}
    }
    let own =
        flows::of_packet(scratch, side::POD).filter(|flow| flow.origin.ifindex == skb.ifindex());
    if let Some(flow) = own {
        if flows::is_superseded(flow, &scratch.packet) {
            flows::release(flow, scratch.slot);
        } else if forward::has_exit(skb, scratch, flow)? {
            return Ok(());
        }
    }
    if !scratch.packet.may_open() {
        flows::refuse_if_ended(&scratch.packet)?;
        if scratch.packet.kind == Kind::IcmpError {
            let class = class_of(skb, scratch);
            late_replies::guard_pods_error(skb, scratch, class)?;
        }
        guard_stack_flow(skb, scratch)?;
        stamp::apply(skb, scratch);
        if flow_events::is_watched()
            && let Some(source) = verified_source(skb, scratch)
        {
            ticket::withdraw(scratch, source.generation);
        }
        return Err(Stop::Pass);
    }
    admit(skb, scratch)?;
    forward::open(skb, scratch)
}

/// `Ok` if the new flow may skip the stack. Else the packet goes on, with a ticket if it needs one.
#[inline(never)]
fn admit(skb: Skb, scratch: &mut Scratch) -> Outcome {
    flows::forget_ended(&scratch.packet);
    if door::is_for_door(&scratch.packet) {
        door::record_syn(skb, scratch);
    }
    let is_covered = route::covers(scratch, scratch.packet.tuple.destination);
    if !is_covered && scratch.destination.identify == 0 {
        return Err(Stop::Pass);
    }
    let Some(source) = verified_source(skb, scratch) else {
        return let_in(skb, scratch, class::UNIDENTIFIED);
    };
    skb.describe_origin(&mut scratch.ticket.origin, source.generation, ETHERNET_LEN);

    // The node may have masqueraded an inbound datagram, and then only its own note can tell.
    let reply = match (is_covered, scratch.packet.kind) {
        (false, _) => Reply::Yes,
        (true, Kind::Udp) => {
            scratch::copy(&scratch.packet.tuple, &mut scratch.target);
            inbound::is_reply(scratch)
        }
        (true, _) => Reply::No,
    };
    if reply == Reply::Yes {
        guard_stack_flow(skb, scratch)?;
        ticket::issue(skb, scratch, purpose::REPLY);
        return Err(Stop::Pass);
    }
    match route::choose(skb, scratch, source.class, false) {
        Ok(()) if scratch.draft.delivery == delivery::IN_PLACE => {
            ticket::issue(skb, scratch, purpose::READDRESSED);
            return direct::to_true_address(skb, scratch);
        }
        Ok(()) if reply == Reply::No => {
            scratch.draft.origin = scratch.ticket.origin;
            if ticket::was_just_admitted(scratch) {
                return Ok(());
            }
        }
        Err(Stop::Pass) if scratch.destination.identify == 0 => return Err(Stop::Pass),
        Err(Stop::Drop(reason)) if reply == Reply::No => return Err(reason.into()),
        _ => {}
    }
    let outcome = let_in(skb, scratch, source.class);
    if outcome == Err(Stop::Pass) {
        ticket::issue(skb, scratch, purpose::OPENING);
    }
    outcome
}

/// A flow that began while the pod had no hook stays in the stack, and only the uplink's hook knows it.
#[inline(never)]
fn guard_stack_flow(skb: Skb, scratch: &mut Scratch) -> Result<(), Reason> {
    if stamp::has_port_gone(scratch, stamp::THROUGH_THE_STACK)
        && skb.len() <= CHUNKS * CHUNK_LEN as u32
        && route::covers(scratch, scratch.packet.tuple.destination)
    {
        let class = class_of(skb, scratch);
        if route::must_not_go_direct(scratch, class) {
            return hook_probe::check_uplinks(skb, scratch);
        }
    }
    Ok(())
}

/// Lets a first packet into the stack, unless it must not go direct and no uplink would stop it.
#[inline(always)]
fn let_in(skb: Skb, scratch: &mut Scratch, class: u32) -> Outcome {
    if route::must_not_go_direct(scratch, class) {
        hook_probe::check_uplinks(skb, scratch)?;
    }
    Err(Stop::Pass)
}

#[inline(always)]
fn class_of(skb: Skb, scratch: &mut Scratch) -> u32 {
    verified_source(skb, scratch).map_or(class::UNIDENTIFIED, |it| it.class)
}

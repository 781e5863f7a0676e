//! The hooks on a pod's interface.

use byway_ebpf::{
    flow::{delivery, generation, side},
    routing::{Prefix, Source, class},
};

use crate::{
    carry, direct, dns, door, flows, fragments, hook_probe,
    inbound::{self, Reply},
    journal,
    maps::{SOURCES, entry},
    packet::{self, Kind},
    route,
    skb::{ETHERNET_LEN, Skb},
    stamp,
    ticket::{self, purpose},
    verdict::{self, Hook, Outcome, Stop},
    work::Work,
};

/// Whatever this hook lets into the stack meets the uplink hook before it can leave the node.
#[inline(always)]
pub fn from_pod(skb: Skb, work: &mut Work) -> Outcome {
    packet::parse(skb, work, ETHERNET_LEN).or(Err(Stop::Pass))?;
    dns::servers::note_answer(skb, work);
    if dns::is_query(skb, &work.packet) {
        let answered = answer_query(skb, work);
        if answered != Err(Stop::Pass) {
            return answered;
        }
    }
    dns::tcp::steer(skb, work)?;
    find_flow(skb, work)?;
    if work.packet.ttl <= 1 {
        // The stack sends the time-exceeded error.
        return Err(Stop::Pass);
    }
    carry::send(skb, work, 1)
}

#[inline(never)]
fn answer_query(skb: Skb, work: &mut Work) -> Outcome {
    if !dns::is_routed(skb, work) || dns::servers::is_forwarding(skb, work) {
        return Err(Stop::Pass);
    }
    let unidentified = Source {
        class: class::UNIDENTIFIED,
        generation: generation::UNIDENTIFIED,
    };
    let source = verified_source(skb, work).map_or(unidentified, |source| *source);
    skb.describe_origin(
        &mut work.query.asked.origin,
        source.generation,
        ETHERNET_LEN,
    );
    dns::answer(skb, work, source.class)?;
    verdict::send_back(skb, Hook::Pod);
    Ok(())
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
        stamp::apply(skb, work);
        if journal::is_watched()
            && let Some(source) = verified_source(skb, work)
        {
            ticket::withdraw(work, source.generation);
        }
        return Err(Stop::Pass);
    }
    admit(skb, work)?;
    carry::open(skb, work)
}

/// `Ok` if the new flow may skip the stack. Else the packet goes on, with a ticket if it needs one.
#[inline(never)]
fn admit(skb: Skb, work: &mut Work) -> Outcome {
    flows::forget_ended(&work.packet);
    if door::is_knock(&work.packet) {
        door::note_knock(skb, work);
    }
    let is_covered = route::covers(work, work.packet.tuple.destination);
    if !is_covered && work.destination.identify == 0 {
        return Err(Stop::Pass);
    }
    let Some(source) = verified_source(skb, work) else {
        return let_in(skb, work, class::UNIDENTIFIED);
    };
    skb.describe_origin(&mut work.ticket.origin, source.generation, ETHERNET_LEN);

    // The node may have masqueraded an inbound datagram, and then only its own note can tell.
    let reply = if is_covered {
        inbound::is_reply(work)
    } else {
        Reply::Yes
    };
    if reply == Reply::Yes {
        ticket::issue(skb, work, purpose::REPLY);
        return Err(Stop::Pass);
    }
    match route::choose(skb, work, source.class, false) {
        Ok(()) if work.draft.delivery == delivery::IN_PLACE => {
            ticket::issue(skb, work, purpose::READDRESSED);
            return direct::to_true_address(skb, work);
        }
        Ok(()) if reply == Reply::No => {
            work.draft.origin = work.ticket.origin;
            if ticket::was_just_admitted(work) {
                return Ok(());
            }
        }
        Err(Stop::Pass) if work.destination.identify == 0 => return Err(Stop::Pass),
        Err(Stop::Drop(reason)) if reply == Reply::No => return Err(reason.into()),
        _ => {}
    }
    let outcome = let_in(skb, work, source.class);
    if outcome == Err(Stop::Pass) {
        ticket::issue(skb, work, purpose::OPENING);
    }
    outcome
}

/// Lets a first packet into the stack, unless it must not go direct and no uplink would stop it.
#[inline(always)]
fn let_in(skb: Skb, work: &Work, class: u32) -> Outcome {
    if route::must_not_go_direct(work, class) {
        hook_probe::check_uplinks(skb)?;
    }
    Err(Stop::Pass)
}

/// A packet with an address that is not its interface's counts as from an unidentified pod.
#[inline(always)]
pub fn verified_source(skb: Skb, work: &mut Work) -> Option<&'static mut Source> {
    work.prefix = Prefix::host(
        skb.ifindex(),
        work.packet.tuple.family,
        work.packet.tuple.source,
    );
    entry(SOURCES.get_ptr_mut(&work.prefix))
}

#[inline(always)]
pub fn to_pod(skb: Skb, work: &mut Work) -> Outcome {
    packet::parse(skb, work, ETHERNET_LEN).or(Err(Stop::Pass))?;
    if dns::is_query(skb, &work.packet) {
        dns::servers::note_query(skb, work);
    }
    inbound::note(work, side::POD);
    dns::tcp::restore(skb, work)?;
    direct::restore_in_refusal(skb, work)?;
    Err(Stop::Pass)
}

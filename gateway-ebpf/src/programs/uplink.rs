//! The hook on the egress of every uplink and exit: the last stop before a packet leaves the node.

use byway_ebpf::{
    flow::{Flow, delivery, generation, side},
    reason::Reason,
    routing::{Uplink, class, socket_use},
};

use crate::{
    carry, cilium, conntrack, direct, dns, flows, fragments, inbound,
    maps::{OWN_SOCKETS, UPLINKS, entry, node},
    packet::{self, Kind},
    ports, route,
    sender::{self, Sender},
    skb::{Skb, note},
    split, stamp, strays,
    ticket::{self, purpose},
    verdict::{self, Hook, NEXT, Outcome, Stop},
    work::Work,
};

/// The verdict for a carried packet that is too big for this device, or a piece of one.
#[inline(always)]
pub fn split_as_noted(skb: Skb) -> Option<i32> {
    matches!(skb.note() & !0xff, note::OVERSIZE | note::PIECE).then(|| {
        let l3 = device(skb).link_header_len.into();
        split::cut(skb, l3).map_or_else(verdict::discard, |()| NEXT)
    })
}

#[inline(always)]
pub fn device(skb: Skb) -> Uplink {
    entry(UPLINKS.get_ptr_mut(skb.ifindex())).map_or(Uplink::PLAIN, |uplink| *uplink)
}

#[inline(always)]
pub fn to_net(skb: Skb, work: &mut Work) -> Outcome {
    // The VLAN device above this one has its own hook.
    if skb.vlan_present() != 0 {
        return Err(Stop::Pass);
    }
    work.device = device(skb);
    let found = match packet::parse(skb, work, work.device.link_header_len.into()) {
        Ok(()) => {
            if dns::is_query(skb, &work.packet) && skb.ingress_ifindex() == 0 {
                let answered = answer_query(skb, work);
                if answered != Err(Stop::Pass) || work.query.pattern.is_vital != 0 {
                    return answered;
                }
            }
            find_flow(skb, work)
        }
        Err(reason) => drop_if_routed(skb, work, reason),
    };
    if work.device.is_exclusive != 0 && trespasses(skb, work, found) {
        return Err(Reason::Exclusive.into());
    }
    if found == Err(Stop::Pass) && skb.ingress_ifindex() == 0 {
        if work.packet.may_open() {
            strays::expect_if_the_agents(skb, work);
        } else {
            strays::guard(skb, work)?;
        }
    }
    match found {
        Ok(()) => carry::send(skb, work, 0),
        // The device's own multicast reports are nobody's loss.
        Err(Stop::Pass) if work.device.is_last_resort != 0 && work.packet.kind != Kind::Other => {
            leave_fallback(skb, work)
        }
        Err(stop) => Err(stop),
    }
}

/// Routing cannot tell a first packet from a reply to the tailnet's own connection, which must go on.
#[inline(never)]
fn leave_fallback(skb: Skb, work: &Work) -> Outcome {
    let tailscale = work.device.replies_to;
    let is_reply = !work.packet.may_open()
        || (work.packet.kind == Kind::Udp && inbound::keeps_its_path(&work.packet.tuple));
    if tailscale == 0 || !is_reply || skb.note() == note::JUDGED {
        return Err(Reason::NoRoute.into());
    }
    skb.redirect(tailscale, 0);
    Ok(())
}

/// Whether it is not the node's own packet, and would go on into this device though no route sends it here.
#[inline(never)]
fn trespasses(skb: Skb, work: &mut Work, found: Outcome) -> bool {
    let goes_on = match found {
        Ok(()) => flows::at(work.slot).is_some_and(|flow| flow.delivery == delivery::IN_PLACE),
        Err(stop) => stop == Stop::Pass,
    };
    let is_the_doors = || {
        entry(OWN_SOCKETS.get_ptr_mut(skb.socket_cookie()))
            .is_some_and(|it| *it == socket_use::FOR_POD)
    };
    // What comes from an uplink may be another node's pod, by way of a NodePort.
    goes_on && (skb.ingress_ifindex() != 0 || sender::may_be_pod(skb, work) || is_the_doors())
}

/// For the node's own lookups. Pods' are answered at their own hook.
#[inline(never)]
fn answer_query(skb: Skb, work: &mut Work) -> Outcome {
    if !dns::is_routed(skb, work) || sender::identify(skb, work) != Sender::Host {
        return Err(Stop::Pass);
    }
    skb.describe_origin(
        &mut work.query.asked.origin,
        generation::HOST,
        work.packet.l3,
    );
    dns::answer(skb, work, class::HOST)?;
    verdict::send_back(skb, Hook::Uplink);
    Ok(())
}

#[inline(always)]
fn find_flow(skb: Skb, work: &mut Work) -> Outcome {
    match work.packet.kind {
        Kind::Other | Kind::EchoReply => return Err(Stop::Pass),
        Kind::LaterFragment if fragments::first_was_seen(skb, work) => {
            return fragments::follow_first(skb, work);
        }
        Kind::LaterFragment => return drop_if_routed(skb, work, Reason::StrayFragment),
        _ => {}
    }
    let known = flows::of_packet(work, side::STACK);
    let may_open = work.packet.may_open();
    let is_covered = may_open && route::covers(work, work.packet.tuple.destination);
    // With virtual IPs, every uplink has flows.
    let is_readdressed = may_open && work.device.has_flows != 0 && ticket::is_readdressed(skb);
    let sender = if is_covered || is_readdressed {
        sender::identify(skb, work)
    } else {
        Sender::Exempt
    };
    if let Some(flow) = known {
        if flows::is_superseded(flow, &work.packet)
            || (is_covered && has_other_owner(flow, work, sender))
        {
            flows::release(flow, work.slot);
        } else if carry::has_exit(skb, work, flow) {
            return Ok(());
        }
    }
    if may_open {
        flows::forget_ended(&work.packet);
    } else {
        flows::refuse_if_ended(&work.packet)?;
        stamp::check(skb, work)?;
    }
    if work.packet.is_syn() && matches!(sender, Sender::Pod | Sender::UnidentifiedPod) {
        conntrack::check_entry(work, sender.generation(work))?;
    }
    let way = if is_readdressed && sender == Sender::Pod {
        leave_the_stack(work);
        direct::draft_flow(skb, work)
    } else if is_covered && sender != Sender::Exempt {
        admit(skb, work, sender)
    } else {
        Err(Stop::Pass)
    };
    if way != Err(Stop::Pass)
        || work.device.has_flows == 0
        || !(needs_own_source(skb, work) || needs_another_port(skb, work))
    {
        way?;
    }
    carry::open(skb, work)
}

/// With no ports to go by, a packet that some route might match must not go direct.
#[inline(always)]
fn drop_if_routed(skb: Skb, work: &mut Work, reason: Reason) -> Outcome {
    let is_routed =
        route::covers(work, work.packet.tuple.destination) && work.destination.captures_pods != 0;
    Err(if is_routed && sender::is_pod(skb, work) {
        reason.into()
    } else {
        Stop::Pass
    })
}

/// The masquerade may give a tuple to another sender while its flow is still here.
#[inline(always)]
fn has_other_owner(flow: &Flow, work: &Work, sender: Sender) -> bool {
    match flow.origin.generation {
        _ if flow.delivery == delivery::IN_PLACE => false,
        generation::UNIDENTIFIED => !matches!(sender, Sender::Pod | Sender::UnidentifiedPod),
        owner => owner != sender.generation(work),
    }
}

/// Decides a new connection to a routed address. With `Ok`, `work.draft` is its flow.
#[inline(never)]
fn admit(skb: Skb, work: &mut Work, sender: Sender) -> Outcome {
    let may_be_reply = work.packet.kind == Kind::Udp
        && (sender != Sender::Pod
            || work.ticket.purpose == purpose::REPLY
            || cilium::is_node_port_reply(skb)
            || node().is_some_and(|node| node.lacks_pod_egress_hooks != 0));
    if (may_be_reply && inbound::keeps_its_path(&work.packet.tuple)) || is_below_exit(skb, work) {
        return Err(Stop::Pass);
    }
    let class = sender.class(skb, work);
    let way = route::choose(skb, work, class, sender == Sender::Pod);
    if way == Err(Stop::Pass) && sender == Sender::Pod {
        // The ticket is spent, so a device below this one must not judge the packet again.
        skb.set_note(note::JUDGED);
    }
    way?;
    let goes_direct = work.draft.delivery == delivery::IN_PLACE;
    if goes_direct && work.device.is_last_resort != 0 {
        return Err(Stop::Pass);
    }
    if goes_direct && sender != Sender::Host {
        // The firewall has not seen the true address, which only the pod's hook can show it.
        return Err(Reason::UnidentifiedPod.into());
    }
    if sender == Sender::Pod && ticket::has_same_destination(&work.ticket.tuple, &work.packet.tuple)
    {
        (work.draft.original, work.draft.origin) = (work.ticket.tuple, work.ticket.origin);
        ticket::remember_admission(work);
        leave_the_stack(work);
    } else {
        let generation = sender.generation(work);
        skb.describe_origin(&mut work.draft.origin, generation, work.packet.l3);
    }
    Ok(())
}

/// For the first packet of a flow whose later ones go round the stack.
#[inline(never)]
fn leave_the_stack(work: &Work) {
    stamp::note_port(work.ticket.tuple.destination_port);
    conntrack::note_entry(work);
}

/// The flow whose translated packets look just like this one.
#[inline(always)]
fn lookalike(work: &mut Work) -> Option<&'static mut Flow> {
    work.key = work.packet.tuple.reversed(side::REPLY);
    flows::find(&work.key, &mut 0)
}

/// Whether this is a carried packet at the device below its exit, after another program wiped our note.
#[inline(always)]
fn is_below_exit(skb: Skb, work: &mut Work) -> bool {
    lookalike(work).is_some_and(|flow| flow.exit_ifindex != skb.ifindex())
}

/// For what the agent sends into an exit. If the node's firewall has changed its source, as the AWS
/// CNI's rule does, this drafts a flow that changes it back.
#[inline(never)]
fn needs_own_source(skb: Skb, work: &mut Work) -> bool {
    if !work.packet.may_open() || OWN_SOCKETS.get_ptr(skb.socket_cookie()).is_none() {
        return false;
    }
    let Some(own) = skb.bound_source() else {
        return false;
    };
    if own.is_unset() || own == work.packet.tuple.source {
        return false;
    }
    draft_in_place(skb, work);
    work.draft.translated.source = own;
    true
}

#[inline(always)]
fn draft_in_place(skb: Skb, work: &mut Work) {
    route::start_draft(work, skb.ifindex(), delivery::IN_PLACE);
    skb.describe_origin(&mut work.draft.origin, generation::HOST, work.packet.l3);
}

/// For what the node sends into an exit by its own routing. If a flow holds the same tuple, this
/// drafts one that moves the newcomer to another port.
#[inline(never)]
fn needs_another_port(skb: Skb, work: &mut Work) -> bool {
    if work.packet.kind == Kind::IcmpError || !ports::is_shared(work.packet.tuple.source_port) {
        return false;
    }
    let Some(flow) = lookalike(work) else {
        ports::note_node_use(&work.key, &work.packet);
        return false;
    };
    if flow.exit_ifindex != skb.ifindex() || !work.packet.may_open() {
        return false;
    }
    draft_in_place(skb, work);
    true
}

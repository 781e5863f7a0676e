//! The hook on the egress of every uplink and exit: the last stop before a packet leaves the node.

use byway_ebpf::{
    flow::{Flow, delivery, generation, side},
    reason::Reason,
    routing::{Uplink, class, socket_use},
};

use super::conclude::{Hook, send_back};
use crate::{
    common::{
        maps::{OWN_SOCKETS, UPLINKS, entry, node},
        packet,
        packet::Kind,
        records::purpose,
        scratch::Scratch,
        skb::{Skb, tag},
        verdict,
        verdict::{NEXT, Outcome, Stop},
    },
    conntrack::{flows, inbound, late_replies, ports, stale_entries, stamp},
    dns,
    nat::{direct, forward, fragment, later_fragments},
    policy::{cilium, route, sender, sender::Sender, ticket},
};

/// The verdict for a forwarded packet that is too big for this device, or a piece of one.
#[inline(always)]
pub fn fragment_as_tagged(skb: Skb) -> Option<i32> {
    matches!(skb.tag() & !0xff, tag::OVERSIZE | tag::PIECE).then(|| {
        let l3 = device(skb).link_header_len.into();
        fragment::cut(skb, l3).map_or_else(verdict::discard, |()| NEXT)
    })
}

#[inline(always)]
pub fn device(skb: Skb) -> Uplink {
    entry(UPLINKS.get_ptr_mut(skb.ifindex())).map_or(Uplink::PLAIN, |uplink| *uplink)
}

#[inline(always)]
pub fn to_net(skb: Skb, scratch: &mut Scratch) -> Outcome {
    // The VLAN device above this one has its own hook.
    if skb.vlan_present() != 0 {
        return Err(Stop::Pass);
    }
    scratch.device = device(skb);
    direct::end_readdressing_if_over(scratch.now);
    let found = match packet::parse(skb, scratch, scratch.device.link_header_len.into()) {
        Ok(()) => {
            if dns::query::is_for_server(skb, &scratch.packet)
                && dns::client::of_stack(skb, scratch)
            {
                let answered = answer_query(skb, scratch, Hook::Uplink);
                let is_vital = scratch.packet.kind == Kind::Udp
                    && scratch.query.pattern.is_vital != 0
                    && scratch.dns.lookup.client.class == class::HOST;
                if answered != Err(Stop::Pass) || is_vital {
                    return answered;
                }
            }
            find_flow(skb, scratch)
        }
        Err(reason) => drop_if_routed(skb, scratch, reason),
    };
    if scratch.device.is_exclusive != 0 && trespasses(skb, scratch, found) {
        return Err(Reason::Exclusive.into());
    }
    if found == Err(Stop::Pass) && skb.ingress_ifindex() == 0 {
        if scratch.packet.may_open() {
            late_replies::expect_if_the_agents(skb, scratch);
        } else {
            late_replies::guard(skb, scratch)?;
        }
    }
    match found {
        Ok(()) => forward::send(skb, scratch, 0),
        // The device's own multicast reports are nobody's loss.
        Err(Stop::Pass)
            if scratch.device.is_fallback != 0 && scratch.packet.kind != Kind::Other =>
        {
            leave_fallback(skb, scratch)
        }
        Err(stop) => Err(stop),
    }
}

/// Routing cannot tell a first packet from a reply to the tailnet's own connection, which must go on.
#[inline(never)]
fn leave_fallback(skb: Skb, scratch: &Scratch) -> Outcome {
    let tailscale = scratch.device.replies_to;
    let is_reply = !scratch.packet.may_open()
        || (scratch.packet.kind == Kind::Udp && inbound::keeps_its_path(&scratch.packet.tuple));
    if tailscale == 0 || !is_reply || skb.tag() == tag::JUDGED {
        return Err(Reason::NoRoute.into());
    }
    skb.redirect(tailscale, 0);
    Ok(())
}

/// Whether it is not the node's own packet, and would go on into this device though no route sends it here.
#[inline(never)]
fn trespasses(skb: Skb, scratch: &mut Scratch, found: Outcome) -> bool {
    let goes_on = match found {
        Ok(()) => flows::at(scratch.slot).is_some_and(|flow| flow.delivery == delivery::IN_PLACE),
        Err(stop) => stop == Stop::Pass,
    };
    let is_the_doors = || {
        entry(OWN_SOCKETS.get_ptr_mut(skb.socket_cookie()))
            .is_some_and(|it| *it == socket_use::FOR_POD)
    };
    // What comes from an uplink may be another node's pod, by way of a NodePort.
    goes_on && (skb.ingress_ifindex() != 0 || sender::may_be_pod(skb, scratch) || is_the_doors())
}

/// For the lookups of the node, and of pods that have no hook.
#[inline(never)]
pub fn answer_query(skb: Skb, scratch: &mut Scratch, hook: Hook) -> Outcome {
    dns::query::handle(skb, scratch)?;
    skb.set_tag(tag::OWN_DNS);
    send_back(skb, hook);
    Ok(())
}

#[inline(always)]
fn find_flow(skb: Skb, scratch: &mut Scratch) -> Outcome {
    match scratch.packet.kind {
        Kind::Other | Kind::EchoReply => return Err(Stop::Pass),
        Kind::LaterFragment if later_fragments::first_was_seen(skb, scratch) => {
            return later_fragments::follow_first(skb, scratch);
        }
        Kind::LaterFragment => return drop_if_routed(skb, scratch, Reason::StrayFragment),
        _ => {}
    }
    let known = flows::of_packet(scratch, side::STACK);
    let may_open = scratch.packet.may_open();
    let is_covered = may_open && route::covers(scratch, scratch.packet.tuple.destination);
    // With virtual IPs, every uplink has flows.
    let is_readdressed = may_open && scratch.device.has_flows != 0 && ticket::is_readdressed(skb);
    let sender = if is_covered || is_readdressed {
        sender::identify(skb, scratch)
    } else {
        Sender::Exempt
    };
    if let Some(flow) = known {
        if flows::is_superseded(flow, &scratch.packet)
            || (is_covered && has_other_owner(flow, scratch, sender))
        {
            flows::release(flow, scratch.slot);
        } else if forward::has_exit(skb, scratch, flow)? {
            return Ok(());
        }
    }
    if may_open {
        flows::forget_ended(&scratch.packet);
    } else {
        flows::refuse_if_ended(&scratch.packet)?;
        if scratch.packet.kind == Kind::IcmpError && sender::is_pod(skb, scratch) {
            late_replies::guard_pods_error(skb, scratch, class::UNIDENTIFIED)?;
        }
        stamp::check(skb, scratch)?;
    }
    if scratch.packet.is_syn() && matches!(sender, Sender::Pod | Sender::UnidentifiedPod) {
        stale_entries::check_entry(scratch, sender.generation(scratch))?;
    }
    let way = if is_readdressed && sender == Sender::Pod {
        leave_the_stack(scratch);
        direct::draft_flow(skb, scratch)
    } else if is_covered && sender != Sender::Exempt {
        admit(skb, scratch, sender)
    } else {
        Err(Stop::Pass)
    };
    if way != Err(Stop::Pass)
        || scratch.device.has_flows == 0
        || !(needs_own_source(skb, scratch) || needs_another_port(skb, scratch))
    {
        way?;
    }
    forward::open(skb, scratch)
}

/// With no ports to go by, a packet that some route might match must not go direct.
#[inline(always)]
fn drop_if_routed(skb: Skb, scratch: &mut Scratch, reason: Reason) -> Outcome {
    let is_routed = route::covers(scratch, scratch.packet.tuple.destination)
        && scratch.destination.captures_pods != 0;
    Err(if is_routed && sender::is_pod(skb, scratch) {
        reason.into()
    } else {
        Stop::Pass
    })
}

/// The masquerade may give a tuple to another sender while its flow is still here.
#[inline(always)]
fn has_other_owner(flow: &Flow, scratch: &Scratch, sender: Sender) -> bool {
    match flow.origin.generation {
        _ if flow.delivery == delivery::IN_PLACE => false,
        generation::UNIDENTIFIED => !matches!(sender, Sender::Pod | Sender::UnidentifiedPod),
        owner => owner != sender.generation(scratch),
    }
}

/// Decides a new connection to a routed address. With `Ok`, `scratch.draft` is its flow.
#[inline(never)]
fn admit(skb: Skb, scratch: &mut Scratch, sender: Sender) -> Outcome {
    let may_be_reply = scratch.packet.kind == Kind::Udp
        && (sender != Sender::Pod
            || scratch.ticket.purpose == purpose::REPLY
            || cilium::is_node_port_reply(skb)
            || node().is_some_and(|node| node.lacks_pod_egress_hooks != 0));
    if (may_be_reply && inbound::keeps_its_path(&scratch.packet.tuple))
        || (sender != Sender::Pod && is_below_exit(skb, scratch))
    {
        return Err(Stop::Pass);
    }
    let class = sender.class(skb, scratch);
    let way = route::choose(skb, scratch, class, sender == Sender::Pod);
    if way == Err(Stop::Pass) && sender == Sender::Pod {
        // The ticket is spent, so a device below this one must not judge the packet again.
        skb.set_tag(tag::JUDGED);
    }
    way?;
    let goes_direct = scratch.draft.delivery == delivery::IN_PLACE;
    if goes_direct && scratch.device.is_fallback != 0 {
        return Err(Stop::Pass);
    }
    if goes_direct && sender != Sender::Host {
        // The firewall has not seen the true address, which only the pod's hook can show it.
        return Err(Reason::UnidentifiedPod.into());
    }
    if sender == Sender::Pod
        && ticket::has_same_destination(&scratch.ticket.tuple, &scratch.packet.tuple)
    {
        (scratch.draft.original, scratch.draft.origin) =
            (scratch.ticket.tuple, scratch.ticket.origin);
        ticket::remember_admission(scratch);
        leave_the_stack(scratch);
    } else {
        if sender != Sender::Host {
            stamp::note_port(
                scratch.packet.tuple.destination_port,
                stamp::THROUGH_THE_STACK,
            );
        }
        let generation = sender.generation(scratch);
        skb.describe_origin(&mut scratch.draft.origin, generation, scratch.packet.l3);
    }
    Ok(())
}

/// For the first packet of a flow whose later ones go round the stack.
#[inline(never)]
fn leave_the_stack(scratch: &Scratch) {
    stamp::note_port(
        scratch.ticket.tuple.destination_port,
        stamp::ROUND_THE_STACK,
    );
    stale_entries::note_entry(scratch);
}

/// The flow whose translated packets look just like this one.
#[inline(always)]
fn lookalike(scratch: &mut Scratch) -> Option<&'static mut Flow> {
    scratch.key = scratch.packet.tuple.reversed(side::REPLY);
    flows::find_if_paired(&scratch.key, &mut 0)
}

/// Whether this is a forwarded packet at the device below its exit, after another program wiped our tag.
#[inline(always)]
fn is_below_exit(skb: Skb, scratch: &mut Scratch) -> bool {
    lookalike(scratch).is_some_and(|flow| flow.exit_ifindex != skb.ifindex())
}

/// For what the agent sends into an exit. If the node's firewall has changed its source, as the AWS
/// CNI's rule does, this drafts a flow that changes it back.
#[inline(never)]
fn needs_own_source(skb: Skb, scratch: &mut Scratch) -> bool {
    if !scratch.packet.may_open() || OWN_SOCKETS.get_ptr(skb.socket_cookie()).is_none() {
        return false;
    }
    let Some(own) = skb.bound_source() else {
        return false;
    };
    if own.is_unset() || own == scratch.packet.tuple.source {
        return false;
    }
    draft_in_place(skb, scratch);
    scratch.draft.translated.source = own;
    true
}

#[inline(always)]
fn draft_in_place(skb: Skb, scratch: &mut Scratch) {
    route::start_draft(scratch, skb.ifindex(), delivery::IN_PLACE);
    skb.describe_origin(
        &mut scratch.draft.origin,
        generation::HOST,
        scratch.packet.l3,
    );
}

/// For what the node sends into an exit by its own routing. If a flow holds the same tuple, this
/// drafts one that moves the newcomer to another port.
#[inline(never)]
fn needs_another_port(skb: Skb, scratch: &mut Scratch) -> bool {
    if scratch.packet.kind == Kind::IcmpError || !ports::is_shared(scratch.packet.tuple.source_port)
    {
        return false;
    }
    let Some(flow) = lookalike(scratch) else {
        ports::note_node_use(&scratch.key, &scratch.packet);
        return false;
    };
    if flow.exit_ifindex != skb.ifindex() || !scratch.packet.may_open() {
        return false;
    }
    draft_in_place(skb, scratch);
    true
}

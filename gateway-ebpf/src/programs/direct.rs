//! A pod's connection to a virtual IP that is to go direct.
//!
//! The firewall must judge the true address, so the pod's hook writes that into the first packet.
//! The uplink by which the packet then leaves becomes the exit of its flow. Replies cannot be left
//! to the stack, since Cilium would hand them to the pod with the true address, past every hook.

use byway_ebpf::{
    address::{Address, Tuple},
    flow::{delivery, side},
    reason::Reason,
    routing::{Prefix, RuleKey, class},
};

use crate::{
    maps::{self, MASQUERADE_ADDRESSES, READDRESSED, entry},
    packet::{Kind, tcp},
    rewrite, route,
    skb::Skb,
    verdict::{Outcome, Stop},
    work::{self, Work},
};

/// Where the tuple's destination leads. Every rule of a virtual IP says so.
#[inline(never)]
pub fn true_address(tuple: &Tuple) -> Option<&'static Address> {
    let group = maps::destination(&Prefix::host(0, tuple.family, tuple.destination))?.group;
    let key = RuleKey::new(RuleKey::ALL_PORTS, group, class::ANY_POD, 0, 0);
    maps::rule(&key).map(|rule| &rule.true_address)
}

/// At the pod's hook, for the first packet and its later fragments.
#[inline(never)]
pub fn to_true_address(skb: Skb, work: &mut Work) -> Outcome {
    let address = true_address(&work.packet.tuple).filter(|address| !address.is_unset());
    work::copy(&work.packet.tuple, &mut work.target);
    work.target.destination = *address.ok_or(Reason::NoTarget)?;
    rewrite::rewrite(skb, &work.packet, &work.target, 0)?;
    work.is_readdressed = true;
    let _ = READDRESSED.insert(&work.target, &work.packet.tuple.destination, 0);
    Err(Stop::Pass)
}

/// On the way to the pod: makes the stack's refusal of that packet come from the virtual IP.
#[inline(never)]
pub fn restore_in_refusal(skb: Skb, work: &mut Work) -> Result<(), Reason> {
    if work.packet.kind == Kind::IcmpError {
        work::copy(&work.quoted.tuple, &mut work.key);
        work.key.side = side::POD;
    } else if work.packet.has_flag(tcp::RST) {
        work.key = work.packet.tuple.reversed(side::POD);
    } else {
        return Ok(());
    }
    let Some(virtual_ip) = entry(READDRESSED.get_ptr_mut(&work.key)) else {
        return Ok(());
    };
    work.target = work.key.reversed(side::REPLY);
    work.target.source = *virtual_ip;
    let _ = READDRESSED.remove(&work.key);
    rewrite::translate(skb, work, 0)
}

/// At the uplink, for that first packet, which came with `work.ticket`.
#[inline(always)]
pub fn draft_flow(skb: Skb, work: &mut Work) -> Outcome {
    if work.device.is_last_resort != 0 || work.device.is_exclusive != 0 {
        return Err(Stop::Pass);
    }
    let delivery = if work.device.link_header_len == 0 {
        delivery::LAYER3
    } else {
        delivery::ETHERNET
    };
    route::start_draft(work, skb.ifindex(), delivery);
    work.prefix = Prefix::host(skb.ifindex(), work.packet.tuple.family, Address::default());
    let (draft, ticket) = (&mut work.draft, &work.ticket);
    (draft.original, draft.origin) = (ticket.tuple, ticket.origin);
    // A masquerade after this hook would hide the replies from it.
    if draft.translated.source == ticket.tuple.source
        && let Some(address) = entry(MASQUERADE_ADDRESSES.get_ptr_mut(&work.prefix))
    {
        draft.translated.source = *address;
    }
    draft.next_hop = Address::default();
    work::copy(&ticket.tuple, &mut work.key);
    work.key.destination = work.packet.tuple.destination;
    let _ = READDRESSED.remove(&work.key);
    Ok(())
}

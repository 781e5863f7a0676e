//! Choosing the route and the exit for a new connection.

use byway_ebpf::{
    address::{Address, protocol},
    flow::delivery,
    reason::Reason,
    routing::{ExitKey, Prefix, Rule, RuleKey, action, class},
};

use crate::{
    maps::{self, EXITS, entry},
    observe,
    skb::Skb,
    verdict::{Outcome, Stop},
    work::Work,
};

/// Looks `address` up into `work.destination`, and says whether a route covers it.
#[inline(always)]
pub fn covers(work: &mut Work, address: Address) -> bool {
    work.prefix = Prefix::host(0, work.packet.tuple.family, address);
    work.destination = maps::destination(&work.prefix).copied().unwrap_or_default();
    work.destination.group != 0
}

/// The rule for the packet's port.
#[inline(always)]
pub fn rule_for(work: &Work, group: u32, class: u32) -> Option<&'static Rule> {
    let tuple = &work.packet.tuple;
    let mut key = RuleKey::new(
        RuleKey::ONE_PORT,
        group,
        class,
        tuple.protocol,
        tuple.destination_port,
    );
    let own = maps::rule(&key);
    if own.is_some() || class == class::HOST {
        return own;
    }
    key.class = class::ANY_POD;
    maps::rule(&key)
}

/// `Ok` if an exit takes the connection. `work.draft` then says which, and with which addresses.
#[inline(never)]
pub fn choose(skb: Skb, work: &mut Work, class: u32, has_ticket: bool) -> Outcome {
    let Some(rule) = rule_for(work, work.destination.group, class) else {
        return Err(Stop::Pass);
    };
    if rule.observer != 0 {
        let tuple = if has_ticket {
            &work.ticket.tuple
        } else {
            &work.packet.tuple
        };
        observe::count(rule.observer, tuple, &work.packet);
    }
    let failure = match rule.action {
        action::DIRECT => return go_direct(skb, work, rule),
        action::REFUSE_NOT_ALLOWED => Reason::NotAllowed,
        action::CARRY if pick_exit(skb, work, rule) => {
            work.route = rule.route;
            return Ok(());
        }
        action::CARRY => Reason::ExitDown,
        action::HOLD => Reason::UnidentifiedPod,
        action::REFUSE_NO_TARGET => Reason::NoTarget,
        _ => Reason::BrokenRoute,
    };
    if rule.direct_on_failure != 0 {
        return go_direct(skb, work, rule);
    }
    work.route = rule.route;
    Err(failure.into())
}

/// A stand-in address means nothing outside the node, so even going direct takes a flow.
#[inline(never)]
fn go_direct(skb: Skb, work: &mut Work, rule: &Rule) -> Outcome {
    if rule.is_stand_in == 0 {
        return Err(Stop::Pass);
    }
    work.route = rule.route;
    if rule.true_address.is_unset() {
        return Err(Reason::NoTarget.into());
    }
    start_draft(work, skb.ifindex(), delivery::IN_PLACE);
    (work.draft.route, work.draft.translated.destination) = (rule.route, rule.true_address);
    Ok(())
}

/// Drafts a flow through the first of the rule's exits that is up.
#[inline(always)]
fn pick_exit(skb: Skb, work: &mut Work, rule: &Rule) -> bool {
    let family = work.packet.tuple.family;
    let Some((id, exit)) = rule.exits.iter().find_map(|&id| {
        let exit = entry(EXITS.get_ptr_mut(ExitKey {
            exit: id,
            family: family.into(),
        }))?;
        skb.mtu_of(exit.ifindex).map(|_| (id, exit))
    }) else {
        return false;
    };
    start_draft(work, exit.ifindex, exit.delivery as u8);
    let draft = &mut work.draft;
    (draft.route, draft.exit) = (rule.route, id);
    draft.translated.source = exit.address;
    if !rule.to.is_unset() {
        draft.translated.destination = rule.to;
    }
    if rule.to_port != 0 && draft.translated.protocol != protocol::PING {
        draft.translated.destination_port = rule.to_port;
    }
    draft.next_hop = draft.translated.destination;
    if draft.delivery == delivery::ETHERNET {
        work.prefix = Prefix::host(exit.ifindex, family, draft.next_hop);
        if let Some(gateway) = maps::next_hop(&work.prefix).filter(|gateway| !gateway.is_unset()) {
            draft.next_hop = *gateway;
        }
    }
    true
}

/// Drafts a flow that leaves the packet's tuple as it is. The caller fills in the origin.
#[inline(always)]
pub fn start_draft(work: &mut Work, exit_ifindex: u32, delivery: u8) {
    let draft = &mut work.draft;
    (draft.original, draft.translated) = (work.packet.tuple, work.packet.tuple);
    (draft.exit_ifindex, draft.delivery) = (exit_ifindex, delivery);
    (draft.route, draft.exit) = (0, 0);
}

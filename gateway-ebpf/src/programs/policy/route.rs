//! Choosing the route and the exit for a new connection.

use byway_ebpf::{
    address::{Address, Tuple, protocol},
    flow::{delivery, flag},
    gateway::{self, MAX_GATEWAYS},
    prefilter,
    reason::Reason,
    relay::{self, host},
    routing::{Exit, ExitKey, Prefix, Rule, RuleKey, USE_TICK, action, class},
    settings::{FROZEN_AFTER_SECONDS, duty},
};

use super::observe;
use crate::common::{
    liveness_socket, maps,
    maps::{EXITS, GATEWAY_EXITS, entry},
    packet::Kind,
    scratch,
    scratch::Scratch,
    skb::Skb,
    verdict::{Outcome, Stop},
};

/// Looks `address` up into `scratch.destination`, and says whether a route covers it.
#[inline(always)]
pub fn covers(scratch: &mut Scratch, address: Address) -> bool {
    scratch::clear(&mut scratch.destination);
    if maps::prefilter_bit(prefilter::block_of(scratch.packet.tuple.family, address)) == 0 {
        return false;
    }
    scratch.prefix = Prefix::host(0, scratch.packet.tuple.family, address);
    look_up(scratch);
    scratch.destination.group != 0
}

#[inline(never)]
fn look_up(scratch: &mut Scratch) {
    let Some(found) = maps::destination(&scratch.prefix) else {
        return;
    };
    let now = (scratch.now / USE_TICK) as u32;
    // Most packets only read, so that CPUs do not fight over the entry.
    if found.is_of_name != 0 && found.last_used != now {
        found.last_used = now;
    }
    scratch::copy(found, &mut scratch.destination);
}

/// The rule for the packet's port.
#[inline(always)]
pub fn rule_for(scratch: &Scratch, group: u32, class: u32) -> Option<&'static Rule> {
    let (protocol, port) = scratch.servers_port();
    let mut key = RuleKey::new(RuleKey::ONE_PORT, group, class, protocol, port);
    let own = maps::rule(&key);
    if own.is_some() || class == class::HOST {
        return own;
    }
    key.class = class::ANY_POD;
    maps::rule(&key)
}

/// Whether the rule for the packet's port sends it to an exit, or refuses it.
#[inline(always)]
pub fn must_not_go_direct(scratch: &Scratch, class: u32) -> bool {
    rule_for(scratch, scratch.destination.group, class).is_some_and(|rule| {
        rule.is_virtual_ip != 0 || (rule.action != action::DIRECT && rule.direct_on_failure == 0)
    })
}

/// `Ok` if an exit takes the connection. `scratch.draft` then says which, and with which addresses.
#[inline(never)]
pub fn choose(skb: Skb, scratch: &mut Scratch, class: u32, has_ticket: bool) -> Outcome {
    let Some(rule) = rule_for(scratch, scratch.destination.group, class) else {
        return Err(Stop::Pass);
    };
    if rule.observer != 0 && scratch.packet.kind != Kind::OtherProtocol {
        let tuple = if has_ticket {
            &scratch.ticket.tuple
        } else {
            &scratch.packet.tuple
        };
        observe::count(rule.observer, tuple, &scratch.packet);
    }
    let failure = match rule.action {
        action::DIRECT => return go_direct(skb, scratch, rule),
        action::REFUSE_NOT_ALLOWED => Reason::NotAllowed,
        action::FORWARD if pick_exit(skb, scratch, rule) => {
            scratch.route = rule.route;
            return match scratch.packet.kind {
                Kind::Tcp => Ok(()),
                Kind::OtherProtocol => Err(Reason::OtherProtocol.into()),
                _ if scratch.draft.delivery == delivery::RELAY => Err(Reason::ProxyTcpOnly.into()),
                _ => Ok(()),
            };
        }
        action::FORWARD => Reason::ExitDown,
        action::HOLD => Reason::UnidentifiedPod,
        action::REFUSE_NO_TARGET => Reason::NoTarget,
        _ => Reason::BrokenRoute,
    };
    if rule.direct_on_failure != 0 {
        return go_direct(skb, scratch, rule);
    }
    scratch.route = rule.route;
    Err(failure.into())
}

/// A virtual IP means nothing outside the node, so even going direct takes a flow.
#[inline(never)]
fn go_direct(skb: Skb, scratch: &mut Scratch, rule: &Rule) -> Outcome {
    if rule.is_virtual_ip == 0 {
        return Err(Stop::Pass);
    }
    scratch.route = rule.route;
    if scratch.packet.kind == Kind::OtherProtocol {
        return Err(Reason::OtherProtocol.into());
    }
    if rule.has_true_address == 0 {
        return Err(Reason::NoTarget.into());
    }
    start_draft(scratch, skb.ifindex(), delivery::IN_PLACE);
    scratch.draft.route = rule.route;
    scratch.draft.translated.destination = scratch.destination.true_address;
    Ok(())
}

/// The first of the rule's exits that is up and trusted, else the first that is up.
#[inline(always)]
fn best_exit(skb: Skb, scratch: &Scratch, rule: &Rule) -> u64 {
    let mut fallback = 0;
    for &id in rule.exits.iter().take_while(|id| **id != 0) {
        match exit_of(scratch, id).filter(|exit| can_take(skb, exit, rule)) {
            Some(exit) if exit.is_held_down == 0 => return id,
            Some(_) if fallback == 0 => fallback = id,
            _ => {}
        }
    }
    fallback
}

/// The kernel knows by itself when a device, or the relay, has gone.
#[inline(always)]
fn can_take(skb: Skb, exit: &Exit, rule: &Rule) -> bool {
    let is_fit = if exit.delivery == delivery::RELAY {
        liveness_socket::is_agent_alive(skb, duty::RELAY, FROZEN_AFTER_SECONDS)
    } else {
        rule.needs_proxy == 0
    };
    is_fit && skb.mtu_of(exit.ifindex).is_some()
}

/// The source depends only on who dials what, so the relay sees a port reused just when a pod reuses one.
#[inline(always)]
fn aim_at_relay(tuple: &mut Tuple, dialled: &Tuple, port: u16) {
    let ends = dialled.source.0
        ^ dialled.source.1
        ^ (dialled.destination.0 ^ dialled.destination.1).rotate_left(17);
    let mixed = (ends ^ u64::from(dialled.destination_port)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    tuple.source = relay::address(tuple.family, host::FIRST_SOURCE + (mixed >> 58) as u8);
    tuple.destination = relay::address(tuple.family, host::RELAY);
    tuple.destination_port = port;
}

#[inline(always)]
fn exit_of(scratch: &Scratch, exit: u64) -> Option<&'static mut Exit> {
    let family = scratch.packet.tuple.family.into();
    entry(EXITS.get_ptr_mut(ExitKey { exit, family }))
}

/// Drafts a flow through the rule's best exit.
#[inline(always)]
pub fn pick_exit(skb: Skb, scratch: &mut Scratch, rule: &Rule) -> bool {
    let id = best_exit(skb, scratch, rule);
    let Some(exit) = exit_of(scratch, id) else {
        return false;
    };
    start_draft(scratch, exit.ifindex, exit.delivery);
    let draft = &mut scratch.draft;
    (draft.route, draft.exit) = (rule.route, id);
    if rule.exits[1] | u64::from(rule.direct_on_failure) != 0 {
        draft.flags = flag::HAS_BACKUP;
    }
    draft.translated.source = exit.address;
    if !rule.to.is_unset() {
        draft.translated.destination = rule.to;
    } else if rule.leads_to_true_address() {
        draft.translated.destination = scratch.destination.true_address;
    }
    if rule.to_port != 0 && draft.translated.protocol != protocol::PING {
        draft.translated.destination_port = rule.to_port;
    }
    draft.next_hop = draft.translated.destination;
    if draft.delivery == delivery::RELAY {
        aim_at_relay(&mut draft.translated, &draft.original, exit.relay_port);
    } else if draft.delivery == delivery::ETHERNET {
        scratch.draft.next_hop =
            next_hop(scratch, exit.ifindex, scratch.draft.translated.destination);
    } else if draft.delivery == delivery::GATEWAY {
        return pick_gateway(scratch);
    }
    true
}

/// Gives `scratch.draft` one of its exit's egress addresses, each of which leads to one gateway.
#[inline(never)]
pub fn pick_gateway(scratch: &mut Scratch) -> bool {
    let draft = &mut scratch.draft;
    let Some(exit) = entry(GATEWAY_EXITS.get_ptr_mut(gateway::short_id(draft.exit))) else {
        return false;
    };
    // Not at random, so that two CPUs with the same first packet agree.
    let [a, b, c, d, rest] = *bytemuck::must_cast_ref::<_, [u64; 5]>(&draft.original);
    let hash = (a ^ b ^ c ^ d ^ rest << 16).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48;
    let family = scratch::index_below::<2>(draft.original.family.into());
    let count = u64::from(exit.counts[family]);
    let choice = scratch::index_below::<MAX_GATEWAYS>(((hash * count) >> 16) as u32);
    (draft.translated.source, draft.next_hop) = (exit.choices[family][choice], Address::default());
    count != 0
}

/// The gateway by which an Ethernet exit reaches `destination`, or else that itself.
#[inline(always)]
pub fn next_hop(scratch: &mut Scratch, exit_ifindex: u32, destination: Address) -> Address {
    scratch.prefix = Prefix::host(exit_ifindex, scratch.packet.tuple.family, destination);
    let gateway = maps::next_hop(&scratch.prefix).filter(|gateway| !gateway.is_unset());
    gateway.map_or(destination, |gateway| *gateway)
}

/// Drafts a flow that leaves the packet's tuple as it is. The caller fills in the origin.
#[inline(always)]
pub fn start_draft(scratch: &mut Scratch, exit_ifindex: u32, delivery: u8) {
    let draft = &mut scratch.draft;
    (draft.original, draft.translated) = (scratch.packet.tuple, scratch.packet.tuple);
    (draft.exit_ifindex, draft.delivery) = (exit_ifindex, delivery);
    (draft.route, draft.exit, draft.flags) = (0, 0, 0);
}

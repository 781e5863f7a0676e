//! From a group of routes to the kernel's rules for one class of sender.

use std::collections::BTreeSet;

use byway_config::{
    Host, PortRange, Protocol,
    matching::{Sender, ports_cover},
};
use byway_ebpf::{
    address::protocol,
    routing::{Rule, RuleKey, action},
};

use super::plan::Candidate;

/// Whom rules are for.
#[derive(Clone, Copy, Debug)]
pub enum Audience<'a> {
    /// A pod that no route singles out.
    AnyPod,
    Unidentified,
    Known(&'a Sender),
}

/// A rule for the ports that share their first `bits` with `port`. Its key lacks group and class.
pub type PortRule = (RuleKey, Rule);

/// Empty where the kernel's fallback gives the same verdicts: no route for the host, and the rules
/// of [`Audience::AnyPod`] for a pod.
pub fn rules_for(group: &[Candidate], audience: Audience<'_>) -> Vec<PortRule> {
    let applicable: Vec<(&Candidate, Rule)> = group
        .iter()
        .filter_map(|candidate| Some((candidate, rule_of(candidate, audience)?)))
        .collect();
    let needs_own = match audience {
        Audience::AnyPod | Audience::Known(Sender::Host) => !applicable.is_empty(),
        Audience::Unidentified | Audience::Known(_) => applicable
            .iter()
            .any(|(candidate, _)| candidate.from.tells_pods_apart()),
    };
    if !needs_own {
        return Vec::new();
    }
    let verdict = |protocol: Protocol, port: u16| {
        let mut covering = applicable
            .iter()
            .filter(|(candidate, _)| ports_cover(&candidate.ports, protocol, port))
            .peekable();
        let observer = covering
            .peek()
            .filter(|(candidate, _)| candidate.is_observer)
            .map_or(0, |(_, rule)| rule.route);
        let winner = covering.find(|(candidate, _)| !candidate.is_observer);
        Rule {
            observer,
            ..winner.map(|(_, rule)| *rule).unwrap_or_default()
        }
    };

    // Only a route with no `ports` takes ping, so ping's verdict is that of every unlisted port.
    let unlisted = verdict(Protocol::Ping, 0);
    let mut rules = vec![(RuleKey::new(RuleKey::ALL_PORTS, 0, 0, 0, 0), unlisted)];
    let ranges = applicable
        .iter()
        .flat_map(|(candidate, _)| &candidate.ports);
    let edges: BTreeSet<u32> = ranges
        .flat_map(|range| [range.first.into(), u32::from(range.last) + 1])
        .collect();
    for (protocol, number) in [
        (Protocol::Tcp, protocol::TCP),
        (Protocol::Udp, protocol::UDP),
    ] {
        for (&first, &end) in edges.iter().zip(edges.iter().skip(1)) {
            let rule = verdict(protocol, first as u16);
            if rule != unlisted {
                let key = |(port, free_bits): (u16, u32)| {
                    RuleKey::new(RuleKey::ONE_PORT - free_bits, 0, 0, number, port)
                };
                rules.extend(aligned_blocks(first, end).map(|block| (key(block), rule)));
            }
        }
    }
    rules
}

pub fn rule_of(candidate: &Candidate, audience: Audience<'_>) -> Option<Rule> {
    let from = &candidate.from;
    let is_selected = match audience {
        Audience::Known(sender) => from.selects(sender),
        Audience::Unidentified if from.tells_pods_apart() => None,
        Audience::AnyPod | Audience::Unidentified => {
            Some(from.host != Host::Only && !from.tells_pods_apart())
        }
    };
    match is_selected {
        Some(is_selected) => is_selected.then_some(candidate.rule),
        None if !candidate.may_hold => None,
        None => Some(Rule {
            route: candidate.rule.route,
            action: action::HOLD,
            ..Rule::default()
        }),
    }
}

/// An upper bound on the rules that a route with these ports adds to a group.
pub fn most_rules_for(ports: &[PortRange]) -> usize {
    let blocks =
        |range: &PortRange| aligned_blocks(range.first.into(), u32::from(range.last) + 1).count();
    1 + ports
        .iter()
        .map(|range| blocks(range) * if range.protocol.is_some() { 1 } else { 2 })
        .sum::<usize>()
}

/// Splits `first..end` into blocks of 2^n ports that start at a multiple of their size: each start and n.
fn aligned_blocks(mut first: u32, end: u32) -> impl Iterator<Item = (u16, u32)> {
    std::iter::from_fn(move || {
        let free_bits = first
            .trailing_zeros()
            .min(end.checked_sub(first)?.checked_ilog2()?);
        let block = (first as u16, free_bits);
        first += 1 << free_bits;
        Some(block)
    })
}

//! From a group of routes to the kernel's rules for one class of sender.

use std::collections::BTreeSet;

use byway_config::{PortRange, Protocol, matching::Sender};
use byway_ebpf::{
    address::protocol,
    routing::{Rule, RuleKey},
};

use super::{
    evaluate::{Audience, Fate, Loss, Selection},
    plan::Candidate,
};

/// A rule for the ports that share their first `bits` with `port`. Its key lacks group and class.
pub type PortRule = (RuleKey, Rule);

/// Empty where the kernel's fallback gives the same verdicts: no route for the host, and the rules
/// of [`Audience::AnyPod`] for a pod.
pub fn rules_for(group: &[Candidate], audience: Audience<'_>) -> Vec<PortRule> {
    let may_apply = |it: &&Candidate| !matches!(it.terms().fate_of(audience), Fate::Loses(_));
    let applicable: Vec<&Candidate> = group.iter().filter(may_apply).collect();
    let needs_own = match audience {
        Audience::AnyPod | Audience::Known(Sender::Host) => !applicable.is_empty(),
        Audience::Unidentified | Audience::Known(_) => applicable
            .iter()
            .any(|candidate| candidate.from.tells_pods_apart()),
    };
    if !needs_own {
        return Vec::new();
    }
    let verdict = |protocol, port| rule_in(applicable.iter().copied(), audience, protocol, port);

    // Only a route with no `ports` takes ping, so ping's verdict is that of every unlisted port.
    let unlisted = verdict(Protocol::Ping, 0);
    let mut rules = vec![(RuleKey::new(RuleKey::ALL_PORTS, 0, 0, 0, 0), unlisted)];
    let ranges = applicable.iter().flat_map(|candidate| &candidate.ports);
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

pub fn rule_in<'a>(
    group: impl IntoIterator<Item = &'a Candidate>,
    audience: Audience<'_>,
    protocol: Protocol,
    port: u16,
) -> Rule {
    let (mut selection, mut observer) = (Selection::new(audience, protocol, port), None);
    let winner = group.into_iter().find_map(|candidate| {
        let fate = selection.judge(&candidate.terms());
        observer =
            observer.or((fate == Fate::Loses(Loss::Observes)).then_some(candidate.rule.route));
        candidate.rule_for(fate)
    });
    Rule {
        observer: observer.unwrap_or(0),
        ..winner.unwrap_or_default()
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

//! Every route that has a claim on a connection, and how it fares.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    slice,
};

use byway_config::{
    Destination, Mode, OnFailure, Protocol, Route, Via,
    ids::id_of,
    matching::{Answers, Rank, Sender, reserved, split_key},
};
use byway_ebpf::routing::{Rule, action};
use derive_more::Display;
use ipnet::IpNet;

use super::{Audience, Fate, Selection, Terms};
use crate::names::{NameIndex, Scope};

#[derive(Clone, Copy)]
pub struct World<'a> {
    pub routes: &'a [Route],
    /// `None`: every route applies, whatever its `nodes`.
    pub node_labels: Option<&'a BTreeMap<String, String>>,
    pub scope: &'a Scope,
    /// Beyond [`reserved`].
    pub never_captured: &'a [IpNet],
}

#[derive(Clone, Copy, Debug)]
pub enum Dialled<'a> {
    /// As the kernel sees it: every name that has the address counts.
    Address(IpAddr),
    /// One name, and the address that it led to, if that is known.
    Name(&'a str, Option<IpAddr>),
    /// The name behind a virtual IP, and its true address. The name's routes come before all others.
    VirtualIp(&'a str, Option<IpAddr>),
}

#[derive(Clone, Copy)]
pub struct Attempt<'a> {
    pub sender: &'a Sender,
    pub dialled: Dialled<'a>,
    /// From [`names_at`].
    pub names: &'a Answers,
    pub protocol: Protocol,
    pub port: u16,
}

/// It is shown as the `cause` of a route that lost.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq)]
#[display(rename_all = "snake_case")]
pub enum Loss {
    NeverCaptured,
    /// The name is the cluster's, the API server's or an exit's own.
    #[display("never_captured")]
    KeptName,
    OtherNode,
    Excepted,
    #[display("pod_not_selected")]
    NotSelected,
    PortNotListed,
    /// A team's route that would only let through or reject, outside what is delegated.
    #[display("not_allowed")]
    NotDelegated,
    /// It would have won.
    #[display("observed")]
    Observes,
    Outranked,
}

#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    pub route: &'a Route,
    /// Its strongest claim.
    pub matched: &'a Destination,
    /// `None` for the winner.
    pub loss: Option<Loss>,
}

#[derive(Debug)]
pub struct Evaluation<'a> {
    /// The strongest first.
    pub entries: Vec<Entry<'a>>,
    /// The winner takes some pods only, and this one is not identified yet.
    pub is_undecided: bool,
    address: Option<IpAddr>,
}

/// All that bears on `address`, so that an evaluation need not search every name for each route.
pub fn names_at(address: IpAddr, routed: &Answers) -> Answers {
    let holders = routed.iter().filter(|(_, all)| all.contains(&address));
    holders
        .map(|(key, _)| (key.clone(), BTreeSet::from([address])))
        .collect()
}

impl Dialled<'_> {
    pub fn address(self) -> Option<IpAddr> {
        match self {
            Self::Address(address) => Some(address),
            Self::Name(_, address) | Self::VirtualIp(_, address) => address,
        }
    }
}

struct Claim<'a> {
    entry: Entry<'a>,
    /// It is on the name behind a virtual IP.
    comes_first: bool,
}

impl Claim<'_> {
    fn strength(&self) -> impl Ord {
        let Entry { route, matched, .. } = self.entry;
        let rank = Rank::of(route, matched);
        (self.comes_first, rank, Reverse(&route.id))
    }
}

impl<'a> World<'a> {
    pub fn never_captures(&self, address: IpAddr) -> bool {
        let mut prefixes = reserved().chain(self.never_captured.iter().copied());
        prefixes.any(|prefix| prefix.contains(&address))
    }

    pub fn evaluate(&self, attempt: &Attempt<'_>) -> Evaluation<'a> {
        let best_of = |route: &'a Route| {
            let claims = self.claims(route, attempt).into_iter();
            claims.max_by_key(|it| {
                let rank = Rank::of(route, it.entry.matched);
                (it.entry.loss.is_none(), it.comes_first, rank)
            })
        };
        let mut claims: Vec<Claim<'a>> = self.routes.iter().filter_map(best_of).collect();
        claims.sort_by(|a, b| b.strength().cmp(&a.strength()));

        let address = attempt.dialled.address();
        let audience = Audience::Known(attempt.sender);
        let start = || Selection::new(audience, attempt.protocol, attempt.port);
        let mut selection = start();
        let mut is_undecided = false;
        let mut entries = Vec::with_capacity(claims.len());
        for claim in claims {
            let (mut entry, route) = (claim.entry, claim.entry.route);
            let is_allowed = address.is_none_or(|it| route.allows(it.into()));
            let is_observer = route.mode == Mode::Observe;
            let terms = Terms {
                from: &route.from,
                ports: &route.ports,
                is_observer,
                // Neither an observer nor a team's name that leads astray may delay a pod.
                may_hold: is_allowed && !is_observer,
            };
            entry.loss = if self.node_labels.is_some_and(|it| !route.nodes.matches(it)) {
                Some(Loss::OtherNode)
            } else if entry.loss.is_some() {
                entry.loss
            } else if !is_allowed && route.exits().is_empty() && !claim.comes_first {
                // It takes no part, so it is judged by itself.
                match start().judge(&terms) {
                    Fate::Loses(loss @ (Loss::NotSelected | Loss::PortNotListed)) => Some(loss),
                    _ => Some(Loss::NotDelegated),
                }
            } else {
                match selection.judge(&terms) {
                    Fate::Loses(Loss::Observes) | Fate::Wins | Fate::Undecided if is_undecided => {
                        Some(Loss::Outranked)
                    }
                    Fate::Loses(loss) => Some(loss),
                    fate => {
                        is_undecided = fate == Fate::Undecided;
                        None
                    }
                }
            };
            entries.push(entry);
        }
        Evaluation {
            entries,
            is_undecided,
            address,
        }
    }

    fn claims(&self, route: &'a Route, attempt: &Attempt<'_>) -> Vec<Claim<'a>> {
        let (name, is_virtual_ip) = match attempt.dialled {
            Dialled::Address(_) => (None, false),
            Dialled::Name(name, _) => (Some(name), false),
            Dialled::VirtualIp(name, _) => (Some(name), true),
        };
        let is_only_this_name = name.is_some() && !is_virtual_ip;
        let address = attempt.dialled.address();
        let has_address = |prefix: &IpNet| address.is_some_and(|it| prefix.contains(&it));
        let loss_by_address = |matched: &Destination| {
            let rank = Rank::of(route, matched);
            let mut exceptions = route.exceptions(attempt.names).into_iter();
            if address.is_some_and(|it| self.never_captures(it)) {
                Some(Loss::NeverCaptured)
            } else {
                exceptions
                    .any(|(net, by_name)| has_address(&net) && rank.yields_to_exception(by_name))
                    .then_some(Loss::Excepted)
            }
        };
        let is_name_excepted = name.is_some_and(|name| route.excepts(name));
        let mut claims = Vec::new();
        for matched in &route.matches {
            let mut claim = |loss, comes_first| {
                let entry = Entry {
                    route,
                    matched,
                    loss,
                };
                claims.push(Claim { entry, comes_first });
            };
            if let Some(name) = name.filter(|name| matched.covers(name)) {
                let index = NameIndex::new(slice::from_ref(route), self.scope);
                let loss = if is_name_excepted {
                    Some(Loss::Excepted)
                } else if index.routes_for(name).is_empty()
                    || (index.is_the_clusters(name) && matches!(matched, Destination::Wildcard(_)))
                {
                    Some(Loss::KeptName)
                } else {
                    loss_by_address(matched).filter(|_| !is_virtual_ip)
                };
                claim(loss, is_virtual_ip);
            }
            match matched {
                Destination::Cidr(net) if !has_address(net) => {}
                Destination::Cidr(_) if is_name_excepted && is_only_this_name => {
                    claim(Some(Loss::Excepted), false)
                }
                Destination::Cidr(_) => claim(loss_by_address(matched), false),
                _ if is_only_this_name => {}
                _ => {
                    let is_taken = |key: &String| {
                        let name = split_key(key).0;
                        matched.covers(name)
                            && route.takes_addresses_of(key)
                            && !self.scope.is_vital(name)
                    };
                    let is_target = attempt.names.contains_key(&route.targets_key())
                        || (!route.is_virtual()
                            && address
                                .is_some_and(|it| route.targets(attempt.names).contains(&it)));
                    if is_target || attempt.names.keys().any(is_taken) {
                        claim(loss_by_address(matched), false);
                    }
                }
            }
        }
        claims
    }
}

impl<'a> Evaluation<'a> {
    pub fn winner(&self) -> Option<&'a Route> {
        let entry = self.entries.iter().find(|entry| entry.loss.is_none())?;
        Some(entry.route)
    }

    /// The rule that the kernel would hold, less the addresses, for which names must be resolved.
    pub fn rule(&self) -> Rule {
        let mut observers = self
            .entries
            .iter()
            .filter(|it| it.loss == Some(Loss::Observes));
        let mut rule = Rule {
            observer: observers.next().map_or(0, |it| id_of(&it.route.id)),
            ..Rule::default()
        };
        let Some(route) = self.winner() else {
            return rule;
        };
        rule.route = id_of(&route.id);
        // With `to`, what counts is where that leads.
        let is_allowed =
            route.to.is_some() || self.address.is_none_or(|it| route.allows(it.into()));
        rule.action = match &route.via {
            _ if self.is_undecided => action::HOLD,
            Via::Direct => action::DIRECT,
            Via::Exits(exits) if exits.is_empty() => action::REFUSE_BROKEN,
            Via::Exits(_) if !is_allowed => action::REFUSE_NOT_ALLOWED,
            Via::Exits(_) => action::FORWARD,
        };
        if rule.action == action::FORWARD {
            rule.direct_on_failure = (route.on_failure == OnFailure::Direct).into();
            rule.to_port = route.to_port().unwrap_or(0);
            for (slot, exit) in rule.exits.iter_mut().zip(route.exits()) {
                *slot = id_of(exit);
            }
        }
        rule
    }
}

//! Flattens overlapping routes, so that one longest-prefix lookup finds all that cover an address.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use byway_config::{
    Mode, OnFailure, PortRange, Route, Selector, Server, Via,
    ids::id_of,
    matching::{Answers, any_holds, longest_prefix, reserved},
};
use byway_ebpf::{
    address::Address,
    dns::NameKey,
    routing::{Rule, action},
};
use foldhash::HashMap;
use ipnet::IpNet;

use super::{
    evaluate::{Fate, Terms},
    flatten, patterns,
    patterns::NameCoverage,
    rules, virtual_ips,
};
use crate::names::{Leases, NameIndex, Scope};

const _: () = assert!(byway_config::MAX_VIA == byway_ebpf::routing::MAX_VIA);

/// For each of a team's pods. Overlapping routes multiply port ranges, which no limit on the text bounds.
pub const MAX_TEAM_RULES: usize = 2048;

/// A route, as it applies to one destination.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Candidate {
    pub from: Selector,
    pub ports: Vec<PortRange>,
    /// It only counts, so of its rule only `route` is set.
    pub is_observer: bool,
    /// Whether a pod that it may select is delayed until it is identified.
    pub may_hold: bool,
    /// The namespace, if the route is a team's.
    pub team: Option<String>,
    pub rule: Rule,
}

impl Candidate {
    pub fn terms(&self) -> Terms<'_> {
        Terms {
            from: &self.from,
            ports: &self.ports,
            is_observer: self.is_observer,
            may_hold: self.may_hold,
        }
    }

    /// What the kernel is to do where the route has this fate.
    pub fn rule_for(&self, fate: Fate) -> Option<Rule> {
        match fate {
            Fate::Wins => Some(self.rule),
            Fate::Undecided => Some(Rule {
                route: self.rule.route,
                action: action::HOLD,
                ..Rule::default()
            }),
            Fate::Loses(_) => None,
        }
    }

    pub fn captures(&self) -> bool {
        self.rule.action != action::DIRECT
    }
}

/// The routes that cover a destination, the strongest first.
pub type Group = Vec<Candidate>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Coverage {
    /// An index into [`Plan::groups`].
    pub group: Option<usize>,
    /// Whether the uplink hook may have to know which pod sent a packet.
    pub identify: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub groups: Vec<Group>,
    pub destinations: BTreeMap<IpNet, Coverage>,
    pub patterns: BTreeMap<NameKey, NameCoverage>,
    /// The teams whose routes are refused for needing more than [`MAX_TEAM_RULES`].
    pub over_budget: BTreeSet<String>,
}

pub struct Inputs<'a> {
    pub routes: &'a [Route],
    /// Routes that an edit removed, kept below all others until the edit's new names are resolved.
    pub outgoing: &'a [Route],
    /// The addresses that names match.
    pub routed: &'a Answers,
    /// The addresses that a `to` may lead to.
    pub current: &'a Answers,
    pub leases: &'a Leases,
    pub scope: &'a Scope,
    /// Never captured, and where Services may be.
    pub cluster: &'a [IpNet],
    /// Never captured.
    pub protected: &'a BTreeSet<IpNet>,
}

/// What a destination is to a route that covers it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Member {
    pub route: usize,
    /// It is one of the addresses of the route's `to`.
    pub is_target: bool,
    pub is_allowed: bool,
}

impl Plan {
    pub fn compile(inputs: &Inputs<'_>) -> Self {
        let index = NameIndex::new(inputs.routes, inputs.outgoing, inputs.scope);
        let routes = &index.routes;
        let any_selective = routes.iter().any(|route| route.from.tells_pods_apart());
        let mut plan = Self::default();
        // For IPv6, then for IPv4.
        let mut known_groups: [HashMap<Vec<Member>, usize>; 2] = Default::default();
        let destinations = flatten::flatten(&index, inputs, |is_ipv4, members, is_cluster| {
            let is_selective = members.iter().any(|member| {
                let route = routes[member.route];
                route.from.tells_pods_apart() || route.mode == Mode::Observe
            });
            let known = &mut known_groups[usize::from(is_ipv4)];
            let group = (!members.is_empty()).then(|| {
                known.get(members).copied().unwrap_or_else(|| {
                    let of =
                        |member: &Member| candidate(routes[member.route], is_ipv4, *member, inputs);
                    known.insert(members.to_vec(), plan.groups.len());
                    plan.groups.push(members.iter().map(of).collect());
                    plan.groups.len() - 1
                })
            });
            // A Service in the cluster's ranges may lead to a routed address.
            Coverage {
                group,
                identify: is_selective || (is_cluster && any_selective),
            }
        });
        plan.destinations = destinations.into_iter().collect();
        virtual_ips::add(&mut plan, &index, inputs);
        plan.hold_teams_to_budget();
        plan.patterns = patterns::compile(&index);
        plan
    }

    fn hold_teams_to_budget(&mut self) {
        let mut costs: BTreeMap<&String, usize> = BTreeMap::new();
        for candidate in self.groups.iter().flatten() {
            if let Some(team) = &candidate.team {
                *costs.entry(team).or_default() += rules::most_rules_for(&candidate.ports);
            }
        }
        costs.retain(|_, cost| *cost > MAX_TEAM_RULES);
        self.over_budget = costs.into_keys().cloned().collect();
        let is_over =
            |it: &&mut Candidate| it.team.iter().any(|team| self.over_budget.contains(team));
        for candidate in self.groups.iter_mut().flatten().filter(is_over) {
            candidate.ports.clear();
            if candidate.rule.action == action::FORWARD {
                candidate.rule = Rule {
                    route: candidate.rule.route,
                    action: action::REFUSE_BROKEN,
                    ..Rule::default()
                };
            }
        }
    }

    pub fn candidates(&self, destination: IpAddr) -> &[Candidate] {
        let last_up_to = |bound| Some(self.destinations.range(..=bound).next_back()?.0);
        let prefix = longest_prefix(destination, last_up_to);
        let group = prefix.and_then(|prefix| self.groups.get(self.destinations[prefix].group?));
        group.map_or(&[], Vec::as_slice)
    }

    /// Whether some query is answered by byway.
    pub fn answers_names(&self) -> bool {
        self.patterns.values().any(|it| !it.views.is_empty())
    }

    /// The prefixes for which some route does more than go direct.
    pub fn captured(&self) -> impl Iterator<Item = IpNet> {
        let captures = |group: &Group| group.iter().any(Candidate::captures);
        let captures: Vec<bool> = self.groups.iter().map(captures).collect();
        self.destinations
            .iter()
            .filter(move |(_, coverage)| coverage.group.is_some_and(|group| captures[group]))
            .map(|(prefix, _)| *prefix)
    }
}

pub(crate) fn never_captured(inputs: &Inputs<'_>) -> impl Iterator<Item = IpNet> {
    reserved().chain(inputs.cluster.iter().chain(inputs.protected).copied())
}

pub(crate) fn is_never_captured(address: IpAddr, inputs: &Inputs<'_>) -> bool {
    let mut few = reserved().chain(inputs.cluster.iter().copied());
    few.any(|prefix| prefix.contains(&address)) || any_holds(inputs.protected, address)
}

pub(crate) fn candidate(
    route: &Route,
    is_ipv4: bool,
    member: Member,
    inputs: &Inputs<'_>,
) -> Candidate {
    let is_observer = route.mode == Mode::Observe;
    let mut rule = Rule {
        route: id_of(&route.id),
        ..Rule::default()
    };
    if let (Via::Exits(exits), false) = (&route.via, is_observer) {
        rule.direct_on_failure = (route.on_failure == OnFailure::Direct).into();
        rule.to_port = route.to_port().unwrap_or(0);
        (rule.action, rule.to) = match target(route, is_ipv4, member, inputs) {
            _ if exits.is_empty() => (action::REFUSE_BROKEN, Address::default()),
            Ok(to) => (action::FORWARD, to),
            Err(action::REFUSE_NO_TARGET) if is_left_to_proxy(route, inputs) => {
                rule.needs_proxy = 1;
                (action::FORWARD, Address::default())
            }
            Err(refusal) => (refusal, Address::default()),
        };
        // A flow outlasts a `to` that cannot be resolved, but not a withdrawn permission.
        if rule.action != action::REFUSE_NOT_ALLOWED {
            for (slot, exit) in rule.exits.iter_mut().zip(exits) {
                *slot = id_of(exit);
            }
        }
    }
    Candidate {
        from: route.from.clone(),
        ports: route.ports.clone(),
        is_observer,
        // Neither counting, nor a team's name that points anywhere it likes, may delay other pods.
        may_hold: !is_observer && member.is_allowed && rule.action != action::REFUSE_NOT_ALLOWED,
        team: route.team.as_ref().map(|team| team.namespace.clone()),
        rule,
    }
}

/// Whether a proxy can reach the route's `to` with no address of the pod's family.
fn is_left_to_proxy(route: &Route, inputs: &Inputs<'_>) -> bool {
    let to = route.to_server().and_then(Server::address);
    route.lets_proxy_resolve() && !to.is_some_and(|it| is_never_captured(it, inputs))
}

/// Where the route leads, unset for "as dialled"; or the action that refuses it.
fn target(
    route: &Route,
    is_ipv4: bool,
    member: Member,
    inputs: &Inputs<'_>,
) -> Result<Address, u8> {
    if route.to.is_none() || member.is_target {
        return if member.is_allowed {
            Ok(Address::default())
        } else {
            Err(action::REFUSE_NOT_ALLOWED)
        };
    }
    let mut addresses = route.targets(inputs.current);
    addresses
        .retain(|address| address.is_ipv4() == is_ipv4 && !is_never_captured(*address, inputs));
    match addresses.iter().find(|it| route.allows((**it).into())) {
        Some(address) => Ok((*address).into()),
        None if addresses.is_empty() => Err(action::REFUSE_NO_TARGET),
        None => Err(action::REFUSE_NOT_ALLOWED),
    }
}

//! Flattens overlapping routes, so that one longest-prefix lookup finds all that cover an address.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use byway_config::{
    Config, Mode, OnFailure, PortRange, Route, Selector, Server, Via,
    ids::id_of,
    matching::{Answers, any_holds, longest_prefix, reserved, split_key},
};
use byway_ebpf::{
    address::Address,
    dns::{NameKey, lookup},
    routing::{Rule, action},
};
use foldhash::HashMap;
use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use super::{
    evaluate::{Fate, Terms},
    flatten,
    labels::Labels,
    overlap::Overlap,
    patterns,
    patterns::NameCoverage,
    rules, virtual_ips,
};
use crate::names::{Changes, Leases, NameIndex, Names, Scope};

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
            Fate::Undecided if self.rule.lookup & lookup::NEVER_HOLDS != 0 => {
                Some(patterns::plain_view())
            }
            Fate::Undecided => Some(Rule {
                route: self.rule.route,
                action: action::HOLD,
                lookup: self.rule.lookup,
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
    /// It is a name's address or virtual IP.
    pub is_of_name: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// An update only adds to these.
    pub groups: Vec<Group>,
    pub destinations: BTreeMap<IpNet, Coverage>,
    pub patterns: BTreeMap<NameKey, NameCoverage>,
    /// The teams whose routes are refused for needing more than [`MAX_TEAM_RULES`].
    pub over_budget: BTreeSet<String>,
    pub overlap: Overlap,
    /// By virtual IP.
    pub true_addresses: BTreeMap<IpAddr, IpAddr>,
    pub labels: Labels,
    /// The addresses of each `to` that is a name, and those that each `to` has had.
    pub(super) targets: Answers,
    /// For IPv6, then for IPv4.
    known_groups: [HashMap<Vec<Member>, usize>; 2],
    /// The groups that are more than their members: those of virtual IPs, and those that were cut.
    pub(super) interned: BTreeMap<Group, usize>,
    /// Past this many groups, most of which are then unused, it is compiled anew.
    most_groups: usize,
}

/// What an update has changed.
#[derive(Debug, Default)]
pub struct Patch {
    pub prefixes: BTreeSet<IpNet>,
    /// Some address that routes covered is now covered differently.
    pub may_end_flows: bool,
}

pub struct Inputs<'a> {
    pub index: &'a NameIndex<'a>,
    pub names: &'a Names,
    pub leases: &'a Leases,
    /// Never captured, and where Services may be.
    pub cluster: &'a [IpNet],
    /// Never captured.
    pub protected: &'a BTreeSet<IpNet>,
}

/// What a destination is to a route that covers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Member {
    pub route: usize,
    /// It is one of the addresses of the route's `to`.
    pub is_target: bool,
    pub is_allowed: bool,
}

impl Plan {
    pub fn compile(inputs: &Inputs<'_>) -> Self {
        let targets = targets_of(inputs);
        let mut plan = Self {
            labels: Labels::new(inputs, &targets),
            patterns: patterns::compile(inputs.index),
            targets,
            ..Self::default()
        };
        let families = [Ipv4Net::default().into(), Ipv6Net::default().into()];
        plan.destinations = families
            .into_iter()
            .flat_map(|all| plan.flatten(all, inputs))
            .collect();
        for (address, name) in inputs.leases.iter() {
            virtual_ips::add(&mut plan, address, name, inputs);
        }
        plan.hold_teams_to_budget();
        plan.most_groups = 2 * plan.groups.len() + 1024;
        plan
    }

    /// With no node, so that no name has an address.
    pub fn of_configuration(config: &Config) -> Self {
        Self::compile(&Inputs {
            index: &NameIndex::new(&config.routes, &Scope::default()),
            names: &Names::default(),
            leases: &Leases::default(),
            cluster: &config.cluster,
            protected: &BTreeSet::new(),
        })
    }

    /// Takes in changed names, changed leases and `inputs.protected`, at a cost that follows the
    /// change. The other inputs must be as they were. After `None`, it must be compiled anew.
    pub fn update(
        &mut self,
        inputs: &Inputs<'_>,
        names: &Changes,
        leases: &BTreeSet<IpAddr>,
        follows_protected: bool,
    ) -> Option<Patch> {
        let (mut regions, mut virtual_ips) = (BTreeSet::new(), leases.clone());
        let leases_of = |key: &str| Vec::from_iter(inputs.leases.all_of(split_key(key).0));
        for (key, touched) in names {
            let entry = inputs.names.get(key);
            if self
                .targets
                .get(key)
                .is_some_and(|known| *known != addresses_as_target(key, inputs))
            {
                return None;
            }
            let addresses = touched
                .iter()
                .map(|it| (*it, entry.is_some_and(|entry| entry.has(*it))));
            self.labels.follow_name(inputs.index, key, addresses);
            regions.extend(touched.iter().copied().map(IpNet::from));
            virtual_ips.extend(leases_of(key));
        }
        if follows_protected {
            let protected = inputs.protected.iter().map(IpNet::trunc).collect();
            let before = std::mem::replace(&mut self.labels.protected, protected);
            for region in before.symmetric_difference(&self.labels.protected) {
                let mut targets = inputs
                    .index
                    .routes
                    .iter()
                    .flat_map(|it| it.targets(&self.targets));
                if targets.any(|it| region.contains(&it)) {
                    return None;
                }
                virtual_ips.extend(self.labels.keys_within(*region).flat_map(leases_of));
                regions.insert(*region);
            }
        }
        let (mut patch, known_groups) = (Patch::default(), self.groups.len());
        let was_cut = self.overlap.first_cut.is_some();
        for region in regions {
            let before = self.coverage_of(region.addr()).group;
            self.flatten_anew(region, inputs, &mut patch);
            virtual_ips.extend(inputs.leases.within(region));
            if self.coverage_of(region.addr()).group != before {
                patch.may_end_flows |= before.is_some();
                // A virtual IP also has the routes of its true address.
                virtual_ips.extend(self.labels.keys_within(region).flat_map(leases_of));
            }
        }
        for address in virtual_ips {
            let held = |plan: &Self| {
                (
                    plan.destinations.get(&address.into()).copied(),
                    plan.true_addresses.get(&address).copied(),
                )
            };
            let before = held(self);
            self.true_addresses.remove(&address);
            let lease = inputs.leases.name_at(address);
            if !lease.is_some_and(|name| virtual_ips::add(self, address, name, inputs)) {
                self.flatten_anew(address.into(), inputs, &mut patch);
            }
            if held(self) != before {
                patch.prefixes.insert(address.into());
                patch.may_end_flows |= before.0.is_some() && held(self).0 != before.0;
            }
        }
        let bears_on_budget = self.groups[known_groups..]
            .iter()
            .flatten()
            .any(|it| it.team.is_some());
        // Groups that are out of use count towards the overlap, until it is compiled anew.
        let is_newly_cut = self.overlap.first_cut.is_some() && !was_cut;
        (!bears_on_budget && !is_newly_cut && self.groups.len() <= self.most_groups)
            .then_some(patch)
    }

    fn flatten_anew(&mut self, region: IpNet, inputs: &Inputs<'_>, patch: &mut Patch) {
        let within = region..=IpNet::from(region.broadcast());
        let mut before = BTreeMap::from_iter(self.destinations.extract_if(within, |_, _| true));
        for (prefix, coverage) in self.flatten(region, inputs) {
            self.destinations.insert(prefix, coverage);
            if before.remove(&prefix) != Some(coverage) {
                patch.prefixes.insert(prefix);
            }
        }
        patch.prefixes.extend(before.into_keys());
    }

    /// The prefixes within `region`.
    fn flatten(&mut self, region: IpNet, inputs: &Inputs<'_>) -> Vec<(IpNet, Coverage)> {
        let routes = &inputs.index.routes;
        let any_selective = routes.iter().any(|route| route.from.tells_pods_apart());
        let (labels, targets) = (self.labels.bearing_on(region), &self.targets);
        let mut flat = flatten::flatten(
            &labels,
            inputs.index,
            targets,
            |is_ipv4, members, is_cluster| {
                let is_selective = members.iter().any(|member| {
                    let route = routes[member.route];
                    route.from.tells_pods_apart() || route.mode == Mode::Observe
                });
                let known = &mut self.known_groups[usize::from(is_ipv4)];
                let group = (!members.is_empty()).then(|| {
                    known.get(members).copied().unwrap_or_else(|| {
                        let of = |member: &Member| {
                            candidate(routes[member.route], is_ipv4, *member, targets, inputs)
                        };
                        if let Some((kept, refusal)) = self.overlap.cut(members, routes) {
                            let group = kept.iter().map(of).chain([refusal]).collect();
                            return intern(&mut self.groups, &mut self.interned, group);
                        }
                        known.insert(members.to_vec(), self.groups.len());
                        self.groups.push(members.iter().map(of).collect());
                        self.groups.len() - 1
                    })
                });
                // A Service in the cluster's ranges may lead to a routed address.
                Coverage {
                    group,
                    identify: is_selective || (is_cluster && any_selective),
                    is_of_name: false,
                }
            },
        );
        flat.retain(|(prefix, _)| region.contains(prefix));
        flat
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

    pub fn coverage_of(&self, destination: IpAddr) -> Coverage {
        let last_up_to = |bound| Some(self.destinations.range(..=bound).next_back()?.0);
        let prefix = longest_prefix(destination, last_up_to);
        prefix.map(|it| self.destinations[it]).unwrap_or_default()
    }

    pub fn candidates(&self, destination: IpAddr) -> &[Candidate] {
        let group = self.coverage_of(destination).group;
        group.map_or(&[], |group| &self.groups[group])
    }

    /// Whether it is one of the plan's prefixes, and some route does more with it than go direct.
    pub fn captures(&self, prefix: IpNet) -> bool {
        let group = self.destinations.get(&prefix).and_then(|it| it.group);
        group.is_some_and(|group| self.groups[group].iter().any(Candidate::captures))
    }

    pub fn captured_within(&self, region: IpNet) -> impl Iterator<Item = IpNet> {
        let within = self
            .destinations
            .range(region..=IpNet::from(region.broadcast()));
        within
            .map(|(prefix, _)| *prefix)
            .filter(|prefix| self.captures(*prefix))
    }

    /// Whether some query is answered by byway.
    pub fn answers_names(&self) -> bool {
        self.patterns
            .values()
            .any(|it| it.views.iter().any(Candidate::captures))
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

pub(super) fn intern(
    groups: &mut Vec<Group>,
    interned: &mut BTreeMap<Group, usize>,
    group: Group,
) -> usize {
    *interned.entry(group).or_insert_with_key(|group| {
        groups.push(group.clone());
        groups.len() - 1
    })
}

fn targets_of(inputs: &Inputs<'_>) -> Answers {
    let keys = inputs.index.routes.iter().flat_map(|route| {
        let name = route.to_server().and_then(Server::name);
        name.map(|it| route.key_of(it))
            .into_iter()
            .chain([route.targets_key()])
    });
    keys.map(|key| (key.clone(), addresses_as_target(&key, inputs)))
        .collect()
}

/// A `to` leads to its name's current addresses. A route's own key has all that pods were told.
fn addresses_as_target(key: &str, inputs: &Inputs<'_>) -> BTreeSet<IpAddr> {
    match inputs.names.get(key) {
        Some(entry) if split_key(key).0.is_empty() => entry.routed().collect(),
        entry => entry.map(|it| it.current.clone()).unwrap_or_default(),
    }
}

pub(crate) fn is_never_captured(address: IpAddr, inputs: &Inputs<'_>) -> bool {
    let mut few = reserved().chain(inputs.cluster.iter().copied());
    few.any(|prefix| prefix.contains(&address)) || any_holds(inputs.protected, address)
}

pub(crate) fn candidate(
    route: &Route,
    is_ipv4: bool,
    member: Member,
    targets: &Answers,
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
        (rule.action, rule.to) = match target(route, is_ipv4, member, targets, inputs) {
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
    targets: &Answers,
    inputs: &Inputs<'_>,
) -> Result<Address, u8> {
    if route.to.is_none() || member.is_target {
        return if member.is_allowed {
            Ok(Address::default())
        } else {
            Err(action::REFUSE_NOT_ALLOWED)
        };
    }
    let mut addresses = route.targets(targets);
    addresses
        .retain(|address| address.is_ipv4() == is_ipv4 && !is_never_captured(*address, inputs));
    match addresses.iter().find(|it| route.allows((**it).into())) {
        Some(address) => Ok((*address).into()),
        None if addresses.is_empty() => Err(action::REFUSE_NO_TARGET),
        None => Err(action::REFUSE_NOT_ALLOWED),
    }
}

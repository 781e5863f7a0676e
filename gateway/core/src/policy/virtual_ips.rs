//! The routes of virtual IPs, which lead where their names do.

use std::net::IpAddr;

use byway_config::{Addressing, Host, Route, Selector};
use byway_ebpf::routing::{Rule, action};

use super::plan::{
    Candidate, Coverage, Group, Inputs, Member, Plan, candidate, intern, is_never_captured,
};

/// Returns false for one that is never captured.
pub fn add(plan: &mut Plan, virtual_ip: IpAddr, name: &str, inputs: &Inputs<'_>) -> bool {
    if is_never_captured(virtual_ip, inputs) {
        return false;
    }
    let (candidates, true_address) = group(plan, virtual_ip, name, inputs);
    let is_selective = |it: &Candidate| it.from.tells_pods_apart() || it.is_observer;
    let identify = candidates.iter().any(is_selective);
    let group = intern(&mut plan.groups, &mut plan.interned, candidates);
    let coverage = Coverage {
        group: Some(group),
        identify,
        is_of_name: true,
    };
    plan.destinations.insert(virtual_ip.into(), coverage);
    plan.true_addresses
        .extend(true_address.map(|it| (virtual_ip, it)));
    true
}

/// The name's routes, then those of its true address, then going direct to that.
fn group(
    plan: &Plan,
    virtual_ip: IpAddr,
    name: &str,
    inputs: &Inputs<'_>,
) -> (Group, Option<IpAddr>) {
    let index = inputs.index;
    let usable = |key: &str| {
        let is_usable = |address: &IpAddr| {
            address.is_ipv4() == virtual_ip.is_ipv4() && !is_never_captured(*address, inputs)
        };
        let current = inputs.names.get(key).into_iter().flat_map(|it| &it.current);
        current.copied().filter(is_usable).collect::<Vec<_>>()
    };
    let routes = index.routes_for(name);
    let keys = routes.iter().map(|route| index.routes[*route].key_of(name));
    let true_address = std::iter::once(name.to_owned())
        .chain(keys)
        .find_map(|key| usable(&key).first().copied());
    // The firewall sees only the virtual IP, so a team must not point one at any address that it likes.
    let vouches_for = |route: &Route, address: IpAddr| match route.team {
        Some(_) => route.allows(address.into()),
        None => route.address == Addressing::Virtual || route.names_exactly(name),
    };
    let is_vouched_for = |to: &IpAddr| routes.iter().any(|it| vouches_for(index.routes[*it], *to));
    let true_address = true_address.filter(is_vouched_for);

    let mut group = Group::new();
    for position in routes {
        let route = index.routes[position];
        let own = usable(&route.key_of(name));
        let allowed = own.iter().copied().find(|it| route.allows((*it).into()));
        let member = Member {
            route: position,
            is_target: false,
            is_allowed: allowed.is_some() || own.is_empty(),
        };
        let mut candidate = candidate(route, virtual_ip.is_ipv4(), member, &plan.targets, inputs);
        if route.lets_proxy_resolve() && route.to.is_none() && allowed.is_none() {
            candidate.rule.needs_proxy = 1;
        }
        group.push(leading_to(candidate, allowed, true_address));
    }
    group.extend_from_slice(true_address.map_or(&[], |address| plan.candidates(address)));
    let everyone = Selector {
        host: Host::Also,
        ..Selector::default()
    };
    group.push(Candidate {
        from: everyone,
        ports: Vec::new(),
        is_observer: false,
        may_hold: true,
        team: None,
        rule: Rule::default(),
    });
    for candidate in &mut group {
        candidate.rule.is_virtual_ip = 1;
        candidate.rule.has_true_address = true_address.is_some().into();
    }
    (group, true_address)
}

/// With no `to` of its own, a rule leads to the true address, and many names can share it.
fn leading_to(
    mut candidate: Candidate,
    address: Option<IpAddr>,
    true_address: Option<IpAddr>,
) -> Candidate {
    let rule = &candidate.rule;
    if rule.action == action::FORWARD && rule.to.is_unset() && rule.needs_proxy == 0 {
        match address {
            Some(_) if address == true_address => {}
            Some(address) => candidate.rule.to = address.into(),
            None => candidate.rule.action = action::REFUSE_NO_TARGET,
        }
    }
    candidate
}

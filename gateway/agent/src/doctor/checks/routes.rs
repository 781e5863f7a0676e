//! Whether routes and tunnels overlap the cluster's addresses, and each route has a usable exit.

use std::collections::BTreeSet;

use byway_api::{doctor::Grade, text::some_of};
use byway_config::{Destination, ExitKind, Route, Via, problem::Problem};
use byway_core::{
    codes,
    endpoints::{
        devices::Role,
        network::{KernelRoute, Link, is_link_local},
    },
};
use ipnet::IpNet;

use crate::{
    doctor::{checks::Findings, facts::Facts},
    views::policy_by_name,
};

const RENUMBER: &str = "renumber one side, or reach the far side by name with `address: virtual`";

pub fn ranges(facts: &Facts, found: &mut Findings) {
    if facts.defined.routes.is_empty() && facts.defined.exits.is_empty() {
        return found.skip("there is no route yet; give --config to try some");
    }
    let pods: BTreeSet<IpNet> = (facts.devices.pod_ranges.values().flatten().copied()).collect();
    routes_against_the_cluster(facts, &pods, found);
    exits_against_the_node(facts, &pods, found);
    exit_node(facts, found);
    virtual_ips_against_real_addresses(facts, found);
    let captured = |net: IpNet| {
        routed(facts)
            .map(|(_, cidr)| cidr)
            .filter(move |it| net.contains(it))
    };
    for problem in facts.devices.obstacles(&facts.network, captured) {
        found.add(problem, "see `ip route`");
    }
    found.otherwise_ok("routes and exits keep clear of the node's and the cluster's addresses");
}

/// byway cannot see the policies, so this is advice and never a warning.
pub fn policies(facts: &Facts, found: &mut Findings) {
    for route in &facts.defined.routes {
        let rows = facts.names.iter().filter(|row| row.route == route.id);
        let told = rows.flat_map(|row| row.addresses.iter().copied());
        if let Some(advice) = policy_by_name::advice(route, &facts.agent.setup.virtual_pools, told)
        {
            found.note(Grade::Ok, advice);
        }
    }
    found.otherwise_ok("no route hides its answers from a policy by name");
}

fn routes_against_the_cluster(facts: &Facts, pods: &BTreeSet<IpNet>, found: &mut Findings) {
    let known = || facts.defined.cluster.iter().chain(&facts.cluster_ranges);
    for (route, cidr) in routed(facts) {
        let (id, place) = (&route.id, route.place.clone());
        // The configuration's own check reports what lies in `cluster`.
        if facts.defined.cluster.iter().any(|it| it.contains(&cidr)) {
            continue;
        }
        let mut protected = facts.cluster_ranges.iter().chain(&facts.devices.protected);
        let is_exposed = |range: &&IpNet| {
            let mut spared = known()
                .copied()
                .chain(route.except.iter().filter_map(Destination::cidr));
            cidr.contains(*range) && !spared.any(|it| it.contains(*range))
        };
        if let Some(range) = protected.find(|range| range.contains(&cidr)) {
            let message = format!(
                "route `{id}`: {cidr} lies in {range}, which is the node's or the cluster's, and is \
                 never captured"
            );
            let fix = format!("correct `match`; if both sides use those addresses, {RENUMBER}");
            let problem = Problem::error(codes::MATCH_NEVER_CAPTURED, place, message);
            found.add(problem, &fix);
        } else if let Some(range) = pods.iter().find(is_exposed) {
            let message = format!(
                "route `{id}`: {cidr} takes in this node's pods at {range}, so it may capture \
                 traffic to other nodes' pods"
            );
            let fix = "list the pod, Service and node ranges under `cluster`";
            let problem = Problem::warning(codes::MATCH_COVERS_PODS, place, message);
            found.add(problem, fix);
        }
    }
}

fn exits_against_the_node(facts: &Facts, pods: &BTreeSet<IpNet>, found: &mut Findings) {
    let subnets = facts.links(Role::Uplink).flat_map(Link::usable_addresses);
    let subnets = subnets.map(|it| it.trunc());
    let local: BTreeSet<IpNet> = subnets.chain(pods.iter().copied()).collect();
    for exit in facts.links(Role::Exit) {
        // In the main table the longer prefix wins. A tunnel's own table is consulted before it.
        let clash = |route: &KernelRoute| {
            let is_taken = |range: &&IpNet| {
                range.contains(&route.prefix) || (!route.is_main && route.prefix.contains(*range))
            };
            Some((route.prefix, local.iter().find(is_taken)?))
        };
        let mut routes = specific_routes(facts).filter(|route| route.ifindex == exit.index);
        if let Some((prefix, range)) = routes.find_map(clash) {
            found.warning(
                codes::TUNNEL_ROUTE_OVERLAP,
                format!(
                    "the node routes {prefix} into {}, which overlaps {range} of its own network \
                     or pods, so that traffic can vanish in the tunnel",
                    exit.name
                ),
                &format!(
                    "stop the tunnel from adding that route (Tailscale: do not accept or advertise \
                     it; wg-quick: `Table = off`), or else {RENUMBER}"
                ),
            );
        }
    }
}

fn exit_node(facts: &Facts, found: &mut Findings) {
    let Some(device) = facts.network.tailscale_device() else {
        return;
    };
    let takes_all = |it: &KernelRoute| {
        it.ifindex == device.index
            && it.prefix.prefix_len() == 0
            && !facts.unused_routes.contains(&it.prefix)
    };
    if !facts.network.routes.iter().any(takes_all) {
        return;
    }
    let fix = "run `tailscale set --exit-node=` on the node; to give only selected pods an exit node, \
        let the chart run Tailscale and set tailscale.exitNode";
    let cause = format!(
        "Tailscale has an exit node, so the node routes everything into {}",
        device.name
    );
    if facts
        .defined
        .exits
        .values()
        .any(|it| device.is_exclusive_to(it))
    {
        let message = format!(
            "{cause}, which is exclusive: pods that no route selects are cut off, cluster DNS among them"
        );
        found.error(codes::EXIT_NODE_TAKES_ALL, message, fix);
    } else {
        let message = format!("{cause}, also for pods that no route selects");
        found.warning(codes::EXIT_NODE_TAKES_ALL, message, fix);
    }
}

fn virtual_ips_against_real_addresses(facts: &Facts, found: &mut Findings) {
    let mut routes = facts.defined.routes.iter();
    if !routes.any(Route::is_virtual) {
        return;
    }
    let real = || {
        let cluster = facts.defined.cluster.iter().chain(&facts.cluster_ranges);
        (cluster.copied()).chain(specific_routes(facts).map(|route| route.prefix))
    };
    for pool in &facts.agent.setup.virtual_pools {
        if let Some(range) = real().find(|it| it.contains(pool) || pool.contains(it)) {
            found.warning(
                codes::VIRTUAL_POOL_OVERLAP,
                format!(
                    "virtual IPs come from {pool}, which overlaps {range} of the node's \
                     routes or the cluster, so one can hide a real host"
                ),
                "give an unused range with the chart's virtualPools, or --virtual-pool",
            );
        }
    }
}

/// Leaves out default routes, also those that a VPN writes as two halves.
fn specific_routes(facts: &Facts) -> impl Iterator<Item = &KernelRoute> {
    let routes = facts.network.routes.iter();
    let routes = routes.filter(|it| it.is_main || !facts.unused_routes.contains(&it.prefix));
    routes.filter(|route| route.prefix.prefix_len() > 1 && !is_link_local(route.prefix.addr()))
}

pub fn exits(facts: &Facts, found: &mut Findings) {
    if facts.exits.is_empty() && (facts.defined.exits.is_empty() || facts.config_problems.is_none())
    {
        return found.skip("there is no exit yet; give --config to try some");
    }
    let (mut up, mut untried) = (Vec::new(), Vec::new());
    for (name, exit) in &facts.defined.exits {
        match facts.exits.get(name) {
            Some(Ok(_)) => up.push(name),
            None => untried.push(name),
            Some(Err(cause)) => {
                let fix = match exit.kind {
                    _ if !facts.agent.is_running && facts.config_problems.is_none() => {
                        "start the agent, which checks the exits anew"
                    }
                    ExitKind::Interface(_) => {
                        "bring the tunnel up with an address, and check its far end and its `probe`"
                    }
                    ExitKind::WireGuard { .. } => "check its wg-quick file, and its peer",
                    ExitKind::Gateway(_) => "run `byway doctor` on its gateways",
                    ExitKind::Proxy(_) => "check the proxy, and the exit's `credentials` and `tls`",
                };
                let message = format!("exit `{name}` is down: {}", cause.message);
                let problem = Problem::error(cause.code.clone(), exit.place.clone(), message);
                found.add(problem, cause.fix.as_deref().unwrap_or(fix));
            }
        }
    }
    let mut reported = BTreeSet::new();
    for (route, cidr) in routed(facts) {
        let is_v4 = cidr.addr().is_ipv4();
        let lacks_family = |name: &String| {
            matches!(facts.exits.get(name), Some(Ok(own))
                if !own.is_empty() && own.iter().all(|it| it.is_ipv4() != is_v4))
        };
        let is_stranded = !route.exits().is_empty() && route.exits().iter().all(lacks_family);
        if is_stranded && route.to.is_none() && reported.insert((&route.id, is_v4)) {
            let family = if is_v4 { "IPv4" } else { "IPv6" };
            let id = &route.id;
            let message = format!(
                "route `{id}` matches {cidr}, and none of its exits has an {family} address"
            );
            let problem = Problem::warning(codes::EXIT_LACKS_FAMILY, route.place.clone(), message);
            let fix = "give the exit's device one (IPv6 also needs an MTU of 1280), or take that \
                       range out of `match`";
            found.add(problem, fix);
        }
    }
    if !up.is_empty() {
        found.otherwise_ok(format!("up: {}", some_of(&up)));
    }
    if !untried.is_empty() {
        found.skip(&format!("only an agent can try {}", some_of(&untried)));
    }
}

/// The CIDRs that routes send to an exit.
fn routed(facts: &Facts) -> impl Iterator<Item = (&Route, IpNet)> {
    let routes = facts.defined.routes.iter();
    let routes = routes.filter(|route| route.via != Via::Direct);
    routes.flat_map(|route| {
        route
            .matches
            .iter()
            .filter_map(move |it| Some((route, it.cidr()?)))
    })
}

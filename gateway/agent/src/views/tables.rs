//! The node's status, and the routes, exits and names that the kernel holds.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use byway_api::{
    basis::Definitions,
    flow_log::Progress,
    relay::Stats,
    report::Report,
    views::{ExitRow, NameRow, RouteLabel, RouteRow, Status},
};
use byway_config::{Addressing, Server, ids::id_of, matching::key, problem::Problem};
use byway_core::{
    codes::{self, warning},
    endpoints::identity::Identities,
    exits::{Health, gateway},
    names::addresses_in,
};
use byway_datapath::{Inspector, net::Netlink};
use byway_io::{clock, name_log::NameLog};

use super::{Node, flows::RouteStats};

pub fn status(node: &Node) -> Result<Status> {
    let (running, in_force) = (node.state.is_agent_running(), node.pins.are_in_use()?);
    let mut report: Report = node.state.read()?;
    if !running {
        let effect = if in_force {
            "the kernel carries on with its last routes"
        } else {
            "nothing is captured"
        };
        let message = format!(
            "no agent is running with {}; {effect}",
            node.state.path().display()
        );
        report = report.blocked_by(vec![codes::error(codes::AGENT_STOPPED, message)]);
    } else if !in_force && report.blockers.is_empty() {
        let message = format!("nothing is pinned in {}", node.pins.root().display());
        let problem = codes::error(codes::PIN_DIR_MISMATCH, message);
        report = report.blocked_by(vec![
            problem.with_fix("give the --pin-dir that the agent uses"),
        ]);
    } else if report.blockers.is_empty() && Inspector::open(&node.pins)?.is_agent_frozen() {
        let message = "the agent is frozen; the kernel carries on with its last routes";
        let fix = "look for a CPU limit or a lack of memory, or restart it";
        report = report.blocked_by(vec![
            codes::error(codes::AGENT_FROZEN, message).with_fix(fix),
        ]);
    }
    if let Some(why) = node.state.read::<Progress>()?.failure {
        let problem = codes::error(
            codes::FLOW_LOG_UNWRITABLE,
            format!("flow records are being lost: {why}"),
        );
        report.problems.insert(
            0,
            problem.with_fix("make room for the log, and check its path"),
        );
    }
    let ready = report.blockers.is_empty();
    let stats: Stats = node.state.read()?;
    let mut status = Status {
        running,
        ready,
        degraded: !report.degraded_by.is_empty(),

        in_force,
        last_sync_age_seconds: report
            .last_sync_at
            .map(|at| clock::unix_seconds().saturating_sub(at)),
        report,

        relayed: if running { stats.open } else { 0 },
        max_relayed: stats.slots,
        relay_failures: stats.failures,
        door_refusals: stats.door_refusals,
        ..Status::default()
    };
    if in_force {
        let flow_stats = node.flow_stats()?;
        (status.flows, status.max_flows) = (flow_stats.open, flow_stats.max_flows);
        for (reason, count) in Inspector::open(&node.pins)?.drops()? {
            status.drops.insert(reason.name().to_owned(), count);
        }
    }
    Ok(status)
}

pub fn routes(node: &Node) -> Result<Vec<RouteRow>> {
    let mut destinations = Inspector::open(&node.pins)?.destinations()?;
    let Definitions { routes, .. } = node.state.read()?;
    let routes: BTreeMap<_, _> = routes.iter().map(|it| (id_of(&it.id), it)).collect();
    let identities: Identities = node.state.read()?;
    // Many routes may share a few selectors.
    let selectors = BTreeSet::from_iter(routes.values().map(|it| &it.from));
    let pods = BTreeMap::from_iter(selectors.into_iter().map(|it| (it, identities.count(it))));
    let row = |(route, stats): (&u64, &RouteStats)| RouteRow {
        pods: routes.get(route).map(|it| pods[&it.from]),
        label: match routes.get(route) {
            Some(&known) => known.into(),
            None => RouteLabel {
                id: format!("{route:016x}"),
                ..RouteLabel::default()
            },
        },
        destinations: destinations.remove(route).into_iter().flatten().collect(),
        flows: stats.counters.flows,
        refused: stats.counters.refused,
        volume: stats.volume,
    };
    let mut rows: Vec<RouteRow> = node.flow_stats()?.routes.iter().map(row).collect();
    rows.sort_by(|a, b| a.label.id.cmp(&b.label.id));
    Ok(rows)
}

pub async fn exits(node: &Node) -> Result<Vec<ExitRow>> {
    let kernel = Inspector::open(&node.pins)?;
    let network = Netlink::connect()?.network().await?;
    let flow_stats = node.flow_stats()?;
    let mut held = kernel.exits()?;
    held.sort_by_key(|(key, _)| *key);
    let health: Health = node.state.read()?;
    let has_relay = node.state.is_agent_running() && !kernel.is_agent_frozen();
    let mut rows = Vec::new();
    for (name, exit) in node.state.read::<Definitions>()?.exits {
        let id = id_of(&name);
        let families: Vec<_> = held.iter().filter(|(key, _)| key.exit == id).collect();
        let index = families.first().map(|(_, exit)| exit.ifindex);
        // With no agent, the map may name a device that has gone.
        let link = index.and_then(|index| network.links.get(&index));
        let is_proxy = exit.proxy().is_some();
        let problem = match link {
            _ if is_proxy && !has_relay => {
                let message = "no agent is running to relay its connections";
                Some(warning(codes::AGENT_NEEDED, message))
            }
            Some(link) if link.is_up => None,
            _ => {
                let gone = warning(codes::INTERFACE_UNUSABLE, "its interface is down or gone");
                health.why_down(&name).or(Some(gone))
            }
        };
        let facts = health.facts(&name);
        let own = families
            .iter()
            .filter(|(_, it)| !is_proxy && !it.address.is_unset());
        let own = own.map(|(key, exit)| exit.address.to_ip(key.family as u8));
        let of_gateways = facts.gateway.iter().flat_map(|it| &it.addresses).copied();
        let addresses = own
            .chain(of_gateways.filter(|_| problem.is_none()))
            .collect();
        rows.push(ExitRow {
            up: problem.is_none(),
            why_down: problem.as_ref().map(Problem::text),
            problem,
            held_down: families.iter().any(|(_, exit)| exit.is_held_down != 0),
            facts,
            forwarded: flow_stats
                .remote_by_exit
                .get(&gateway::id_of(&name))
                .copied(),
            name,
            interface: exit.device().unwrap_or_default().to_owned(),
            proxy: exit.proxy().map(ToString::to_string),
            exclusive: exit.exclusive,
            index,
            mtu: link.map(|link| link.mtu).filter(|_| !is_proxy),
            addresses,
            flows: flow_stats.open_by_exit.get(&id).copied().unwrap_or(0),
        });
    }
    Ok(rows)
}

pub fn names(node: &Node) -> Result<Vec<NameRow>> {
    let Definitions { routes, .. } = node.state.read()?;
    let names = NameLog::new(&node.state).read()?.names;
    let routes: BTreeMap<_, _> = routes.iter().map(|it| (id_of(&it.id), it)).collect();
    let mut rows = Vec::new();
    for (answered, answer) in Inspector::open(&node.pins)?.answers()? {
        let name: String = answered.name.bytes().map(char::from).collect();
        let route = routes.get(&answered.view);
        let resolver = route.and_then(|route| route.resolver.as_deref());
        let entry = |name: &str| names.get(&key(name, resolver)).cloned().unwrap_or_default();
        let own = entry(&name);
        let to = route.and_then(|route| Some((&route.to.as_ref()?.server, &route.id)));
        let targets = match to {
            None => own.current.clone(),
            Some((Server::Address(address), _)) => [*address].into(),
            Some((Server::Name(target), _)) => entry(target).current,
        };
        let history = to.and_then(|(_, route)| names.get(&key("", Some(route))));
        let retired = [&own].into_iter().chain(history);
        let origin = own.learned.map_or("config", |_| "query");
        rows.push(NameRow {
            route: route.map(|route| route.id.clone()).unwrap_or_default(),
            addresses: addresses_in(&answer),
            targets: targets.into_iter().collect(),
            retired: retired.flat_map(|it| it.retired.keys()).copied().collect(),
            expires_in_seconds: own
                .learned
                .map(|learned| learned.until.saturating_sub(clock::now().as_secs())),
            origin: origin.to_owned(),
            resolver: resolver.map(str::to_owned),
            is_virtual: route.is_some_and(|route| route.address == Addressing::Virtual),
            nodes: route.map(|route| route.nodes.clone()).unwrap_or_default(),
            name,
        });
    }
    rows.sort_by(|a, b| (&a.name, &a.route).cmp(&(&b.name, &b.route)));
    Ok(rows)
}

//! An explanation from the kernel's maps, which decide. The state directory gives the names for them.

use std::{
    error::Error,
    net::{IpAddr, SocketAddr},
};

use anyhow::{Context, Result, bail};
use byway_api::{
    basis::{Bounds, Definitions},
    events::{self, EventRow},
    explain::{Departure, Dns, ExitState, Explanation, LastFailure, Origin},
    report::{Report, Setup},
};
use byway_config::{
    Protocol, Route, Server,
    ids::id_of,
    matching::{Sender, key, split_key},
};
use byway_core::{
    codes,
    endpoints::{
        identity::Identities,
        network::{FALLBACK, Network},
    },
    exits::{Health, best_exit},
    names::{NameIndex, NameStore, addresses_in},
    policy::evaluate::{Attempt, Cause, Dialled, Outcome, Verdict, World, names_at},
};
use byway_datapath::{Inspector, has_expired, net::Netlink};
use byway_ebpf::{
    address::family,
    dns::rcode,
    flow::{delivery, holder},
    routing::{Exit, Rule, class},
};
use byway_io::{clock, name_log::NameLog};
use derive_more::Display;
use jiff::Timestamp;

use super::{Destination, Source, about, conclude, host_and_port, rank};
use crate::{
    resolver::Resolver,
    views::{Node, events::recent_refusals, policy_by_name},
};

struct Live<'a> {
    kernel: Inspector<'a>,
    definitions: Definitions,
    bounds: Bounds,
    is_agent_running: bool,
    netlink: Netlink,
    network: Network,
    node: &'a Node,
}

/// Fails with [`NotHere`] if the source is on another node.
pub async fn gather(
    node: &Node,
    source: &Source,
    destination: &Destination,
) -> Result<Explanation> {
    let netlink = Netlink::connect()?;
    let live = Live {
        kernel: Inspector::open(&node.pins)?,
        definitions: node.state.read()?,
        bounds: node.state.read()?,
        is_agent_running: node.state.is_agent_running(),
        network: netlink.network().await?,
        netlink,
        node,
    };
    live.explain(source, destination).await
}

/// One address of the source, or the node.
struct SourceAddress {
    address: Option<IpAddr>,
    sender: Sender,
    class: u32,
    /// Zero for the node.
    ifindex: u32,
}

/// The source is none of this node's pods.
#[derive(Debug, Display)]
pub struct NotHere(String);

impl Error for NotHere {}

struct Lookup {
    dns: Dns,
    /// No pod has asked for the name yet, so the kernel has no route for its addresses.
    is_forecast: bool,
}

impl Live<'_> {
    async fn explain(&self, source: &Source, destination: &Destination) -> Result<Explanation> {
        let (pod, senders) = self.addresses_of(source)?;
        let first = senders
            .first()
            .context("the pod has no verified address yet")?;
        let destination = &mut destination.clone();
        let (lookup, addresses) = match &mut destination.server {
            Server::Address(address) => (None, vec![*address]),
            Server::Name(name) => {
                let lookup;
                (*name, lookup) = self.search(name, &first.sender).await?;
                let addresses = lookup.dns.addresses.clone();
                (Some(lookup), addresses)
            }
        };
        let pair = addresses.iter().find_map(|address| {
            let fits = |it: &&SourceAddress| {
                it.address
                    .is_none_or(|own| own.is_ipv4() == address.is_ipv4())
            };
            Some((*address, senders.iter().find(fits)?))
        });
        if pair.is_none() && !addresses.is_empty() {
            bail!(
                "the source has no address of the destination's family; name the pod, or give its other address"
            );
        }
        let (address, from) = (pair.map(|it| it.0), pair.map_or(first, |it| it.1));
        let is_forecast = lookup.as_ref().is_some_and(|it| it.is_forecast);
        let held = match address.filter(|_| !is_forecast) {
            Some(address) => Some((address, self.kernel.rules(address, from.class)?)),
            None => None,
        };

        let NameStore { names, leases } = NameLog::new(&self.node.state).read()?;
        let lease = leases.iter().find(|(it, _)| Some(*it) == address);
        let behind = lease.map(|it| it.1);
        let dialled = match (&held, behind, &destination.server) {
            (Some((address, _)), Some(name), _) => {
                Dialled::VirtualIp(name, self.kernel.true_address(*address)?)
            }
            (Some((address, _)), ..) | (_, _, Server::Address(address)) => {
                Dialled::Address(*address)
            }
            (None, _, Server::Name(name)) => Dialled::Name(name, address),
        };
        let routed = names.routed();
        let names = dialled.address().map(|it| names_at(it, &routed));
        let names = names.unwrap_or_default();
        let world = World {
            routes: &self.definitions.routes,
            node_labels: Some(&self.bounds.node_labels),
            scope: &self.bounds.scope,
            never_captured: &self.bounds.never_captured,
        };
        let attempt = Attempt {
            sender: &from.sender,
            dialled,
            names: &names,
            protocol: destination.protocol,
            port: destination.port_for(&world, &from.sender, dialled, &names),
        };
        let mut evaluation = world.evaluate(&attempt);
        let rule = match &held {
            Some((_, rules)) => rules(attempt.protocol, attempt.port)?,
            None => evaluation.rule(),
        };
        // Routes that give the name other addresses, for other pods or on other nodes.
        if let (Dialled::Address(address), Some(name)) = (dialled, destination.server.name()) {
            let dialled = Dialled::Name(name, Some(address));
            let mut more = world.evaluate(&Attempt { dialled, ..attempt }).entries;
            let known = &evaluation.entries;
            more.retain(|it| known.iter().all(|known| known.route.id != it.route.id));
            evaluation.entries.extend(more);
        }

        let origin = Origin {
            pod,
            address: from.address,
            host: from.address.is_none(),
        };
        let mut it = about(origin, destination, attempt.port);
        (it.live, it.address, it.dns) = (true, address, lookup.map(|it| it.dns));
        let winner = rank(&mut it, &rule, &evaluation.entries, &attempt);
        let exit = self.choose_exit(&mut it, &rule, winner)?;
        if let Some(exit) = exit {
            let name = behind.or(destination.server.name());
            describe_path(&mut it, &exit, &rule, winner, name);
            name_gateways(&mut it, &self.node.state.read()?);
        }
        let mut outcome = Outcome::of(&rule, exit.is_some(), &evaluation.entries);
        let is_unresolved = it.dns.as_ref().is_some_and(|dns| dns.error.is_some());
        let mut obstacle = None;
        if is_unresolved && outcome.cause != Cause::UnidentifiedPod {
            if winner.is_some() || evaluation.entries.is_empty() {
                outcome = Outcome::refused(Cause::NameUnresolved);
            } else {
                obstacle = Some("cluster DNS does not resolve the name".to_owned());
            }
        } else if outcome.verdict == Verdict::Direct && outcome.cause != Cause::NeverCaptured {
            obstacle = self.dead_end(&it, &rule).await?;
        }
        let server = it.address.map(|dialled| match rule.to.is_unset() {
            true => dialled,
            false => rule.to.to_ip(family::of(dialled)),
        });
        let is_lacking =
            |(exit, server): (Exit, _)| self.network.tailnet_lacks(exit.ifindex, server);
        if outcome.verdict == Verdict::Carried && exit.zip(server).is_some_and(is_lacking) {
            outcome = Outcome::refused(Cause::NotInTailnet);
        }
        if obstacle.is_some() {
            outcome.verdict = Verdict::Refused;
        }
        let needs_flow = outcome.verdict == Verdict::Carried
            || (outcome.verdict == Verdict::Direct && rule.is_virtual_ip != 0);
        if needs_flow && let Some(cause) = self.capacity_refusal(holder(from.ifindex))? {
            outcome = Outcome::refused(cause);
        }
        if outcome.verdict == Verdict::Carried && !it.source.host && self.kernel.is_bypassed()? {
            outcome = Outcome::refused(Cause::UplinkUnhooked);
            if rule.direct_on_failure != 0 && rule.is_virtual_ip == 0 {
                outcome.verdict = Verdict::Direct;
            }
        }
        conclude(&mut it, outcome);
        if let Some(obstacle) = obstacle {
            it.summary += &format!(", and {obstacle}");
        }
        it.policy_address = match (outcome.verdict, dialled) {
            _ if it.source.host => None,
            (Verdict::Direct, Dialled::VirtualIp(_, real)) => real,
            _ => address.filter(|_| it.verdict == Verdict::Carried),
        };
        it.last_failure = self.last_failure(&it)?;
        if let Some((dns, route)) = it
            .dns
            .as_ref()
            .filter(|dns| dns.by_byway && !it.source.host)
            .zip(winner)
        {
            let pools = self.node.state.read::<Setup>()?.virtual_pools;
            it.notes.extend(policy_by_name::advice(
                route,
                &pools,
                dns.addresses.iter().copied(),
            ));
        }
        if it.dns.as_ref().is_some_and(|dns| dns.by_byway)
            && self.kernel.serves_dns(from.ifindex)?
        {
            let note = "this pod serves DNS, so byway leaves its lookups alone, and what it dials by a wildcard or a virtual IP can go direct; route it by CIDR or by exact name";
            it.notes.push(note.to_owned());
        }
        if is_forecast && !is_unresolved {
            let note = "no pod has asked for this name yet, so this is what the agent would put in the kernel";
            it.notes.push(note.to_owned());
        }
        if !self.is_agent_running {
            let note = "the agent is not running; the kernel goes by what the last one left";
            it.notes.push(note.to_owned());
        }
        Ok(it)
    }

    /// The pod's name, if it is known, and its addresses, IPv4 first.
    fn addresses_of(&self, source: &Source) -> Result<(Option<String>, Vec<SourceAddress>)> {
        let report: Report = self.node.state.read()?;
        let mut interfaces = report.interfaces.iter();
        let (pod, addresses) = match source {
            Source::Address(address) if !self.network.has_address(*address) => {
                let holder = interfaces.find(|it| it.addresses.contains(address));
                let holder = holder.ok_or_else(|| {
                    NotHere(format!(
                        "no pod on this node has the address {address}; ask on the pod's own node"
                    ))
                })?;
                (holder.pod.clone(), vec![*address])
            }
            Source::Address(_) | Source::Host => {
                let host = SourceAddress {
                    address: None,
                    sender: Sender::Host,
                    class: class::HOST,
                    ifindex: 0,
                };
                return Ok((None, vec![host]));
            }
            Source::Pod { namespace, name } => {
                let wanted = format!("{namespace}/{name}");
                let is_meant = |pod: &str| {
                    (pod.strip_prefix(&wanted))
                        .is_some_and(|rest| rest.is_empty() || rest.starts_with('-'))
                };
                // The exact name sorts before those that begin with it.
                let found = interfaces.filter(|it| it.pod.as_deref().is_some_and(is_meant));
                let holder = found
                    .min_by_key(|it| &it.pod)
                    .ok_or_else(|| NotHere(format!("no pod {wanted} is known on this node; ask on the pod's own node, or give its address, or `host` for a hostNetwork pod")))?;
                (holder.pod.clone(), holder.addresses.clone())
            }
        };
        let identities: Identities = self.node.state.read()?;
        let mut sources = self.kernel.sources()?;
        sources.retain(|(key, _)| addresses.contains(&key.ip()));
        sources.sort_by_key(|(key, _)| key.ip());
        let senders = sources.into_iter().map(|(key, source)| SourceAddress {
            address: Some(key.ip()),
            sender: identities.sender(key.ip()),
            class: source.class,
            ifindex: key.ifindex(),
        });
        Ok((pod, senders.collect()))
    }

    /// The Service that a pod would mean by `name`, if there is one, or else `name` itself.
    async fn search(&self, name: &str, sender: &Sender) -> Result<(String, Lookup)> {
        let domain = &self.bounds.scope.cluster_domain;
        let suffix = match (sender, name.matches('.').count()) {
            (Sender::KnownPod { namespace, .. }, 0) => Some(format!("{namespace}.svc.{domain}")),
            (Sender::KnownPod { .. }, 1 | 2) if name.ends_with(".svc") => Some(domain.clone()),
            (Sender::KnownPod { .. }, 1) => Some(format!("svc.{domain}")),
            _ => None,
        };
        if let Some(full) = suffix.map(|suffix| format!("{name}.{suffix}")) {
            let lookup = self.look_up(&full, sender).await?;
            if lookup.dns.error.is_none() {
                return Ok((full, lookup));
            }
        }
        Ok((name.to_owned(), self.look_up(name, sender).await?))
    }

    async fn look_up(&self, name: &str, sender: &Sender) -> Result<Lookup> {
        let mut here = self.definitions.routes.clone();
        here.retain(|route| route.nodes.matches(&self.bounds.node_labels));
        let index = NameIndex::new(&here, &self.bounds.scope);
        let view = index.view_for(name, sender);
        let viewer = view.and_then(|view| index.viewer(name, view)).flatten();
        let tunnel = index
            .default_routes()
            .into_iter()
            .find(|it| Some(id_of(&it.id)) == view);
        let mut is_forecast = false;
        let found = match view.zip(viewer) {
            None => {
                self.resolve(
                    &key(name, tunnel.and_then(|it| it.resolver.as_deref())),
                    &self.bounds.cluster_dns,
                )
                .await
            }
            Some((view, route)) => match self.kernel.answer(view, name)? {
                Some(answer) if answer.rcode == u32::from(rcode::NO_SUCH_NAME) => {
                    Err(no_such_name())
                }
                Some(answer) => some(addresses_in(&answer)),
                None if !self.is_agent_running => {
                    Err("the kernel holds no answer, and the agent is not running".to_owned())
                }
                None => {
                    is_forecast = true;
                    self.forecast(name, route).await
                }
            },
        };
        let dns = Dns {
            by_byway: viewer.is_some(),
            virtual_ip: viewer.is_some_and(Route::is_virtual),
            error: found.as_ref().err().cloned(),
            addresses: found.unwrap_or_default(),
        };
        Ok(Lookup { dns, is_forecast })
    }

    async fn forecast(&self, name: &str, route: &Route) -> Result<Vec<IpAddr>, String> {
        let resolve = async |name| {
            self.resolve(&route.key_of(name), &self.bounds.resolvers)
                .await
        };
        match route.to_server() {
            Some(Server::Address(address)) => Ok(vec![*address]),
            _ if route.lets_proxy_resolve() => Ok(Vec::new()),
            Some(Server::Name(to)) => {
                (resolve(to).await).map_err(|why| format!("`to`, {to}: {why}"))
            }
            None => resolve(name).await,
        }
    }

    /// `servers` are asked unless the key names an exit.
    async fn resolve(&self, key: &str, servers: &[SocketAddr]) -> Result<Vec<IpAddr>, String> {
        let (name, own) = (split_key(key).0, || servers.to_vec());
        let upstream = self
            .bounds
            .failed_over
            .upstream(key, &self.definitions.exits, own);
        let own_sockets = self.kernel.own_sockets().map_err(|it| format!("{it:#}"))?;
        let resolver = Resolver::new(
            upstream.with_split_dns(&self.bounds.split_dns),
            &own_sockets,
        );
        let resolution = resolver.resolve(name).await;
        let records = || resolution.iter().flatten();
        let addresses: Vec<IpAddr> = records().flat_map(|it| it.addresses.clone()).collect();
        match resolution.iter().find_map(|it| it.as_ref().err()) {
            Some(failure) if addresses.is_empty() => Err(failure.clone()),
            _ if records().all(|it| !it.exists) => Err(no_such_name()),
            _ => some(addresses),
        }
    }

    /// Lists the route's exits with their health, and returns the one that the kernel would take.
    fn choose_exit(
        &self,
        it: &mut Explanation,
        rule: &Rule,
        winner: Option<&Route>,
    ) -> Result<Option<Exit>> {
        let (held, health) = (self.kernel.exits()?, self.node.state.read::<Health>()?);
        let address = it.address.or(it.source.address);
        let wanted = address.map_or(family::V4, family::of);
        let is_up = |index| self.network.links.get(&index).is_some_and(|it| it.is_up);
        let known = self.definitions.exits.keys();
        let of_rule =
            (rule.exits.iter()).filter_map(|id| known.clone().find(|name| id_of(name) == *id));
        let names: Vec<&String> =
            winner.map_or_else(|| of_rule.collect(), |route| route.exits().iter().collect());
        let mut usable = Vec::new();
        for name in names {
            let mut families = held.iter().filter(|(key, _)| key.exit == id_of(name));
            let is_held = families.clone().next().is_some();
            let exit = families
                .find(|(key, _)| key.family == u64::from(wanted))
                .map(|it| it.1);
            let mut warnings = health.results(name).flat_map(|it| &it.warnings);
            let blocked = warnings.find(|it| it.code == codes::RELAY_BLOCKED);
            let [blocked, down] =
                [blocked.cloned(), health.why_down(name)].map(|it| Some(it?.text()));
            let why_down = match exit {
                None if is_held => {
                    (blocked.as_deref()).or(Some("it has no address of this family"))
                }
                None => down.as_deref().or(Some("the kernel does not hold it")),
                Some(exit) if !is_up(exit.ifindex) => Some("its device is down, or has gone"),
                Some(exit) if exit.delivery == delivery::RELAY => (!self.is_agent_running)
                    .then_some("a proxy needs the agent, which is not running"),
                Some(_) => (rule.needs_proxy != 0)
                    .then_some("the name has no address, so only a proxy can take it"),
            };
            usable.extend(exit.filter(|_| why_down.is_none()).map(|exit| (name, exit)));
            it.exits.push(ExitState {
                up: Some(why_down.is_none()),
                why_down: why_down.map(str::to_owned),
                ..ExitState::of(name, self.definitions.exits.get(name))
            });
        }
        let best = best_exit(usable);
        it.exit = best.map(|(name, _)| name.clone());
        Ok(best.map(|(_, exit)| exit))
    }

    /// What stops a connection that byway leaves to the node's own routing.
    async fn dead_end(&self, it: &Explanation, rule: &Rule) -> Result<Option<String>> {
        let Some(mut address) = it.address else {
            return Ok(None);
        };
        if rule.is_virtual_ip != 0 {
            address = self.kernel.true_address(address)?.unwrap_or(address);
        }
        let index = self.netlink.way_out(address).await?;
        let link = index.and_then(|index| self.network.links.get(&index));
        let Some(link) = link.filter(|link| link.name != FALLBACK) else {
            return Ok(Some(format!(
                "the node has no route of its own to {address}"
            )));
        };
        let mut exits = self.definitions.exits.iter();
        let barred = exits.find(|(_, exit)| link.is_exclusive_to(exit));
        Ok(barred.filter(|_| !it.source.host).map(|(name, _)| {
            format!("the node's own routing leads into exit {name}, which is exclusive")
        }))
    }

    /// What the maps cannot foretell: the firewall's verdict, and a proxy's.
    fn last_failure(&self, it: &Explanation) -> Result<Option<LastFailure>> {
        if it.verdict != Verdict::Carried && it.policy_address.is_none() {
            return Ok(None);
        }
        let is_alike = |row: &EventRow| {
            let is_same_port = row.protocol == Protocol::Ping || row.destination.port() == it.port;
            let is_same_connection = Some(row.source.ip()) == it.source.address
                && Some(row.destination.ip()) == it.policy_address.or(it.address)
                && is_same_port;
            // A proxy cannot tell the pods apart.
            let is_same_request = row.verdict == events::Verdict::Failed
                && Some(&row.exit) == it.exit.as_ref()
                && Some(row.receiver()) == it.server;
            Some(row.protocol) == it.protocol && (is_same_connection || is_same_request)
        };
        let last = recent_refusals(self.node)?.into_iter().find(is_alike);
        Ok(last.map(|row| LastFailure {
            age_seconds: Timestamp::now().duration_since(row.time).as_secs().max(0),
            reason: row.reason,
            message: row.message,
        }))
    }

    /// Why the flow table would refuse the sender. A new flow frees the expired ones that it meets,
    /// so those do not count.
    fn capacity_refusal(&self, holder: u32) -> Result<Option<Cause>> {
        let flows = self.kernel.flows()?;
        let (mut header, mut held) = (flows.header()?, self.kernel.flow_count(holder)?);
        if !header.has_share_for(held) {
            let now = clock::now();
            flows.for_each(|_, flow| {
                if has_expired(flow, now) {
                    header.taken = header.taken.saturating_sub(1);
                    held = held.saturating_sub((flow.holder == holder).into());
                }
            })?;
        }
        Ok(if header.taken >= header.max_flows.into() {
            Some(Cause::TableFull)
        } else {
            (!header.has_share_for(held)).then_some(Cause::ShareUsed)
        })
    }
}

fn no_such_name() -> String {
    "DNS has no such name; check its spelling, or give the route a `to`".to_owned()
}

fn some(addresses: Vec<IpAddr>) -> Result<Vec<IpAddr>, String> {
    if addresses.is_empty() {
        return Err("it has no address of a family that the exit carries".to_owned());
    }
    Ok(addresses)
}

fn name_gateways(it: &mut Explanation, health: &Health) {
    let Some(facts) = it.exit.as_ref().and_then(|exit| health.facts(exit).gateway) else {
        return;
    };
    let of_family = facts
        .addresses
        .iter()
        .filter(|own| it.address.is_none_or(|to| to.is_ipv4() == own.is_ipv4()));
    let departure = |&address| {
        Some(Departure {
            node: facts.gateway_of(address)?.to_owned(),
            address,
        })
    };
    it.gateways = of_family.filter_map(departure).collect();
    it.source_address = it
        .gateways
        .first()
        .filter(|_| it.gateways.len() == 1)
        .map(|it| it.address);
}

fn describe_path(
    it: &mut Explanation,
    exit: &Exit,
    rule: &Rule,
    winner: Option<&Route>,
    name: Option<&str>,
) {
    let is_proxied = exit.delivery == delivery::RELAY;
    let family = it.address.map(family::of);
    let to = family
        .filter(|_| !rule.to.is_unset())
        .map(|family| rule.to.to_ip(family));
    let by_route = winner.and_then(|route| {
        let name = name.filter(|name| route.matches.iter().any(|it| it.covers(name)));
        let server = match &route.to {
            Some(to) => to.server.clone(),
            None => Server::Name(name?.to_owned()),
        };
        (is_proxied && route.lets_proxy_resolve()).then_some(server)
    });
    let server = by_route.or(to.or(it.address).map(Server::Address));
    let port = Some(rule.to_port)
        .filter(|port| *port != 0 && it.port != 0)
        .unwrap_or(it.port);
    it.server = server.map(|server| host_and_port(server, Some(port)));
    it.source_address = family
        .filter(|_| !is_proxied)
        .map(|family| exit.address.to_ip(family));
}

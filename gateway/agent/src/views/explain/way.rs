//! The way out of the node: an exit, or the node's own routing.

use anyhow::Result;
use byway_config::{Protocol, Route, Server, ids::id_of};
use byway_core::{
    endpoints::network::FALLBACK,
    exits::Health,
    policy::evaluate::{Cause, Verdict, best_exit},
};
use byway_datapath::has_expired;
use byway_ebpf::{
    address::family,
    flow::delivery,
    routing::{Exit, Rule},
};
use byway_io::clock;
use byway_proxy::Input;
use jiff::Timestamp;

use super::{ExitState, Explanation, LastFailure, live::Live, question::host_and_port};
use crate::views::events;

impl Live<'_> {
    /// Lists the route's exits with their health, and returns the one that the kernel would take.
    pub(super) fn choose_exit(
        &self,
        it: &mut Explanation,
        rule: &Rule,
        winner: Option<&Route>,
    ) -> Result<Option<Exit>> {
        let (held, health) = (self.kernel.exits()?, self.node.state.read::<Health>()?);
        let wanted = it
            .address
            .or(it.source.address)
            .map_or(family::V4, family::of);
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
            let why_down = match exit {
                None if is_held => (health.results(name).flat_map(|it| &it.warnings))
                    .map(String::as_str)
                    .find(|warning| warning.starts_with(Input::BLOCKAGE))
                    .or(Some("it has no address of this family")),
                None => health
                    .why_down(name)
                    .or(Some("the kernel does not hold it")),
                Some(exit)
                    if !self
                        .network
                        .links
                        .get(&exit.ifindex)
                        .is_some_and(|link| link.is_up) =>
                {
                    Some("its device is down, or has gone")
                }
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
    pub(super) async fn dead_end(&self, it: &Explanation, rule: &Rule) -> Result<Option<String>> {
        let Some(mut address) = it.address else {
            return Ok(None);
        };
        if rule.is_virtual_ip != 0 {
            address = rule.true_address.to_ip(family::of(address));
        }
        let index = self.netlink.way_out(address).await?;
        let link = index.and_then(|index| self.network.links.get(&index));
        let Some(link) = link.filter(|link| link.name != FALLBACK) else {
            return Ok(Some(format!(
                "the node has no route of its own to {address}"
            )));
        };
        let mut exits = self.definitions.exits.iter();
        let barred = exits
            .find(|(_, exit)| exit.exclusive && exit.device().is_some_and(|it| link.is_named(it)));
        Ok(barred.filter(|_| !it.source.host).map(|(name, _)| {
            format!("the node's own routing leads into exit {name}, which is exclusive")
        }))
    }

    /// What the maps cannot foretell: the firewall's verdict, and a proxy's.
    pub(super) fn last_failure(&self, it: &Explanation) -> Result<Option<LastFailure>> {
        if it.verdict != Verdict::Carried && it.policy_address.is_none() {
            return Ok(None);
        }
        let is_alike = |row: &events::Row| {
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
        let last = events::recent_refusals(self.node)?
            .into_iter()
            .find(is_alike);
        Ok(last.map(|row| LastFailure {
            age_seconds: Timestamp::now().duration_since(row.time).as_secs().max(0),
            reason: row.reason,
            message: row.message,
        }))
    }

    /// Why the flow table would refuse the sender. A new flow frees the expired ones that it meets,
    /// so those do not count.
    pub(super) fn want_of_room(&self, holder: u32) -> Result<Option<Cause>> {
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

pub fn describe_way(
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

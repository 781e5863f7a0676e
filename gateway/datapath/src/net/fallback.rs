//! The fallback device: a way to an uplink hook for first packets that would reach none.
//!
//! A flow's first packet must pass the firewall, and the stack refuses it before that if it has no
//! route. So on a node with no default route, routed prefixes lead to a veth of byway's own, in a
//! table that is consulted last. Another table leads there what Tailscale's firewall would drop;
//! see [`cgnat`].

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::{Context, Result};
use byway_core::{
    endpoints::network::{FALLBACK_PAIR, Link, Network, RouteTarget},
    exits::tailscale::cgnat,
    reconcile::FallbackPrefixes,
};
use ipnet::IpNet;
use rtnetlink::{
    RouteMessageBuilder,
    packet_core::{NLM_F_CREATE, NLM_F_REPLACE},
    packet_route::{
        AddressFamily, RouteNetlinkMessage as Message,
        route::{RouteAttribute, RouteMessage, RouteMetric, RouteType},
    },
};

use super::{
    NO_IPV6, Netlink,
    ip_rules::{Action, IpRule},
    routes::Route,
    unless,
};

pub(super) const TABLE: u32 = 0xb7b7;
/// After `main` and `default`, at 32766 and 32767.
const RULE_PRIORITY: u32 = 47031;

pub(super) const CGNAT_TABLE: u32 = 0xb7b8;
/// Of the rule that leads to tailscaled's routes. Those for its own packets end at 5250.
const TAILSCALE_PRIORITY: u32 = 5270;
const CGNAT_EXEMPTION_PRIORITY: u32 = 5260;
const CGNAT_PRIORITY: u32 = 5261;

pub(super) const TABLES: [u32; 2] = [TABLE, CGNAT_TABLE];
pub(super) const PRIORITIES: [u32; 3] = [RULE_PRIORITY, CGNAT_EXEMPTION_PRIORITY, CGNAT_PRIORITY];

pub struct Fallback<'a>(pub &'a Netlink);

impl Fallback<'_> {
    pub async fn route(&self, network: &Network, prefixes: &FallbackPrefixes) -> Result<()> {
        let (unroutable, diverted) = (&prefixes.unroutable, &prefixes.diverted);
        let pair = network.own_pair(FALLBACK_PAIR);
        let [device, _] = pair.context("the fallback device has gone")?;
        self.0.bring_up(network, FALLBACK_PAIR).await?;
        let tailscale = network.tailscale_device().filter(|_| !diverted.is_empty());
        let present = if prefixes.are_additions {
            BTreeSet::new()
        } else {
            self.0.routes(None).await?
        };
        let to_device = |prefix: &IpNet| (*prefix, RouteTarget::Device(device.index));
        let routes = unroutable.iter().map(to_device).collect();
        self.set_table(TABLE, &routes, None, &present).await?;
        let mut routes: BTreeMap<_, _> = diverted.iter().map(to_device).collect();
        let holes = network.tailscale_routes.iter();
        routes.extend(holes.filter(|(_, to)| **to == RouteTarget::Throw && tailscale.is_some()));
        // Replies to the tailnet's own connections go on into its device, and must fit that.
        let mtu = tailscale.map(|link| link.mtu);
        self.set_table(CGNAT_TABLE, &routes, mtu, &present).await?;

        if prefixes.are_additions {
            return Ok(());
        }

        let mut rules = tailscale.map(cgnat_rules).unwrap_or_default();
        for (family, is_ipv4) in [(AddressFamily::Inet, true), (AddressFamily::Inet6, false)] {
            if unroutable.iter().any(|it| it.addr().is_ipv4() == is_ipv4) {
                rules.push(IpRule::new(family, RULE_PRIORITY, Action::Lookup(TABLE)));
            }
        }
        self.set_rules(&rules).await
    }

    pub async fn remove(&self, network: &Network) -> Result<()> {
        self.set_rules(&[]).await?;
        self.0.remove_pair(network, FALLBACK_PAIR).await?;
        // The other routes have gone with the device.
        let present = self.0.routes(None).await?;
        self.set_table(CGNAT_TABLE, &BTreeMap::new(), None, &present)
            .await
    }

    async fn set_table(
        &self,
        table: u32,
        wanted: &BTreeMap<IpNet, RouteTarget>,
        mtu: Option<u32>,
        present: &BTreeSet<Route>,
    ) -> Result<()> {
        let mut stale = BTreeMap::new();
        for route in present.iter().filter(|it| it.table == table) {
            stale.extend(route.target().map(|to| (route.prefix, (to, route.mtu))));
        }
        for (&prefix, &target) in wanted {
            if stale.remove(&prefix) == Some((target, mtu)) {
                continue;
            }
            let mut route = route_message(table, prefix, target)?;
            let metrics = mtu.map(|mtu| RouteAttribute::Metrics(vec![RouteMetric::Mtu(mtu)]));
            route.attributes.extend(metrics);
            let added = self
                .0
                .change(Message::NewRoute(route), NLM_F_CREATE | NLM_F_REPLACE);
            // With IPv6 turned off, no packet needs the route.
            unless(&NO_IPV6, added.await)
                .with_context(|| format!("cannot route {prefix} to {}", FALLBACK_PAIR.near))?;
        }
        for (prefix, (target, _)) in stale {
            let route = route_message(table, prefix, target)?;
            let deleted = self.0.delete(Message::DelRoute(route)).await;
            deleted
                .with_context(|| format!("cannot remove {prefix} from routing table {table}"))?;
        }
        Ok(())
    }

    async fn set_rules(&self, wanted: &[IpRule]) -> Result<()> {
        let is_ours = |rule: &IpRule| match rule.action {
            Action::Lookup(table) => TABLES.contains(&table),
            Action::Goto(_) => {
                (rule.priority, rule.from) == (CGNAT_EXEMPTION_PRIORITY, Some(cgnat::RANGE))
            }
        };
        // IPv6's rule is the last, and a kernel that has no IPv6 does not need it.
        let changed = self.0.set_ip_rules(wanted, is_ours).await;
        unless(&[libc::EAFNOSUPPORT, libc::EOPNOTSUPP], changed)
            .with_context(|| format!("cannot change the ip rules for {}", FALLBACK_PAIR.near))
    }
}

/// The node's own packets and the tailnet's have such addresses too, and Tailscale lets those pass.
fn cgnat_rules(tailscale: &Link) -> Vec<IpRule> {
    let rule = |priority, action| IpRule {
        from: Some(cgnat::RANGE),
        ..IpRule::new(AddressFamily::Inet, priority, action)
    };
    let exemption = |iif: &str| IpRule {
        iif: Some(iif.to_owned()),
        ..rule(CGNAT_EXEMPTION_PRIORITY, Action::Goto(TAILSCALE_PRIORITY))
    };
    vec![
        exemption("lo"),
        exemption(&tailscale.name),
        rule(CGNAT_PRIORITY, Action::Lookup(CGNAT_TABLE)),
    ]
}

fn route_message(table: u32, prefix: IpNet, target: RouteTarget) -> Result<RouteMessage> {
    let route = RouteMessageBuilder::<IpAddr>::new()
        .destination_prefix(prefix.addr(), prefix.prefix_len())?
        .table_id(table);
    Ok(match target {
        RouteTarget::Device(ifindex) => route.output_interface(ifindex).build(),
        RouteTarget::Throw => route.kind(RouteType::Throw).build(),
    })
}

//! A way to an uplink hook on a node that has no default route.
//!
//! A flow's first packet must pass the firewall, and the stack refuses it before that if it has no
//! route. So routed prefixes lead to a veth of byway's own, in a table that is consulted last.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Context, Result};
use byway_core::network::{LAST_RESORT_PAIR, Link, Network};
use ipnet::IpNet;
use rtnetlink::{
    RouteMessageBuilder,
    packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE},
    packet_route::{
        AddressFamily, RouteNetlinkMessage as Message,
        route::RouteMessage,
        rule::{RuleAction, RuleAttribute, RuleMessage},
    },
};

use super::{
    NO_IPV6, Netlink,
    snapshot::{routes_of, table_of},
    unless,
};

pub(super) const TABLE: u32 = 0xb7b7;
/// After `main` and `default`, at 32766 and 32767.
const RULE_PRIORITY: u32 = 47031;

pub struct LastResort<'a>(pub &'a Netlink);

impl LastResort<'_> {
    pub async fn route(
        &self,
        network: &Network,
        device: &Link,
        prefixes: &BTreeSet<IpNet>,
    ) -> Result<()> {
        self.0.bring_up(network, LAST_RESORT_PAIR).await?;
        let ours = self
            .0
            .routes()
            .await?
            .into_iter()
            .filter(|message| table_of(message) == TABLE);
        let present: BTreeSet<IpNet> = ours
            .flat_map(|message| routes_of(&message))
            .map(|route| route.prefix)
            .collect();
        for prefix in prefixes.difference(&present) {
            let added = self
                .0
                .change(
                    Message::NewRoute(route_message(*prefix, device.index)?),
                    NLM_F_CREATE | NLM_F_REPLACE,
                )
                .await;
            // With IPv6 turned off, no packet needs the route.
            unless(&NO_IPV6, added)
                .with_context(|| format!("cannot route {prefix} to {}", LAST_RESORT_PAIR.near))?;
        }
        for prefix in present.difference(prefixes) {
            unless(
                &[libc::ESRCH],
                self.0
                    .change(Message::DelRoute(route_message(*prefix, device.index)?), 0)
                    .await,
            )?;
        }
        for (family, is_ipv4) in [(AddressFamily::Inet, true), (AddressFamily::Inet6, false)] {
            self.set_rule(
                family,
                prefixes
                    .iter()
                    .any(|prefix| prefix.addr().is_ipv4() == is_ipv4),
            )
            .await?;
        }
        Ok(())
    }

    /// The routes go with the device.
    pub async fn remove(&self, network: &Network) -> Result<()> {
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            self.set_rule(family, false).await?;
        }
        self.0.remove_pair(network, LAST_RESORT_PAIR).await
    }

    async fn set_rule(&self, family: AddressFamily, is_wanted: bool) -> Result<()> {
        let mut rule = RuleMessage::default();
        rule.header.family = family;
        rule.header.action = RuleAction::ToTable;
        rule.attributes = vec![
            RuleAttribute::Priority(RULE_PRIORITY),
            RuleAttribute::Table(TABLE),
        ];
        let changed = if is_wanted {
            self.0
                .change(Message::NewRule(rule), NLM_F_CREATE | NLM_F_EXCL)
                .await
        } else {
            self.0.change(Message::DelRule(rule), 0).await
        };
        let needless = [
            libc::EEXIST,
            libc::ENOENT,
            libc::EAFNOSUPPORT,
            libc::EOPNOTSUPP,
        ];
        unless(&needless, changed).with_context(|| format!("cannot change ip rule {RULE_PRIORITY}"))
    }
}

fn route_message(prefix: IpNet, ifindex: u32) -> Result<RouteMessage> {
    let route = RouteMessageBuilder::<IpAddr>::new()
        .destination_prefix(prefix.addr(), prefix.prefix_len())?;
    Ok(route.output_interface(ifindex).table_id(TABLE).build())
}

//! The links of `wireguard:` exits, which add nothing to the node's own routing.
//!
//! A socket that is bound to a device needs no route in IPv4. In IPv6 it does, so each link has one
//! in a table that only such sockets consult.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, Ipv6Addr},
};

use anyhow::{Context, Result, bail, ensure};
use byway_core::wireguard::is_device_name;
use rtnetlink::{
    LinkUnspec, LinkWireguard, RouteMessageBuilder,
    packet_core::{NLM_F_CREATE, NLM_F_EXCL},
    packet_route::{
        AddressFamily, RouteNetlinkMessage as Message,
        address::{AddressAttribute, AddressFlags, AddressMessage},
        link::{InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkMessage},
        rule::{RuleAction, RuleAttribute, RuleMessage},
    },
};

use super::{NO_IPV6, Netlink, unless};

pub(super) const TABLE: u32 = 0xb7b9;
/// Before `main`, whose unreachable routes would end the search.
const RULE_PRIORITY: u32 = 32_747;

#[derive(Default)]
pub struct WireGuardLink {
    pub index: u32,
    /// Packets for which it had no peer.
    pub unsendable: u64,
    name: String,
    is_wireguard: bool,
    is_up: bool,
    mtu: u32,
}

pub struct WireGuardLinks(pub Netlink);

impl WireGuardLinks {
    pub async fn find(&self, name: &str) -> Result<Option<WireGuardLink>> {
        let request = Message::GetLink(LinkUnspec::new_with_name(name).build());
        let link = match self.0.request(request, 0).await {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => return Ok(None),
            found => links_of(found.with_context(|| format!("cannot read {name}"))?).next(),
        };
        ensure!(
            link.as_ref().is_none_or(|link| link.is_wireguard),
            "{name} exists, and is not a device of the kernel's WireGuard; remove it, or rename the exit"
        );
        Ok(link)
    }

    pub async fn add(&self, name: &str) -> Result<WireGuardLink> {
        let mut message = LinkWireguard::new(name).build();
        // It comes up once it has its addresses.
        message.header.flags.remove(LinkFlags::Up);
        match self.create(Message::NewLink(message)).await {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => bail!(
                "this kernel has no WireGuard; load the `wireguard` module, or run wireguard-go on the node and name its device with `interface:`"
            ),
            added => added.with_context(|| format!("cannot make {name}"))?,
        }
        let link = self.find(name).await?;
        link.with_context(|| format!("{name} was removed as soon as it was made"))
    }

    /// Brings the link up with just these addresses. Returns those that the node has IPv6 turned off for.
    pub async fn fit(
        &self,
        link: &WireGuardLink,
        addresses: &[IpAddr],
        mtu: u32,
    ) -> Result<Vec<IpAddr>> {
        let name = &link.name;
        if link.mtu != mtu {
            let resized = LinkUnspec::new_with_index(link.index).mtu(mtu).build();
            let resized = self.0.change(Message::SetLink(resized), 0).await;
            resized.with_context(|| format!("cannot set the MTU of {name}"))?;
        }
        let refused = self.set_addresses(link.index, addresses).await;
        let refused = refused.with_context(|| format!("cannot give {name} its `Address`"))?;
        if !link.is_up {
            let up = LinkUnspec::new_with_index(link.index).up().build();
            match self.0.change(Message::SetLink(up), 0).await {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                    bail!(
                        "its `ListenPort` is in use on this node; choose another, or remove the line"
                    )
                }
                done => done.with_context(|| format!("cannot bring {name} up"))?,
            }
        }
        if refused.is_empty() && addresses.iter().any(IpAddr::is_ipv6) {
            let route = RouteMessageBuilder::<Ipv6Addr>::new()
                .output_interface(link.index)
                .priority(link.index)
                .table_id(TABLE);
            for message in [
                Message::NewRoute(route.build()),
                Message::NewRule(rule_for(name)),
            ] {
                unless(&NO_IPV6, self.create(message).await)
                    .with_context(|| format!("cannot route the agent's own IPv6 into {name}"))?;
            }
        }
        Ok(refused)
    }

    pub async fn remove(&self, link: &WireGuardLink) -> Result<()> {
        self.0.remove_link(link.index, &link.name).await
    }

    /// Removes every other link and rule of byway's, and returns whether there was a link.
    pub async fn keep_only(&self, names: &BTreeSet<String>) -> Result<bool> {
        let is_stray = |name: &String| is_device_name(name) && !names.contains(name);
        let links = self.0.dump(Message::GetLink(LinkMessage::default())).await;
        let links = links_of(links.context("cannot list the interfaces")?);
        let strays: Vec<_> = links
            .filter(|it| it.is_wireguard && is_stray(&it.name))
            .collect();
        for link in &strays {
            self.remove(link).await?;
        }
        let mut request = RuleMessage::default();
        request.header.family = AddressFamily::Inet6;
        // A kernel that cannot list such rules has none.
        let rules = self.0.dump(Message::GetRule(request)).await;
        for name in rules
            .into_iter()
            .flatten()
            .filter_map(link_of_rule)
            .filter(is_stray)
        {
            let removed = self.0.change(Message::DelRule(rule_for(&name)), 0).await;
            unless(&[libc::ENOENT], removed)
                .with_context(|| format!("cannot remove ip rule {RULE_PRIORITY}"))?;
        }
        Ok(!strays.is_empty())
    }

    async fn set_addresses(&self, ifindex: u32, wanted: &[IpAddr]) -> Result<Vec<IpAddr>> {
        let mut request = AddressMessage::default();
        request.header.index = ifindex;
        let mut present = self.0.addresses(request).await?;
        present.retain(|(index, _)| *index == ifindex);
        let present: Vec<_> = present.iter().map(|(_, address)| address.net).collect();
        let mut refused = Vec::new();
        for address in wanted
            .iter()
            .filter(|it| present.iter().all(|net| net.addr() != **it))
        {
            let message = address_message(ifindex, (*address).into());
            let is_for_lack_of_ipv6 = |error: &io::Error| {
                address.is_ipv6() && NO_IPV6.contains(&error.raw_os_error().unwrap_or_default())
            };
            match self.create(Message::NewAddress(message)).await {
                Err(error) if is_for_lack_of_ipv6(&error) => refused.push(*address),
                added => added?,
            }
        }
        for net in present
            .into_iter()
            .filter(|net| !wanted.contains(&net.addr()))
        {
            let removal = Message::DelAddress(address_message(ifindex, net));
            unless(&[libc::EADDRNOTAVAIL], self.0.change(removal, 0).await)?;
        }
        Ok(refused)
    }

    async fn create(&self, message: Message) -> io::Result<()> {
        let created = self.0.change(message, NLM_F_CREATE | NLM_F_EXCL).await;
        unless(&[libc::EEXIST], created)
    }
}

fn links_of(messages: Vec<Message>) -> impl Iterator<Item = WireGuardLink> {
    messages.into_iter().filter_map(|message| {
        let Message::NewLink(message) = message else {
            return None;
        };
        let mut link = WireGuardLink {
            index: message.header.index,
            is_up: message.header.flags.contains(LinkFlags::Up),
            ..WireGuardLink::default()
        };
        for attribute in message.attributes {
            match attribute {
                LinkAttribute::IfName(name) => link.name = name,
                LinkAttribute::Mtu(mtu) => link.mtu = mtu,
                LinkAttribute::Stats64(stats) => link.unsendable = stats.tx_errors,
                LinkAttribute::LinkInfo(details) => {
                    link.is_wireguard = details.contains(&LinkInfo::Kind(InfoKind::Wireguard));
                }
                _ => {}
            }
        }
        Some(link)
    })
}

fn address_message(ifindex: u32, net: ipnet::IpNet) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.index = ifindex;
    message.header.prefix_len = net.prefix_len();
    message.header.family = match net.addr() {
        IpAddr::V4(_) => AddressFamily::Inet,
        IpAddr::V6(_) => AddressFamily::Inet6,
    };
    message.attributes = vec![
        AddressAttribute::Local(net.addr()),
        AddressAttribute::Flags(AddressFlags::Noprefixroute | AddressFlags::Nodad),
    ];
    message
}

fn rule_for(name: &str) -> RuleMessage {
    let mut rule = RuleMessage::default();
    rule.header.family = AddressFamily::Inet6;
    rule.header.action = RuleAction::ToTable;
    rule.attributes = vec![
        RuleAttribute::Priority(RULE_PRIORITY),
        RuleAttribute::Oifname(name.to_owned()),
        RuleAttribute::Table(TABLE),
    ];
    rule
}

fn link_of_rule(message: Message) -> Option<String> {
    let Message::NewRule(rule) = message else {
        return None;
    };
    let is_ours = rule.attributes.contains(&RuleAttribute::Table(TABLE));
    rule.attributes.into_iter().find_map(|it| match it {
        RuleAttribute::Oifname(name) if is_ours => Some(name),
        _ => None,
    })
}

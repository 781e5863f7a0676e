//! The links of `wireguard:` exits, which add nothing to the node's own routing.
//!
//! A link does not get the tunnel's `Address`. That may also be a pod's or a neighbour's, and Calico
//! and Cilium would take a link that has one for the node's own. An ip rule makes the address local
//! for what arrives by the link, and is also where the rest of byway reads it.
//!
//! A socket that is bound to a device needs no route in IPv4. In IPv6 it does, so each link has one
//! in a table that only such sockets consult.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use anyhow::{Context, Result, bail, ensure};
use byway_config::diagnostic;
use byway_core::exits::wireguard::is_device_name;
use ipnet::IpNet;
use rtnetlink::{
    LinkUnspec, LinkWireguard, RouteMessageBuilder,
    packet_route::{
        AddressFamily, RouteNetlinkMessage as Message,
        address::{AddressAttribute, AddressMessage, AddressScope},
        link::{InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkMessage},
        route::{RouteScope, RouteType},
    },
};

use super::{
    NO_IPV6, Netlink, exit_socket,
    ip_rules::{Action, IpRule},
    is_among,
};

pub(super) const TABLE: u32 = 0xb7b9;
/// Before `main`, whose unreachable routes would end the search.
const RULE_PRIORITY: u32 = 32_747;
/// Every address is local in this one.
const LOCAL_TABLE: u32 = 0xb7ba;
/// Before those of CNIs, which would lead to a pod that has the same address.
const LOCAL_RULE_PRIORITY: u32 = 7;
/// Reverse-path filtering refuses everything at a device that has no IPv4 address.
pub(super) const PLACEHOLDER: IpAddr = IpAddr::V4(Ipv4Addr::new(127, 183, 185, 1));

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
            diagnostic!(WIREGUARD_DEVICE_FAILED: "{name} exists, and is not a device of the kernel's WireGuard"; "remove it, or rename the exit")
        );
        Ok(link)
    }

    pub async fn add(&self, name: &str) -> Result<WireGuardLink> {
        let mut message = LinkWireguard::new(name).build();
        // It comes up once it has its settings.
        message.header.flags.remove(LinkFlags::Up);
        match self.0.create(Message::NewLink(message)).await {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                bail!(
                    diagnostic!(WIREGUARD_DEVICE_FAILED: "this kernel has no WireGuard"; "load the `wireguard` module, or run wireguard-go on the node and name its device with `interface:`")
                )
            }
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
        if !link.is_up {
            let up = LinkUnspec::new_with_index(link.index).up().build();
            match self.0.change(Message::SetLink(up), 0).await {
                Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                    bail!(
                        diagnostic!(WIREGUARD_DEVICE_FAILED: "its `ListenPort` is in use on this node"; "choose another, or remove the line")
                    )
                }
                done => done.with_context(|| format!("cannot bring {name} up"))?,
            }
        }
        let refused = self.set_addresses(link, addresses).await;
        refused.with_context(|| format!("cannot give {name} its `Address`"))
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
        let is_strays = |rule: &IpRule| link_of_rule(rule).is_some_and(is_stray);
        let removed = self.0.set_ip_rules(&[], is_strays).await;
        removed.context("cannot remove the ip rules of a former exit")?;
        Ok(!strays.is_empty())
    }

    async fn set_addresses(&self, link: &WireGuardLink, wanted: &[IpAddr]) -> Result<Vec<IpAddr>> {
        let mut request = AddressMessage::default();
        request.header.index = link.index;
        let mut present = self.0.addresses(request).await?;
        present.retain(|(index, _)| *index == link.index);
        let (placeholder, others): (Vec<_>, Vec<_>) = (present.into_iter())
            .map(|(_, address)| address.net)
            .partition(|net| net.addr() == PLACEHOLDER);
        if placeholder.is_empty() {
            self.0.add_placeholder(link.index).await?;
        }
        let (mut taken, mut refused, mut rules) = (Vec::new(), Vec::new(), Vec::new());
        for &address in wanted {
            match self.add_routes(link.index, address).await {
                Err(error) if address.is_ipv6() && is_among(&NO_IPV6, &error) => {
                    refused.push(address)
                }
                added => {
                    added?;
                    taken.push(address);
                    rules.extend(rules_for(&link.name, address));
                }
            }
        }
        let is_its = |rule: &IpRule| link_of_rule(rule) == Some(&link.name);
        self.0.set_ip_rules(&rules, is_its).await?;
        exit_socket::remember_sources(&link.name, taken);
        // Last, so that an exit is never without its address.
        for net in others {
            let removal = Message::DelAddress(address_message(link.index, net));
            self.0.delete(removal).await?;
        }
        Ok(refused)
    }

    /// Those that [`rules_for`] lead to. Each link has its own, which go with it.
    async fn add_routes(&self, ifindex: u32, address: IpAddr) -> io::Result<()> {
        let mut local = RouteMessageBuilder::<IpAddr>::new()
            .output_interface(ifindex)
            .priority(ifindex)
            .table_id(LOCAL_TABLE)
            .kind(RouteType::Local)
            .scope(RouteScope::Host)
            .build();
        local.header.address_family = family_of(address);
        self.0.create(Message::NewRoute(local)).await?;
        if address.is_ipv4() {
            return Ok(());
        }
        self.0.add_way_in(ifindex).await
    }
}

impl Netlink {
    pub(super) async fn add_placeholder(&self, ifindex: u32) -> io::Result<()> {
        let mut message = address_message(ifindex, PLACEHOLDER.into());
        message.header.scope = AddressScope::Host;
        self.create(Message::NewAddress(message)).await
    }

    /// The IPv6 route that [`way_in_rule`] leads to.
    pub(super) async fn add_way_in(&self, ifindex: u32) -> io::Result<()> {
        let way_in = RouteMessageBuilder::<Ipv6Addr>::new()
            .output_interface(ifindex)
            .priority(ifindex)
            .table_id(TABLE);
        self.create(Message::NewRoute(way_in.build())).await
    }

    /// By the name of the link.
    pub(super) async fn tunnel_addresses(&self) -> io::Result<BTreeMap<String, Vec<IpAddr>>> {
        let is_local = |rule: &IpRule| rule.action == Action::Lookup(LOCAL_TABLE);
        let mut found = BTreeMap::<_, Vec<_>>::new();
        for rule in self.ip_rules(is_local).await? {
            if let (Some(name), Some(address)) = (rule.iif, rule.to) {
                found.entry(name).or_default().push(address.addr());
            }
        }
        Ok(found)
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

fn family_of(address: IpAddr) -> AddressFamily {
    match address {
        IpAddr::V4(_) => AddressFamily::Inet,
        IpAddr::V6(_) => AddressFamily::Inet6,
    }
}

pub(super) fn address_message(ifindex: u32, net: IpNet) -> AddressMessage {
    let mut message = AddressMessage::default();
    message.header.index = ifindex;
    message.header.prefix_len = net.prefix_len();
    message.header.family = family_of(net.addr());
    message.attributes = vec![AddressAttribute::Local(net.addr())];
    message
}

pub(super) fn way_in_rule(name: &str) -> IpRule {
    IpRule {
        oif: Some(name.to_owned()),
        ..IpRule::new(AddressFamily::Inet6, RULE_PRIORITY, Action::Lookup(TABLE))
    }
}

fn rules_for(name: &str, address: IpAddr) -> impl Iterator<Item = IpRule> {
    let rule = |priority, table| IpRule::new(family_of(address), priority, Action::Lookup(table));
    let outbound = address.is_ipv6().then(|| way_in_rule(name));
    let inbound = IpRule {
        iif: Some(name.to_owned()),
        to: Some(address.into()),
        ..rule(LOCAL_RULE_PRIORITY, LOCAL_TABLE)
    };
    outbound.into_iter().chain([inbound])
}

fn link_of_rule(rule: &IpRule) -> Option<&String> {
    match rule.action {
        Action::Lookup(TABLE) => rule.oif.as_ref(),
        Action::Lookup(LOCAL_TABLE) => rule.iif.as_ref(),
        _ => None,
    }
}

//! Reading links and addresses.

use std::{collections::BTreeMap, net::IpAddr};

use anyhow::{Context, Result};
use byway_core::{
    endpoints::network::{Framing, Link, LinkAddress, LinkKind, Network, Peer, is_link_local},
    exits::wireguard::is_device_name,
};
use ipnet::IpNet;
use rtnetlink::packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    address::{AddressAttribute, AddressHeaderFlags, AddressMessage, AddressScope},
    link::{
        InfoData, InfoKind, InfoVxlan, LinkAttribute, LinkExtentMask, LinkFlags, LinkInfo,
        LinkLayerType, LinkMessage, Prop,
    },
};

use super::{Netlink, routes};

impl Netlink {
    pub async fn network(&self) -> Result<Network> {
        let mut network = self.links().await?;
        routes::add_to(&mut network, &self.routes(None).await?);
        network.vxlan_peers = self.vxlan_peers(&network).await?;
        Ok(network)
    }

    /// Without their addresses.
    pub(super) async fn bare_links(&self) -> Result<BTreeMap<u32, Link>> {
        let mut request = LinkMessage::default();
        request.attributes = vec![LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats])];
        let (listed, mut links) = (self.dump(Message::GetLink(request)).await, BTreeMap::new());
        for message in listed.context("cannot list the interfaces")? {
            if let Message::NewLink(message) = message {
                links.insert(message.header.index, link_of(message));
            }
        }
        Ok(links)
    }

    /// With their addresses, and no routes.
    pub(super) async fn links(&self) -> Result<Network> {
        let mut network = Network {
            links: self.bare_links().await?,
            ..Network::default()
        };
        let listed = self.addresses(AddressMessage::default()).await;
        for (ifindex, address) in listed.context("cannot list the addresses")? {
            let link = network.links.entry(ifindex);
            link.and_modify(|link| link.addresses.push(address));
        }
        if network.links.values().any(|it| is_device_name(&it.name)) {
            // After the links' own addresses, which a device loses only once it has these.
            let found = self.tunnel_addresses().await;
            let mut found = found.context("cannot list the ip rules")?;
            for link in network.links.values_mut() {
                link.tunnel_addresses = found.remove(&link.name).unwrap_or_default();
            }
        }
        Ok(network)
    }

    /// The addresses of a veth's other end. A namespace that is going away has none.
    pub async fn addresses_of(&self, peer: Peer) -> Vec<IpAddr> {
        let mut request = AddressMessage::default();
        request.attributes = vec![AddressAttribute::TargetNetNsId(peer.netns)];
        let mut addresses = self.addresses(request).await.unwrap_or_default();
        addresses.retain(|(ifindex, _)| *ifindex == peer.index);
        addresses.iter().map(|(_, it)| it.net.addr()).collect()
    }

    pub(super) async fn addresses(
        &self,
        mut request: AddressMessage,
    ) -> Result<Vec<(u32, LinkAddress)>> {
        let mut addresses = Vec::new();
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            request.header.family = family;
            for message in self.dump(Message::GetAddress(request.clone())).await? {
                // A kernel with IPv6 turned off answers with every family that it has.
                if let Message::NewAddress(message) = message
                    && message.header.family == family
                {
                    addresses.extend(
                        address_of(&message).map(|address| (message.header.index, address)),
                    );
                }
            }
        }
        Ok(addresses)
    }
}

fn link_of(message: LinkMessage) -> Link {
    use LinkLayerType as Type;
    let header = message.header;
    let mut link = Link {
        index: header.index,
        is_up: header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp),
        framing: match header.link_layer_type {
            Type::Ether | Type::Loopback => Framing::Ethernet,
            Type::None
            | Type::Void
            | Type::Tunnel
            | Type::Tunnel6
            | Type::Sit
            | Type::Ipgre
            | Type::Ip6gre
            | Type::Ppp
            | Type::Rawip => Framing::Layer3,
            _ => Framing::Unknown,
        },
        kind: if header.flags.contains(LinkFlags::Loopback) {
            LinkKind::Loopback
        } else {
            LinkKind::Wire
        },
        ..Link::default()
    };
    let (mut peer_netns, mut peer_index) = (None, header.index);
    for attribute in message.attributes {
        match attribute {
            LinkAttribute::IfName(name) => link.name = name,
            LinkAttribute::PropList(properties) => link.alt_names = alt_names_of(properties),
            LinkAttribute::Mtu(mtu) => link.mtu = mtu,
            LinkAttribute::Address(mac) => link.mac = mac.try_into().unwrap_or_default(),
            LinkAttribute::Controller(index) => link.controller = Some(index),
            LinkAttribute::Link(index) => peer_index = index,
            LinkAttribute::LinkNetNsId(netns) => peer_netns = Some(netns),
            LinkAttribute::LinkInfo(details) => details
                .into_iter()
                .for_each(|detail| add_detail(&mut link, detail)),
            _ => {}
        }
    }
    link.peer = peer_netns
        .filter(|_| matches!(link.kind, LinkKind::Veth | LinkKind::Netkit))
        .map(|netns| Peer {
            netns,
            index: peer_index,
        });
    link
}

fn alt_names_of(properties: Vec<Prop>) -> Vec<String> {
    let name = |property| match property {
        Prop::AltIfName(name) => Some(name),
        _ => None,
    };
    properties.into_iter().filter_map(name).collect()
}

fn add_detail(link: &mut Link, detail: LinkInfo) {
    match detail {
        LinkInfo::Kind(InfoKind::Veth) => link.kind = LinkKind::Veth,
        LinkInfo::Kind(InfoKind::Bridge) => link.kind = LinkKind::Bridge,
        LinkInfo::Kind(InfoKind::Ifb) => link.kind = LinkKind::Ifb,
        LinkInfo::Kind(InfoKind::Bond | InfoKind::Team | InfoKind::Vlan) => {}
        LinkInfo::Kind(InfoKind::Vrf) => link.kind = LinkKind::Vrf,
        LinkInfo::Kind(InfoKind::Xfrm) => link.kind = LinkKind::Xfrm,
        LinkInfo::Kind(InfoKind::Netkit) => link.kind = LinkKind::Netkit,
        LinkInfo::Kind(InfoKind::Other(kind)) if kind == "openvswitch" => {
            link.kind = LinkKind::OpenVswitch
        }
        LinkInfo::Kind(_) => link.kind = LinkKind::Other,
        LinkInfo::Data(InfoData::Vxlan(settings)) => {
            for setting in settings {
                match setting {
                    InfoVxlan::Group(remote) => link.remote = Some(remote.into()),
                    InfoVxlan::Group6(remote) => link.remote = Some(remote.into()),
                    InfoVxlan::Local(local) => link.local = Some(local.into()),
                    InfoVxlan::Local6(local) => link.local = Some(local.into()),
                    _ => {}
                }
            }
        }
        _ => {}
    }
}

fn address_of(message: &AddressMessage) -> Option<LinkAddress> {
    // On a point-to-point link, `Address` is the far end and `Local` is ours.
    let (header, mut address) = (&message.header, None);
    for attribute in &message.attributes {
        match attribute {
            AddressAttribute::Local(it) => address = Some(*it),
            AddressAttribute::Address(it) => address = address.or(Some(*it)),
            _ => {}
        }
    }
    let address = address?;
    // For IPv6, the flag `Secondary` means a temporary address.
    let is_unfit = header
        .flags
        .intersects(AddressHeaderFlags::Secondary | AddressHeaderFlags::Dadfailed);
    let is_usable = !is_unfit
        && header.scope != AddressScope::Host
        && (address.is_ipv4() || !is_link_local(address));
    Some(LinkAddress {
        net: IpNet::new(address, header.prefix_len).ok()?,
        is_usable,
    })
}

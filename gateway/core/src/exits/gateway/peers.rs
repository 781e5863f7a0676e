//! What a node knows of one gateway.

use std::{cmp::Reverse, net::IpAddr, time::Duration};

use byway_ebpf::{
    address::{Address, family},
    gateway::{Offer, Path, overhead},
};
use serde::{Deserialize, Serialize};

use crate::endpoints::network::{FALLBACK, Framing, Link, Network, is_link_local};

/// Counted in questions and not in time, so that an asker that was held up blames nobody.
const MOST_UNANSWERED: u32 = 5;

/// A Node that an exit selects.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Member {
    pub node: String,
    /// Where other nodes reach it, best first.
    pub node_addresses: Vec<IpAddr>,
    pub is_cordoned: bool,
}

#[derive(Default)]
pub(super) struct Peer {
    pub member: Member,
    /// When it ceased to be selected.
    pub left_at: Option<Duration>,
    /// With the longest packet that fits once it is wrapped.
    pub path: Option<(Path, u32)>,
    pub asked_at: Option<Duration>,
    pub unanswered: u32,
    /// Its last.
    pub offer: Option<Offer>,
    pub has_agent: bool,
    /// At the last election.
    pub was_silent: bool,
}

impl Peer {
    pub fn is_silent(&self) -> bool {
        self.unanswered > MOST_UNANSWERED
    }

    pub fn is_live(&self) -> bool {
        self.offer.is_some() && !self.is_silent()
    }

    pub fn is_holder(&self) -> bool {
        self.is_live() && self.offer.is_some_and(|it| it.is_holder != 0)
    }

    pub fn is_draining(&self) -> bool {
        self.member.is_cordoned
            || self.left_at.is_some()
            || self.offer.is_some_and(|it| it.is_draining != 0)
    }

    /// The addresses from which it forwards now, each with whether it is movable.
    pub fn serves(&self) -> impl Iterator<Item = (IpAddr, bool)> {
        let offer = self
            .offer
            .iter()
            .filter(|it| it.is_ready != 0 && self.is_live());
        offer
            .flat_map(Offer::addresses)
            .filter(|(_, is_movable)| !is_movable || self.is_holder())
    }

    pub fn mtu(&self) -> Option<u32> {
        let offer = self.offer.filter(|it| it.mtu != 0)?;
        Some(self.path?.1.min(offer.mtu.into()))
    }

    pub fn find_path(&mut self, network: &Network, is_own: bool) {
        let mut addresses = self.member.node_addresses.iter().copied();
        self.path = if is_own {
            // Its own pods need no way, but other nodes' replies must fit the device that leads to them.
            let held = addresses.find_map(|address| {
                Some((
                    address,
                    network.links.values().find(|it| it.has_address(address))?,
                ))
            });
            let mtu = held.map_or(u32::MAX, |(address, link)| room(link, address));
            Some((Path::default(), mtu))
        } else {
            addresses.find_map(|address| path_to(address, network))
        };
    }
}

fn room(link: &Link, address: IpAddr) -> u32 {
    link.mtu.saturating_sub(overhead(family::of(address)))
}

fn path_to(gateway: IpAddr, network: &Network) -> Option<(Path, u32)> {
    let fallback = network.link_named(FALLBACK).map(|it| it.index);
    let routes = network
        .routes
        .iter()
        .filter(|it| it.prefix.contains(&gateway) && Some(it.ifindex) != fallback);
    let route = routes.max_by_key(|it| (it.prefix.prefix_len(), it.is_main, Reverse(it.metric)))?;
    let link = network.links.get(&route.ifindex)?;
    let next_hop = route
        .gateway
        .filter(|it| it.is_ipv4() == gateway.is_ipv4())
        .unwrap_or(gateway);
    let own = network
        .links
        .values()
        .flat_map(|it| it.usable_addresses().map(move |net| (it.index, net)));
    let own = own.filter(|(_, net)| net.addr().is_ipv4() == gateway.is_ipv4());
    let (_, local) = own.min_by_key(|(index, net)| {
        (
            *index != link.index,
            !net.contains(&next_hop),
            is_link_local(net.addr()),
        )
    })?;
    let path = Path {
        gateway: gateway.into(),
        local: local.addr().into(),
        next_hop: if link.framing == Framing::Ethernet {
            next_hop.into()
        } else {
            Address::default()
        },
        ifindex: link.index,
        family: family::of(gateway).into(),
    };
    Some((path, room(link, gateway)))
}

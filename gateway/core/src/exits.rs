//! Which exits can carry traffic now, from which address, and by which next hop.

use std::{cmp::Reverse, collections::BTreeMap, net::IpAddr};

use byway_ebpf::{
    address::{Address, family},
    flow::delivery,
    routing::{Exit, ExitKey, Prefix},
};
use ipnet::IpNet;

use crate::{
    config::Config,
    ids::id_of,
    network::{Framing, Link, LinkKind, Network, is_link_local},
    problem::Problem,
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exits {
    pub up: BTreeMap<ExitKey, Exit>,
    /// For Ethernet-like exits. An unset address means that the prefix is on the link.
    pub next_hops: BTreeMap<Prefix, Address>,
    pub problems: Vec<Problem>,
}

impl Exits {
    /// An exit counts only once `is_hooked`, since nothing would hand its replies back.
    pub fn of(config: &Config, network: &Network, is_hooked: impl Fn(u32) -> bool) -> Self {
        let mut exits = Self::default();
        for (name, exit) in &config.exits {
            let trouble = match network.link_named(&exit.interface) {
                None => "does not exist; start the tunnel, or correct `interface`",
                Some(link)
                    if link.kind == LinkKind::Loopback || link.framing == Framing::Unknown =>
                {
                    "is not a tun, WireGuard or Ethernet-like device"
                }
                Some(link) if !link.is_up => "is down",
                Some(link) if !link.addresses.iter().any(|address| address.is_usable) => {
                    "has no address"
                }
                Some(link) if !is_hooked(link.index) => "has no hooks",
                Some(link) => {
                    exits.add(name, link, network);
                    continue;
                }
            };
            let message = format!(
                "exit `{name}` is down: interface {} {trouble}",
                exit.interface
            );
            exits
                .problems
                .push(Problem::warning(exit.place.clone(), message));
        }
        exits
    }

    fn add(&mut self, name: &str, link: &Link, network: &Network) {
        let is_ethernet = link.framing == Framing::Ethernet;
        let delivery = if is_ethernet {
            delivery::ETHERNET
        } else {
            delivery::LAYER3
        }
        .into();
        let usable = link.addresses.iter().filter(|address| address.is_usable);
        let mut addresses: Vec<IpAddr> = usable.map(|address| address.net.addr()).collect();
        addresses.sort_by_key(|address| is_link_local(*address));
        for address in addresses {
            let key = ExitKey {
                exit: id_of(name),
                family: family::of(address).into(),
            };
            self.up.entry(key).or_insert(Exit {
                address: address.into(),
                ifindex: link.index,
                delivery,
            });
        }
        if !is_ethernet {
            return;
        }
        let mut routes: Vec<_> = network
            .routes
            .iter()
            .filter(|route| route.ifindex == link.index)
            .collect();
        routes.sort_by_key(|route| (Reverse(route.is_main), route.metric));
        for route in routes {
            let key = Prefix::new(link.index, route.prefix.addr(), route.prefix.prefix_len());
            let gateway = route
                .gateway
                .filter(|gateway| gateway.is_ipv4() == route.prefix.addr().is_ipv4());
            self.next_hops
                .entry(key)
                .or_insert(gateway.map(Address::from).unwrap_or_default());
        }
    }

    pub fn next_hop(&self, ifindex: u32, destination: IpAddr) -> Address {
        let found = enclosing(destination).find_map(|net| {
            self.next_hops
                .get(&Prefix::new(ifindex, net.addr(), net.prefix_len()))
        });
        found
            .copied()
            .filter(|gateway| !gateway.is_unset())
            .unwrap_or(destination.into())
    }
}

/// Every prefix that holds `address`, longest first.
pub(crate) fn enclosing(address: IpAddr) -> impl Iterator<Item = IpNet> {
    std::iter::successors(Some(IpNet::from(address)), IpNet::supernet)
}

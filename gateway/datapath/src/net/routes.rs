//! Reading routes.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use anyhow::{Context, Result};
use byway_core::endpoints::network::{KernelRoute, Network, RouteTarget};
use ipnet::IpNet;
use rtnetlink::packet_route::{
    AddressFamily, RouteNetlinkMessage as Message,
    route::{
        RouteAddress, RouteAttribute, RouteHeader, RouteMessage, RouteMetric, RouteType, RouteVia,
    },
};

use super::{Netlink, fallback, wireguard_links};

const MAIN_TABLE: u32 = RouteHeader::RT_TABLE_MAIN as u32;
const TAILSCALE_TABLE: u32 = 52;
const OWN_TABLES: [u32; 3] = [
    fallback::TABLE,
    fallback::CGNAT_TABLE,
    wireguard_links::TABLE,
];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Route {
    pub table: u32,
    pub prefix: IpNet,
    metric: u32,
    kind: Kind,
    /// Each device, with its gateway.
    pub hops: Vec<(u32, Option<IpAddr>)>,
    pub source: Option<IpAddr>,
    pub mtu: Option<u32>,
    /// Two routes may differ only in these.
    protocol_and_tos: [u8; 2],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    Unicast,
    DeadEnd,
    Throw,
}

impl Route {
    /// `None` for a kind that does not matter here, such as a local route.
    pub fn read(message: &RouteMessage) -> Option<Self> {
        let header = &message.header;
        let kind = match header.kind {
            RouteType::Unicast => Kind::Unicast,
            RouteType::BlackHole | RouteType::Unreachable | RouteType::Prohibit => Kind::DeadEnd,
            RouteType::Throw => Kind::Throw,
            _ => return None,
        };
        let mut destination: IpAddr = match header.address_family {
            AddressFamily::Inet => Ipv4Addr::UNSPECIFIED.into(),
            AddressFamily::Inet6 => Ipv6Addr::UNSPECIFIED.into(),
            _ => return None,
        };
        let (mut table, mut metric, mut hops) = (header.table.into(), 0, Vec::new());
        let (mut source, mut mtu) = (None, None);
        for attribute in &message.attributes {
            match attribute {
                RouteAttribute::Table(it) => table = *it,
                RouteAttribute::Destination(it) => destination = ip_of(it)?,
                RouteAttribute::PrefSource(it) => source = ip_of(it),
                RouteAttribute::Priority(it) => metric = *it,
                RouteAttribute::Oif(it) => hops.push((*it, gateway_of(&message.attributes))),
                RouteAttribute::MultiPath(paths) => {
                    for path in paths {
                        hops.push((path.interface_index, gateway_of(&path.attributes)));
                    }
                }
                RouteAttribute::Metrics(metrics) => {
                    mtu = metrics.iter().find_map(|metric| match metric {
                        RouteMetric::Mtu(mtu) => Some(*mtu),
                        _ => None,
                    });
                }
                _ => {}
            }
        }
        let prefix = IpNet::new(destination, header.destination_prefix_length).ok()?;
        let protocol_and_tos = [header.protocol.into(), header.tos];
        Some(Self {
            table,
            prefix,
            metric,
            kind,
            hops,
            source,
            mtu,
            protocol_and_tos,
        })
    }

    pub fn target(&self) -> Option<RouteTarget> {
        match self.kind {
            Kind::Throw => Some(RouteTarget::Throw),
            Kind::Unicast => Some(RouteTarget::Device(self.hops.first()?.0)),
            Kind::DeadEnd => None,
        }
    }
}

impl Netlink {
    /// Those through one device, or all.
    pub(super) async fn routes(&self, device: Option<u32>) -> Result<BTreeSet<Route>> {
        let mut request = RouteMessage::default();
        request.attributes.extend(device.map(RouteAttribute::Oif));
        let messages = match self.dump(Message::GetRoute(request)).await {
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Vec::new(),
            listed => listed.context("cannot list the routes")?,
        };
        let route = |message| match message {
            Message::NewRoute(route) => Route::read(&route),
            _ => None,
        };
        Ok(messages.into_iter().filter_map(route).collect())
    }
}

pub(super) fn add_to(network: &mut Network, routes: &BTreeSet<Route>) {
    for route in routes.iter().filter(|it| !OWN_TABLES.contains(&it.table)) {
        let Route { prefix, metric, .. } = *route;
        let is_main = route.table == MAIN_TABLE;
        if route.table == TAILSCALE_TABLE && prefix.addr().is_ipv4() {
            network
                .tailscale_routes
                .extend(route.target().map(|it| (prefix, it)));
        }
        let by_hop = |&(ifindex, gateway)| KernelRoute {
            prefix,
            ifindex,
            gateway,
            is_main,
            metric,
        };
        match route.kind {
            Kind::Unicast => network.routes.extend(route.hops.iter().map(by_hop)),
            Kind::DeadEnd if is_main => network.dead_ends.push(prefix),
            Kind::DeadEnd | Kind::Throw => {}
        }
    }
}

fn gateway_of(attributes: &[RouteAttribute]) -> Option<IpAddr> {
    attributes.iter().find_map(|attribute| match attribute {
        RouteAttribute::Gateway(address) => ip_of(address),
        RouteAttribute::Via(RouteVia::Inet(address)) => Some((*address).into()),
        RouteAttribute::Via(RouteVia::Inet6(address)) => Some((*address).into()),
        _ => None,
    })
}

fn ip_of(address: &RouteAddress) -> Option<IpAddr> {
    match address {
        RouteAddress::Inet(address) => Some((*address).into()),
        RouteAddress::Inet6(address) => Some((*address).into()),
        _ => None,
    }
}

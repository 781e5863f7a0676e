//! Following the node's network.
//!
//! A node has a few hundred links, but may have a route for each node of a large cluster. So links
//! are read anew at each change, and routes are kept up to date from the kernel's notifications.

use std::{collections::BTreeSet, io, mem::take, net::IpAddr};

use anyhow::Result;
use byway_core::{
    endpoints::{
        network::{FALLBACK_PAIR, Network},
        overlay,
    },
    reconcile::update,
};
use rtnetlink::{
    packet_core::{NLM_F_REPLACE, NetlinkMessage, NetlinkPayload},
    packet_route::{
        RouteNetlinkMessage as Message, address::AddressAttribute, link::LinkFlags,
        rule::RuleAttribute,
    },
    sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE},
};
use tokio::io::{Interest, unix::AsyncFd};

use super::{
    Netlink, fallback,
    routes::{self, Route},
};

pub struct Watcher {
    socket: AsyncFd<Socket>,
    /// `None` if all must be listed again.
    routes: Option<BTreeSet<Route>>,
    /// Those whose routes must be: the kernel deletes IPv4's in silence when their link or address goes.
    stale_devices: BTreeSet<u32>,
    /// `None` after a change to an overlay's routes, which a CNI makes along with each of these.
    vxlan_peers: Option<Vec<IpAddr>>,
    overlays: BTreeSet<u32>,
    fallback_losses: u64,
}

impl Watcher {
    pub fn subscribe() -> Result<Self> {
        let mut socket = Socket::new(NETLINK_ROUTE)?;
        socket.bind(&SocketAddr::new(0, 0))?;
        socket.set_non_blocking(true)?;
        for group in [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_TC,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV4_ROUTE,
            libc::RTNLGRP_IPV4_RULE,
            libc::RTNLGRP_IPV4_NETCONF,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV6_ROUTE,
            libc::RTNLGRP_IPV6_RULE,
            libc::RTNLGRP_NEXTHOP,
        ] {
            socket.add_membership(group)?;
        }
        // SAFETY: the socket owns its descriptor, and keeps it for as long as it lives.
        let socket = unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) };
        Ok(Self {
            socket: socket.map_err(io::Error::from)?,
            routes: None,
            stale_devices: BTreeSet::new(),
            vxlan_peers: None,
            overlays: BTreeSet::new(),
            fallback_losses: 0,
        })
    }

    /// It is safe to cancel.
    pub async fn changed(&mut self) -> io::Result<()> {
        loop {
            let interest = Interest::READABLE | Interest::ERROR;
            self.socket.ready(interest).await?.clear_ready();
            if self.take_notifications()? {
                return Ok(());
            }
        }
    }

    pub async fn read(&mut self, netlink: &Netlink) -> Result<Network> {
        self.take_notifications()?;
        let mut network = netlink.links().await?;
        // Taken, so that all are listed after a failure.
        let (known, stale) = (self.routes.take(), take(&mut self.stale_devices));
        let fallback = network.own_pair(FALLBACK_PAIR);
        self.fallback_losses +=
            u64::from(fallback.is_some_and(|[near, _]| stale.contains(&near.index)));
        network.fallback_losses = self.fallback_losses;
        let mut routes = match known {
            Some(mut routes) => {
                routes.retain(|route| !route.hops.iter().any(|hop| stale.contains(&hop.0)));
                for device in stale {
                    routes.extend(netlink.routes(Some(device)).await?);
                }
                routes
            }
            None => {
                self.vxlan_peers = None;
                netlink.routes(None).await?
            }
        };
        routes.retain(|route| !fallback::TABLES.contains(&route.table));
        routes::add_to(&mut network, self.routes.insert(routes));
        let links = network.links.values();
        let overlays = links.filter(|link| overlay::leads_to_other_nodes(link));
        let overlays = overlays.map(|link| link.index).collect();
        if update(&mut self.overlays, overlays) || self.vxlan_peers.is_none() {
            self.vxlan_peers = Some(netlink.vxlan_peers(&network).await?);
        }
        network.vxlan_peers = self.vxlan_peers.clone().unwrap_or_default();
        Ok(network)
    }

    /// Returns whether any may matter.
    fn take_notifications(&mut self) -> io::Result<bool> {
        let mut may_matter = false;
        loop {
            match self.socket.get_ref().recv_from_full() {
                Ok((bytes, _)) if self.is_new_fallback_route(&bytes) => continue,
                Ok((bytes, _)) => self.take_in(&bytes),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(may_matter),
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => {
                    (self.routes, self.fallback_losses) = (None, self.fallback_losses + 1)
                }
                Err(error) => return Err(error),
            }
            may_matter = true;
        }
    }

    /// The agent adds one for each new name, which must not have the network read again. Also notes losses.
    fn is_new_fallback_route(&mut self, bytes: &[u8]) -> bool {
        let is_ours =
            |route| Route::read(route).is_some_and(|it| fallback::TABLES.contains(&it.table));
        let Some(&[.., low, high]) = bytes.first_chunk::<6>() else {
            return false;
        };
        if ![libc::RTM_NEWROUTE, libc::RTM_DELROUTE, libc::RTM_DELRULE]
            .contains(&u16::from_ne_bytes([low, high]))
        {
            return false;
        }
        let Ok(NetlinkPayload::InnerMessage(message)) =
            NetlinkMessage::<Message>::deserialize(bytes).map(|it| it.payload)
        else {
            return false;
        };
        self.fallback_losses += u64::from(match &message {
            Message::NewRoute(route) => return is_ours(route),
            Message::DelRoute(route) => is_ours(route),
            Message::DelRule(rule) => fallback::PRIORITIES
                .iter()
                .any(|it| rule.attributes.contains(&RuleAttribute::Priority(*it))),
            _ => false,
        });
        false
    }

    fn take_in(&mut self, bytes: &[u8]) {
        const NEXT_HOP: [u16; 2] = [104, 105];
        let (Some(routes), Some(&[.., low, high])) = (&mut self.routes, bytes.first_chunk::<6>())
        else {
            return;
        };
        let kind = u16::from_ne_bytes([low, high]);
        let bears_on_routes =
            (libc::RTM_NEWLINK..=libc::RTM_DELROUTE).contains(&kind) || NEXT_HOP.contains(&kind);
        if !bears_on_routes {
            return;
        }
        let Ok(NetlinkMessage {
            header,
            payload: NetlinkPayload::InnerMessage(message),
            ..
        }) = NetlinkMessage::<Message>::deserialize(bytes)
        else {
            self.routes = None;
            return;
        };
        match message {
            Message::NewRoute(message) | Message::DelRoute(message) => {
                let Some(route) =
                    Route::read(&message).filter(|it| !fallback::TABLES.contains(&it.table))
                else {
                    return;
                };
                if route.hops.iter().any(|hop| self.overlays.contains(&hop.0)) {
                    self.vxlan_peers = None;
                }
                // A notification does not say what a route replaces, nor which of several hops are left.
                let is_applied = header.flags & NLM_F_REPLACE == 0
                    && route.hops.len() <= 1
                    && if kind == libc::RTM_NEWROUTE {
                        routes.insert(route);
                        true
                    } else {
                        routes.remove(&route)
                    };
                if !is_applied {
                    self.routes = None;
                }
            }
            Message::NewLink(link) if link.header.flags.contains(LinkFlags::Up) => {}
            Message::NewLink(link) | Message::DelLink(link) => {
                self.stale_devices.insert(link.header.index);
            }
            Message::DelAddress(address) => {
                let has = |attribute| address.attributes.contains(&attribute);
                let is_gone =
                    |it| has(AddressAttribute::Address(it)) || has(AddressAttribute::Local(it));
                let from_it = routes.iter().filter(|it| it.source.is_some_and(is_gone));
                let devices = from_it.flat_map(|route| &route.hops).map(|hop| hop.0);
                self.stale_devices
                    .extend(devices.chain([address.header.index]));
            }
            Message::NewAddress(_) => {}
            _ => self.routes = None,
        }
    }
}

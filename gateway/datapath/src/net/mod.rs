//! The node's network, by netlink. This is the only module that uses rtnetlink.

mod classic_tc;
mod exit_socket;
mod fallback;
mod fdb;
mod firewall;
mod ip_rules;
mod own_pair;
mod rp_filter;
mod snapshot;
mod way_out;
mod wireguard_links;

use std::{fmt, io};

use anyhow::{Context, Result};
use byway_core::endpoints::network::Link;
use futures::StreamExt;
use rtnetlink::{
    Handle,
    packet_core::{
        NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REQUEST, NetlinkMessage, NetlinkPayload,
    },
    packet_route::{
        RouteNetlinkMessage,
        link::{LinkAttribute, LinkMessage, Prop},
    },
    sys::{Socket, SocketAddr, protocols::NETLINK_ROUTE},
};
use tokio::io::{Interest, unix::AsyncFd};

pub use self::{
    classic_tc::{ClassicTc, Position},
    exit_socket::bind_to_exit,
    fallback::Fallback,
    firewall::has_filter_chain,
    rp_filter::loosen_only,
    wireguard_links::{WireGuardLink, WireGuardLinks},
};

/// What a kernel says that has IPv6 turned off, or no rules for it.
const NO_IPV6: [i32; 3] = [libc::EACCES, libc::EOPNOTSUPP, libc::EAFNOSUPPORT];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Ingress,
    Egress,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HookPoint {
    pub ifindex: u32,
    pub direction: Direction,
}

impl fmt::Display for Direction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Ingress {
            "ingress"
        } else {
            "egress"
        })
    }
}

pub struct Netlink(Handle);

impl Netlink {
    /// Strict checking is what lets a dump name another network namespace.
    pub fn connect() -> Result<Self> {
        let (connection, handle, _) = rtnetlink::new_connection_with_strict_check()
            .context("cannot open a netlink socket")?;
        tokio::spawn(connection);
        Ok(Self(handle))
    }

    async fn dump(&self, message: RouteNetlinkMessage) -> io::Result<Vec<RouteNetlinkMessage>> {
        self.request(message, NLM_F_DUMP).await
    }

    async fn change(&self, message: RouteNetlinkMessage, flags: u16) -> io::Result<()> {
        self.request(message, NLM_F_ACK | flags).await.map(drop)
    }

    async fn remove_link(&self, index: u32, name: &str) -> Result<()> {
        let mut message = LinkMessage::default();
        message.header.index = index;
        let removed = self.change(RouteNetlinkMessage::DelLink(message), 0).await;
        unless(&[libc::ENODEV], removed).with_context(|| format!("cannot remove {name}"))
    }

    pub async fn set_alt_name(&self, link: &Link, name: &str, is_wanted: bool) -> Result<()> {
        let mut message = LinkMessage::default();
        message.header.index = link.index;
        let names = vec![Prop::AltIfName(name.to_owned())];
        message.attributes.push(LinkAttribute::PropList(names));
        let changed = if is_wanted {
            self.change(RouteNetlinkMessage::NewLinkProp(message), NLM_F_CREATE)
                .await
        } else {
            self.change(RouteNetlinkMessage::DelLinkProp(message), 0)
                .await
        };
        unless(&[libc::ENODEV, libc::EEXIST, libc::ENOENT], changed)
            .with_context(|| format!("cannot change the alternative name {name} of {}", link.name))
    }

    async fn request(
        &self,
        message: RouteNetlinkMessage,
        flags: u16,
    ) -> io::Result<Vec<RouteNetlinkMessage>> {
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | flags;
        let mut replies = self.0.clone().request(request).map_err(io::Error::other)?;
        let mut messages = Vec::new();
        while let Some(reply) = replies.next().await {
            match reply.payload {
                NetlinkPayload::InnerMessage(message) => messages.push(message),
                NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                _ => {}
            }
        }
        Ok(messages)
    }
}

/// Treats the listed errors as success: the thing is already as it should be.
fn unless(errors: &[i32], result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| {
        if error
            .raw_os_error()
            .is_some_and(|code| errors.contains(&code))
        {
            Ok(())
        } else {
            Err(error)
        }
    })
}

/// Says that something changed, and not what: the agent then reads all of it again, so a lost
/// notification loses nothing.
pub struct Changes(AsyncFd<Socket>);

impl Changes {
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
        ] {
            socket.add_membership(group)?;
        }
        // SAFETY: the socket owns its descriptor, and keeps it for as long as it lives.
        Ok(Self(
            unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }
                .map_err(io::Error::from)?,
        ))
    }

    pub async fn next(&self) -> io::Result<()> {
        let mut ready = self.0.ready(Interest::READABLE | Interest::ERROR).await?;
        loop {
            match self.0.get_ref().recv(&mut &mut [0u8; 16][..], 0) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.raw_os_error() != Some(libc::ENOBUFS) => return Err(error),
                _ => {}
            }
        }
        ready.clear_ready();
        Ok(())
    }
}

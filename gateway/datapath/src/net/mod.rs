//! The node's network, by netlink.

mod classic_tc;
mod exit_socket;
mod fallback;
mod fdb;
mod firewall;
mod gateway_links;
mod ip_rules;
mod own_pair;
mod routes;
mod rp_filter;
mod snapshot;
mod watcher;
mod way_out;
mod wireguard_links;

use std::io;

use anyhow::{Context, Result};
use byway_core::endpoints::network::Link;
use derive_more::Display;
use futures::StreamExt;
use rtnetlink::{
    Handle,
    packet_core::{
        NLM_F_ACK, NLM_F_CREATE, NLM_F_DUMP, NLM_F_DUMP_INTR, NLM_F_EXCL, NLM_F_REQUEST,
        NetlinkMessage, NetlinkPayload,
    },
    packet_route::{
        RouteNetlinkMessage as Message,
        link::{LinkAttribute, LinkMessage, Prop},
    },
};

pub use self::{
    classic_tc::{ClassicTc, Position},
    exit_socket::bind_to_exit,
    fallback::Fallback,
    firewall::has_filter_chain,
    rp_filter::loosen_only,
    watcher::Watcher,
    wireguard_links::{WireGuardLink, WireGuardLinks},
};

const DUMP_ATTEMPTS: usize = 20;
/// What a kernel says that has IPv6 turned off, or no rules for it.
const NO_IPV6: [i32; 3] = [libc::EACCES, libc::EOPNOTSUPP, libc::EAFNOSUPPORT];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Display)]
#[display(rename_all = "lowercase")]
pub enum Direction {
    Ingress,
    Egress,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HookPoint {
    pub ifindex: u32,
    pub direction: Direction,
}

pub struct Netlink(Handle);

impl Netlink {
    /// Strict checking is what lets a dump name another network namespace.
    pub fn connect() -> Result<Self> {
        let (mut connection, handle, _) = rtnetlink::new_connection_with_strict_check()
            .context("cannot open a netlink socket")?;
        // The last message of a dump may be the only one to say that it was interrupted.
        connection.set_forward_done(true);
        tokio::spawn(connection);
        Ok(Self(handle))
    }

    /// A dump that a change has interrupted may lack entries that did not change, so it is made again.
    async fn dump(&self, message: Message) -> io::Result<Vec<Message>> {
        for _ in 0..DUMP_ATTEMPTS {
            match self.request(message.clone(), NLM_F_DUMP).await {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                outcome => return outcome,
            }
        }
        Err(io::Error::other("the list keeps changing while it is read"))
    }

    async fn change(&self, message: Message, flags: u16) -> io::Result<()> {
        self.request(message, NLM_F_ACK | flags).await.map(drop)
    }

    /// It is no error if the thing is there already.
    async fn create(&self, message: Message) -> io::Result<()> {
        let created = self.change(message, NLM_F_CREATE | NLM_F_EXCL).await;
        unless(&[libc::EEXIST], created)
    }

    /// It is no error if the thing, or its device, has gone already.
    async fn delete(&self, message: Message) -> io::Result<()> {
        let gone = [libc::ENOENT, libc::ENODEV, libc::ESRCH, libc::EADDRNOTAVAIL];
        unless(&gone, self.change(message, 0).await)
    }

    async fn remove_link(&self, index: u32, name: &str) -> Result<()> {
        let mut message = LinkMessage::default();
        message.header.index = index;
        let removed = self.delete(Message::DelLink(message)).await;
        removed.with_context(|| format!("cannot remove {name}"))
    }

    pub async fn set_alt_name(&self, link: &Link, name: &str, is_wanted: bool) -> Result<()> {
        let mut message = LinkMessage::default();
        message.header.index = link.index;
        let names = vec![Prop::AltIfName(name.to_owned())];
        message.attributes.push(LinkAttribute::PropList(names));
        let changed = match is_wanted {
            true => self.create(Message::NewLinkProp(message)).await,
            false => self.delete(Message::DelLinkProp(message)).await,
        };
        unless(&[libc::ENODEV], changed)
            .with_context(|| format!("cannot change the alternative name {name} of {}", link.name))
    }

    async fn request(&self, message: Message, flags: u16) -> io::Result<Vec<Message>> {
        let mut request = NetlinkMessage::from(message);
        request.header.flags = NLM_F_REQUEST | flags;
        let mut replies = self.0.clone().request(request).map_err(io::Error::other)?;
        let (mut messages, mut is_interrupted) = (Vec::new(), false);
        while let Some(reply) = replies.next().await {
            is_interrupted |= flags == NLM_F_DUMP && reply.header.flags & NLM_F_DUMP_INTR != 0;
            match reply.payload {
                NetlinkPayload::InnerMessage(message) => messages.push(message),
                NetlinkPayload::Error(error) if error.code.is_some() => return Err(error.to_io()),
                NetlinkPayload::Done(done) if done.code < 0 => {
                    return Err(io::Error::from_raw_os_error(-done.code));
                }
                _ => {}
            }
        }
        if is_interrupted {
            return Err(io::ErrorKind::Interrupted.into());
        }
        Ok(messages)
    }
}

/// Treats the listed errors as success: the thing is already as it should be.
fn unless(errors: &[i32], result: io::Result<()>) -> io::Result<()> {
    match result {
        Err(error) if is_among(errors, &error) => Ok(()),
        result => result,
    }
}

fn is_among(errors: &[i32], error: &io::Error) -> bool {
    error.raw_os_error().is_some_and(|it| errors.contains(&it))
}

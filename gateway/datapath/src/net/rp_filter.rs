//! Loose reverse-path filtering on exits.
//!
//! A reply that returns through the stack arrives by the exit, while the node's route to its source
//! leads elsewhere. The kernel takes the higher of an interface's value and `all`, and loose is the
//! highest, so one interface's setting is enough.

use std::{collections::BTreeSet, fs};

use anyhow::{Context, Result};
use byway_api::stored::NodeChanges;
use byway_core::endpoints::network::Network;
use byway_io::state::StateDir;
use rtnetlink::{
    LinkUnspec,
    packet_core::{DefaultNla, Emitable, NLA_F_NESTED},
    packet_route::{
        RouteNetlinkMessage as Message,
        link::{AfSpecInet, AfSpecUnspec, LinkAttribute},
    },
};

use super::{Netlink, unless};

const STRICT: u32 = 1;
const LOOSE: u32 = 2;

/// Loosens these interfaces where they are strict, and gives all others their old value back.
pub async fn loosen_only(
    exits: &BTreeSet<u32>,
    network: &Network,
    netlink: &Netlink,
    state: &StateDir,
) -> Result<()> {
    let mut before = state.read::<NodeChanges>()?.rp_filter_before;
    before.retain(|ifindex, _| !exits.contains(ifindex));
    for (ifindex, value) in before {
        let link = network.links.get(&ifindex);
        if link.is_some_and(|link| current(&link.name) == LOOSE) {
            set(netlink, ifindex, value).await?;
        }
        state.update(|it: &mut NodeChanges| it.rp_filter_before.retain(|at, _| *at != ifindex))?;
    }
    for link in exits.iter().filter_map(|it| network.links.get(it)) {
        let own = current(&link.name);
        if own.max(current("all")) == STRICT {
            state.update(|it: &mut NodeChanges| it.rp_filter_before.extend([(link.index, own)]))?;
            set(netlink, link.index, LOOSE).await?;
        }
    }
    Ok(())
}

fn current(interface: &str) -> u32 {
    let text = fs::read_to_string(format!("/proc/sys/net/ipv4/conf/{interface}/rp_filter"))
        .unwrap_or_default();
    text.trim().parse().unwrap_or(0)
}

/// By netlink, since `/proc/sys` is read-only in a container. The library's own request leaves out a zero.
async fn set(netlink: &Netlink, ifindex: u32, value: u32) -> Result<()> {
    const IFLA_INET_CONF: u16 = 1;
    const IPV4_DEVCONF_RP_FILTER: u16 = 8;
    let setting = DefaultNla::new(IPV4_DEVCONF_RP_FILTER, value.to_ne_bytes().into());
    let mut settings = vec![0; setting.buffer_len()];
    setting.emit(&mut settings);
    let inet = AfSpecUnspec::Inet(vec![AfSpecInet::Other(DefaultNla::new(
        IFLA_INET_CONF | NLA_F_NESTED,
        settings,
    ))]);
    let message = LinkUnspec::new_with_index(ifindex)
        .append_extra_attribute(LinkAttribute::AfSpecUnspec(vec![inet]))
        .build();
    let changed = netlink.change(Message::SetLink(message), 0).await;
    unless(&[libc::ENODEV], changed).context("cannot set an exit's rp_filter")
}

//! The veth pairs that byway makes.

use anyhow::{Context, Result};
use byway_core::endpoints::network::{Link, Network, OwnPair, RELAY};
use byway_ebpf::{
    address::family,
    relay::{self, host},
};
use ipnet::IpNet;
use rtnetlink::{
    LinkUnspec, LinkVeth,
    packet_core::{NLM_F_CREATE, NLM_F_EXCL},
    packet_route::{
        RouteNetlinkMessage as Message,
        address::{AddressHeaderFlags, AddressScope},
        link::{AfSpecInet6, AfSpecUnspec, In6AddrGenMode, InfoData, InfoVeth, LinkAttribute},
    },
};

use super::{NO_IPV6, Netlink, unless, wireguard_links::address_message};

/// The pod's MTU or the exit's is the one that counts, and the hooks check that.
const MTU: u32 = 65535;

impl Netlink {
    /// Makes the pair, down, so that its hooks are there before any packet is.
    pub async fn add_pair(&self, pair: OwnPair<'_>) -> Result<()> {
        let far = LinkUnspec::new_with_name(pair.far).address(relay::MAC.into());
        let far = InfoVeth::Peer(far.mtu(MTU).arp(false).build());
        let near = LinkVeth::new(pair.near, pair.far).address(relay::MAC.into());
        let message = near
            .set_info_data(InfoData::Veth(far))
            .mtu(MTU)
            .arp(false)
            .build();
        let added = self
            .change(Message::NewLink(message), NLM_F_CREATE | NLM_F_EXCL)
            .await;
        let OwnPair { near, far } = pair;
        added.with_context(|| format!("cannot make the veth pair {near} and {far}; rename any interface that has one of those names"))
    }

    pub async fn bring_up(&self, network: &Network, pair: OwnPair<'_>) -> Result<()> {
        let ends = network.own_pair(pair).into_iter().flatten();
        for link in ends.rev().filter(|link| !link.is_up) {
            // With no link-local address, it sends no solicitations to be counted as drops.
            let no_address =
                AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(In6AddrGenMode::None)]);
            let quiet = LinkUnspec::new_with_index(link.index)
                .append_extra_attribute(LinkAttribute::AfSpecUnspec(vec![no_address]));
            unless(
                &[libc::EAFNOSUPPORT],
                self.change(Message::SetLink(quiet.build()), 0).await,
            )?;
            let up = LinkUnspec::new_with_index(link.index).up().build();
            let raised = self.change(Message::SetLink(up), 0).await;
            raised.with_context(|| format!("cannot bring {} up", link.name))?;
        }
        Ok(())
    }

    pub async fn remove_pair(&self, network: &Network, pair: OwnPair<'_>) -> Result<()> {
        let Some([near, _]) = network.own_pair(pair) else {
            return Ok(());
        };
        self.remove_link(near.index, &near.name).await
    }

    /// Gives the relay's pair the addresses that it lacks, and says whether it got any.
    pub async fn address_relay(&self, [near, far]: [&Link; 2]) -> Result<bool> {
        let mut has_gained = false;
        for (link, family, host, prefix_len) in [
            (near, family::V4, host::EXIT, 32),
            (far, family::V6, host::RELAY, relay::prefix_len(family::V6)),
            (far, family::V4, host::RELAY, relay::prefix_len(family::V4)),
        ] {
            let address = relay::address(family, host).to_ip(family);
            if link.has_address(address) {
                continue;
            }
            let mut message = address_message(link.index, IpNet::new(address, prefix_len)?);
            (message.header.scope, message.header.flags) =
                (AddressScope::Link, AddressHeaderFlags::Nodad);
            let added = self
                .change(Message::NewAddress(message), NLM_F_CREATE | NLM_F_EXCL)
                .await;
            has_gained |= added.is_ok();
            // With IPv6 turned off, no pod needs that address.
            unless(&NO_IPV6, unless(&[libc::EEXIST], added))
                .with_context(|| format!("cannot give {} its addresses", RELAY.far))?;
        }
        Ok(has_gained)
    }
}

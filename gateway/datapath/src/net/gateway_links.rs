//! Gateway exits' own devices. Like a WireGuard link, one has no address that a CNI would notice.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use byway_core::endpoints::network::{Link, Network, OwnPair};
use rtnetlink::{LinkUnspec, packet_route::RouteNetlinkMessage as Message};

use super::{
    NO_IPV6, Netlink, unless,
    wireguard_links::{PLACEHOLDER, way_in_rule},
};

impl Netlink {
    /// Takes each device a step towards having its MTU and being up, and returns whether any needed one.
    pub async fn provide_gateways(
        &self,
        network: &Network,
        mtus: &BTreeMap<String, u32>,
    ) -> Result<bool> {
        let mut has_changed = false;
        for (near, &mtu) in mtus {
            let far = &near.replacen("bygw", "bygp", 1);
            let pair = OwnPair { near, far };
            match network.own_pair(pair) {
                None => self.add_pair(pair).await?,
                Some([link, _])
                    if link.is_up && link.mtu == mtu && link.has_address(PLACEHOLDER) =>
                {
                    continue;
                }
                Some([link, _]) => {
                    self.bring_up(network, pair).await?;
                    self.fit_gateway(link, mtu)
                        .await
                        .with_context(|| format!("cannot set up {near}"))?;
                }
            }
            has_changed = true;
        }
        Ok(has_changed)
    }

    async fn fit_gateway(&self, link: &Link, mtu: u32) -> Result<()> {
        let resized = LinkUnspec::new_with_index(link.index).mtu(mtu).build();
        self.change(Message::SetLink(resized), 0).await?;
        let rule = way_in_rule(&link.name);
        let for_ipv6 = async {
            self.add_way_in(link.index).await?;
            self.set_ip_rules(std::slice::from_ref(&rule), |it| *it == rule)
                .await
        };
        unless(&NO_IPV6, for_ipv6.await)?;
        Ok(self.add_placeholder(link.index).await?)
    }

    pub async fn remove_gateway(&self, link: &Link) -> Result<()> {
        let rule = way_in_rule(&link.name);
        self.set_ip_rules(&[], |it| *it == rule).await?;
        self.remove_link(link.index, &link.name).await
    }
}

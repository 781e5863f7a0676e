//! What must follow the tables: open flows, and the node's own routing.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use byway_core::{
    endpoints::{
        devices::Role,
        network::{FALLBACK_PAIR, RELAY},
    },
    exits::{CHART_TAILSCALE_DEVICE, TAILSCALE_DEVICE, tailscale::cgnat},
    policy::revalidate::{Decision, Revalidation},
};
use byway_datapath::{net, net::Fallback};
use byway_ebpf::address::family;
use ipnet::IpNet;

use super::{reconcile::Agent, topology::Topology};

impl Agent {
    pub(super) fn revalidate_flows(&mut self) -> Result<()> {
        if !self.due.review {
            return Ok(());
        }
        let sources = self.identities.sources(&self.topology);
        let review = Revalidation::new(&self.plan, &self.exits, &sources);
        let mut outcome = Ok(());
        self.datapath.flows.for_each(|slot, flow| {
            let done = match review.decide(flow) {
                Decision::Keep => return,
                Decision::End => self.datapath.control.end(slot, flow),
                Decision::Repoint(next_hop) => self.datapath.control.repoint(slot, flow, next_hop),
            };
            if done.is_err() {
                outcome = done;
            }
        })?;
        self.due.review = outcome.is_err();
        outcome.context("cannot end a flow that no route sends any more")
    }

    /// What byway may need of the node's own devices and routing.
    pub(super) async fn adjust_routing(&mut self) -> Result<()> {
        if !self.due.routing {
            return Ok(());
        }
        self.retire_relay().await?;
        let Topology {
            devices, network, ..
        } = &self.topology;
        if let Some(device) = network.link_named(CHART_TAILSCALE_DEVICE)
            && network.link_named(TAILSCALE_DEVICE).is_none()
        {
            self.netlink
                .set_alt_name(device, TAILSCALE_DEVICE, true)
                .await?;
            // Not every kernel announces that.
            self.due.network = true;
        }
        let diverted = self.diverted_from_tailscale()?;
        let exits = devices
            .roles
            .iter()
            .filter(|(_, role)| **role == Role::Exit)
            .map(|(ifindex, _)| *ifindex);
        let relay = network.own_pair(RELAY).map(|[_, far]| far.index);
        // The way back to the tailnet now seems to be the fallback device.
        let tailscale = network.tailscale_device().filter(|_| !diverted.is_empty());
        net::loosen_only(
            &exits
                .chain(relay)
                .chain(tailscale.map(|it| it.index))
                .collect(),
            network,
            &self.netlink,
            &self.state,
        )
        .await?;

        let has_default = [family::V4, family::V6].map(|family| network.has_default_route(family));
        let unroutable: BTreeSet<IpNet> = self
            .plan
            .captured()
            .filter(|prefix| !has_default[usize::from(family::of(prefix.addr()))])
            .collect();
        let is_needless = unroutable.is_empty() && diverted.is_empty();
        let fallback = Fallback(&self.netlink);
        match network.fallback_end(FALLBACK_PAIR.near) {
            None if is_needless => {}
            Some(_) if is_needless => fallback.remove(network).await?,
            Some(device) if self.hooks.complete.contains(&device.index) => {
                fallback
                    .route(network, device, &unroutable, &diverted)
                    .await?
            }
            Some(_) => {}
            None => {
                self.netlink.add_pair(FALLBACK_PAIR).await?;
                // The kernel announces the device, and the next pass hooks it.
                self.due.network = true;
                return Ok(());
            }
        }
        self.due.routing = false;
        Ok(())
    }

    /// If so, routing depends on Tailscale's firewall, whose changes nothing announces.
    pub(super) fn shares_range_with_tailscale(&self) -> bool {
        cgnat::is_shared(&self.topology.network, &self.never_captured)
    }

    fn diverted_from_tailscale(&self) -> Result<BTreeSet<IpNet>> {
        if !self.shares_range_with_tailscale() || !net::has_filter_chain(cgnat::FIREWALL_CHAIN)? {
            return Ok(BTreeSet::new());
        }
        let captured = self.plan.captured().collect();
        Ok(cgnat::diverted(&self.topology.network, &captured))
    }
}

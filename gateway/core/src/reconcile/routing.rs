//! What byway needs of the node's own devices and routing.

use std::{collections::BTreeSet, sync::Arc};

use byway_ebpf::{address::family, flow::delivery, routing::ExitKey};
use ipnet::IpNet;

use super::{Effect, FallbackPrefixes};
use crate::{
    endpoints::{
        devices::{DeviceRoles, HookState, Role},
        network::{FALLBACK_PAIR, Network, RELAY},
    },
    exits::{CHART_TAILSCALE_DEVICE, Exits, TAILSCALE_DEVICE, tailscale::cgnat},
    policy::plan::Plan,
};

#[derive(Default)]
pub struct Routing {
    pub relay_port: Option<u16>,
    /// The IP families that the node's firewall keeps from the relay.
    pub blocked_families: Vec<u8>,
    pub shares_range_with_tailscale: bool,
    pub has_tailscale_firewall: bool,
}

pub fn name_tailscale(network: &Network) -> Option<Effect> {
    let device = network.link_named(CHART_TAILSCALE_DEVICE)?;
    let is_free = network.link_named(TAILSCALE_DEVICE).is_none();
    is_free.then(|| Effect::AddAltName(Box::new(device.clone()), TAILSCALE_DEVICE))
}

impl Routing {
    pub fn withhold_blocked_families(&self, exits: &mut Exits) {
        let is_blocked = |key: &ExitKey| self.blocked_families.contains(&(key.family as u8));
        let up = &mut exits.up;
        up.retain(|key, exit| exit.delivery != delivery::RELAY || !is_blocked(key));
    }

    pub fn retire_relay(&mut self, network: Arc<Network>) -> Option<Effect> {
        let is_there = self.relay_port.take().is_some() || network.own_pair(RELAY).is_some();
        is_there.then_some(Effect::RetireRelay(network))
    }

    pub fn read_firewall(
        &mut self,
        network: &Network,
        cluster: &BTreeSet<IpNet>,
    ) -> Option<Effect> {
        self.shares_range_with_tailscale = cgnat::is_shared(network, cluster);
        self.shares_range_with_tailscale
            .then_some(Effect::ReadFirewall(cgnat::FIREWALL_CHAIN))
    }

    pub fn loosen_rp_filter(
        &self,
        network: Arc<Network>,
        devices: &DeviceRoles,
        plan: &Plan,
    ) -> Effect {
        let relay = network.own_pair(RELAY).map(|[_, far]| far);
        // The way back to the tailnet then seems to be the fallback device.
        let tailscale = network
            .tailscale_device()
            .filter(|_| !self.diverted(&network, plan).is_empty());
        let others = relay.into_iter().chain(tailscale).map(|link| link.index);
        let devices = devices.with_role(Role::Exit).chain(others).collect();
        Effect::LoosenRpFilter(devices, network)
    }

    pub fn route_fallback(
        &self,
        network: Arc<Network>,
        plan: &Plan,
        hooks: &HookState,
    ) -> Option<Effect> {
        let prefixes = self.fallback_prefixes(&network, plan)?;
        let Some([device, _]) = network.own_pair(FALLBACK_PAIR) else {
            return Some(Effect::AddFallback);
        };
        let is_hooked = hooks.complete.contains(&device.index);
        is_hooked.then_some(Effect::RouteFallback(network, prefixes))
    }

    pub fn remove_fallback(&self, network: Arc<Network>, plan: &Plan) -> Option<Effect> {
        let is_needless = network.own_pair(FALLBACK_PAIR).is_some()
            && self.fallback_prefixes(&network, plan).is_none();
        is_needless.then_some(Effect::RemoveFallback(network))
    }

    /// `None` if there are none.
    fn fallback_prefixes(&self, network: &Network, plan: &Plan) -> Option<FallbackPrefixes> {
        let has_default = [family::V4, family::V6].map(|family| network.has_default_route(family));
        let lacks_route = |it: &IpNet| !has_default[usize::from(family::of(it.addr()))];
        Some(FallbackPrefixes {
            unroutable: plan.captured().filter(lacks_route).collect(),
            diverted: self.diverted(network, plan),
        })
        .filter(|it| !it.unroutable.is_empty() || !it.diverted.is_empty())
    }

    fn diverted(&self, network: &Network, plan: &Plan) -> BTreeSet<IpNet> {
        if !self.shares_range_with_tailscale || !self.has_tailscale_firewall {
            return BTreeSet::new();
        }
        cgnat::diverted(network, &plan.captured().collect())
    }
}

//! What byway needs of the node's own devices and routing.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::take,
    sync::Arc,
};

use byway_ebpf::{address::family, flow::delivery, routing::ExitKey};
use ipnet::{IpNet, Ipv4Net, Ipv6Net};

use super::{Effect, FallbackPrefixes, schedule::Step};
use crate::{
    endpoints::{
        devices::{DeviceRoles, HookState, Role},
        network::{FALLBACK_PAIR, Network, RELAY, RouteTarget},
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
    /// `None` if all its routes are to be set anew.
    fallback: Option<Fallback>,
}

/// The routes that lead to the fallback device.
struct Fallback {
    basis: Basis,
    /// By family.
    has_unroutable: [bool; 2],
    has_diverted: bool,
    /// The prefixes that updates of the plan have changed since.
    changed: BTreeSet<IpNet>,
    /// How many more may go out of use before their routes are removed.
    slack: usize,
}

/// All that decides them, but for the plan.
#[derive(PartialEq)]
struct Basis {
    has_default: [bool; 2],
    /// Its index, and whether it is up.
    device: Option<(u32, bool)>,
    losses: u64,
    /// The index and MTU of Tailscale's device, and its routes.
    tailscale: Option<(u32, u32, BTreeMap<IpNet, RouteTarget>)>,
}

fn has_default(network: &Network) -> [bool; 2] {
    [family::V4, family::V6].map(|family| network.has_default_route(family))
}

fn family_of(prefix: &IpNet) -> usize {
    family::of(prefix.addr()).into()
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
            .filter(|_| self.diverts(&network, plan));
        let others = relay.into_iter().chain(tailscale).map(|link| link.index);
        let devices = devices.with_role(Role::Exit).chain(others).collect();
        Effect::LoosenRpFilter(devices, network)
    }

    pub fn forget_fallback(&mut self) {
        self.fallback = None;
    }

    /// Takes the prefixes that have changed, or `None` for a new plan. Gives the steps that are due.
    pub fn follow_plan(
        &mut self,
        changed: Option<BTreeSet<IpNet>>,
        network: &Network,
    ) -> &'static [Step] {
        let may_begin_to_divert = self.is_diverting()
            && !self.fallback.as_ref().is_some_and(|it| it.has_diverted)
            && changed
                .as_ref()
                .is_none_or(|it| !cgnat::diverted(network, it).is_empty());
        match (&mut self.fallback, changed) {
            (_, Some(changed)) if changed.is_empty() => return &[],
            (Some(fallback), Some(changed)) => fallback.changed.extend(changed),
            _ => self.fallback = None,
        }
        if may_begin_to_divert {
            &[
                Step::LoosenRpFilter,
                Step::RouteFallback,
                Step::RemoveFallback,
            ]
        } else {
            &[Step::RouteFallback, Step::RemoveFallback]
        }
    }

    pub fn route_fallback(
        &mut self,
        network: Arc<Network>,
        plan: &Plan,
        hooks: &HookState,
    ) -> Option<Effect> {
        let device = network.own_pair(FALLBACK_PAIR).map(|[near, _]| near);
        let tailscale = network.tailscale_device().filter(|_| self.is_diverting());
        let basis = Basis {
            has_default: has_default(&network),
            device: device.map(|it| (it.index, it.is_up)),
            losses: network.fallback_losses,
            tailscale: tailscale.map(|it| (it.index, it.mtu, network.tailscale_routes.clone())),
        };
        if let Some(mut known) = self.fallback.take().filter(|it| it.basis == basis) {
            let (added, gone): (BTreeSet<_>, BTreeSet<_>) = take(&mut known.changed)
                .into_iter()
                .partition(|it| plan.captures(*it));
            let additions = self.fallback_prefixes(&network, added.into_iter(), true);
            // The first of a kind also needs an ip rule.
            let has_rules = additions
                .unroutable
                .iter()
                .all(|it| known.has_unroutable[family_of(it)])
                && (additions.diverted.is_empty() || known.has_diverted);
            if let Some(slack) = known.slack.checked_sub(gone.len()).filter(|_| has_rules) {
                self.fallback = Some(Fallback { slack, ..known });
                return (!additions.is_empty())
                    .then_some(Effect::RouteFallback(network, additions));
            }
        }
        let prefixes = self.fallback_prefixes(&network, plan.captured(), false);
        match device {
            _ if prefixes.is_empty() => {}
            None => return Some(Effect::AddFallback),
            Some(device) if !hooks.complete.contains(&device.index) => return None,
            Some(_) => {}
        }
        self.fallback = Some(Fallback {
            basis,
            has_unroutable: [0, 1]
                .map(|family| prefixes.unroutable.iter().any(|it| family_of(it) == family)),
            has_diverted: !prefixes.diverted.is_empty(),
            changed: BTreeSet::new(),
            slack: plan.destinations.len() / 2,
        });
        (!prefixes.is_empty()).then_some(Effect::RouteFallback(network, prefixes))
    }

    pub fn remove_fallback(&self, network: Arc<Network>, plan: &Plan) -> Option<Effect> {
        network.own_pair(FALLBACK_PAIR)?;
        let families: [IpNet; 2] = [Ipv4Net::default().into(), Ipv6Net::default().into()];
        let mut lacking = families
            .into_iter()
            .filter(|all| !has_default(&network)[family_of(all)]);
        let is_needed = lacking.any(|all| plan.captured_within(all).next().is_some())
            || self
                .fallback
                .as_ref()
                .map_or_else(|| self.diverts(&network, plan), |it| it.has_diverted);
        (!is_needed).then_some(Effect::RemoveFallback(network))
    }

    fn fallback_prefixes(
        &self,
        network: &Network,
        captured: impl Iterator<Item = IpNet>,
        are_additions: bool,
    ) -> FallbackPrefixes {
        let has_default = has_default(network);
        let lacks_route = |it: &IpNet| !has_default[family_of(it)];
        let mut unroutable =
            BTreeSet::from_iter(captured.filter(|it| self.is_diverting() || lacks_route(it)));
        let diverted = self
            .is_diverting()
            .then(|| cgnat::diverted(network, &unroutable));
        unroutable.retain(lacks_route);
        FallbackPrefixes {
            unroutable,
            diverted: diverted.unwrap_or_default(),
            are_additions,
        }
    }

    fn is_diverting(&self) -> bool {
        self.shares_range_with_tailscale && self.has_tailscale_firewall
    }

    fn diverts(&self, network: &Network, plan: &Plan) -> bool {
        let diverts = |prefix| !cgnat::diverted(network, &[prefix].into()).is_empty();
        self.is_diverting() && plan.captured().any(diverts)
    }
}

impl FallbackPrefixes {
    fn is_empty(&self) -> bool {
        self.unroutable.is_empty() && self.diverted.is_empty()
    }
}

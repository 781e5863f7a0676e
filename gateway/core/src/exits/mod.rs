//! Which exits are usable now, from which address, and by which next hop.

#![allow(clippy::result_large_err, reason = "an exit seldom fails")]

mod health;
mod schedule;
pub mod tailscale;
pub mod wireguard;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use byway_config::{Config, ExitKind, ids::id_of, matching::enclosing, problem::Problem};
use byway_ebpf::{
    address::{Address, family},
    flow::delivery,
    relay,
    routing::{Exit, ExitKey, Prefix},
};
use ipnet::IpNet;

pub use self::{
    health::{CheckReport, CheckResult, Facts, Health, HealthCheck},
    schedule::{PROBE_TIMEOUT, ProbeSchedule},
    tailscale::{CHART_TAILSCALE_DEVICE, TAILSCALE_DEVICE, TailscaleStatus},
};
use crate::{
    codes::{self, warning},
    endpoints::network::{Framing, Link, LinkKind, Network, RELAY, is_link_local},
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exits {
    pub up: BTreeMap<ExitKey, Exit>,
    /// Those that have been down so briefly that their connections may wait for them.
    pub awaited: BTreeSet<ExitKey>,
    /// For Ethernet-like exits. An unset address means that the prefix is on the link.
    pub next_hops: BTreeMap<Prefix, Address>,
    pub problems: Vec<Problem>,
}

/// What decides whether an exit is up, beside its [`Health`].
pub struct Environment<'a> {
    pub network: &'a Network,
    /// An exit counts only once it is hooked, since nothing would hand its replies back.
    pub is_hooked: &'a dyn Fn(u32) -> bool,
    /// Where the relay listens, if it does.
    pub relay_port: Option<u16>,
    pub now: Duration,
}

impl Environment<'_> {
    fn device_of(&self, exit: &byway_config::Exit) -> Result<&Link, Problem> {
        match &exit.kind {
            ExitKind::Interface(name) => self.tunnel(name).unwrap_or_else(|| {
                let message = format!("interface {name} does not exist");
                let fix = "start the tunnel, or correct `interface`";
                Err(warning(codes::INTERFACE_MISSING, message).with_fix(fix))
            }),
            ExitKind::WireGuard { device, .. } => self.tunnel(device).unwrap_or_else(|| {
                let message = format!("interface {device} is not made yet");
                Err(warning(codes::EXIT_NOT_READY, message))
            }),
            ExitKind::Proxy(_) => self.relay(),
        }
    }

    fn relay(&self) -> Result<&Link, Problem> {
        match self.network.own_pair(RELAY).zip(self.relay_port) {
            Some(([near, _], _)) if near.is_up && (self.is_hooked)(near.index) => Ok(near),
            _ => {
                let message = format!("the relay's device, {}, is not ready", RELAY.near);
                Err(warning(codes::EXIT_NOT_READY, message))
            }
        }
    }

    /// `None` if there is no such device.
    fn tunnel(&self, name: &str) -> Option<Result<&Link, Problem>> {
        let unusable = codes::INTERFACE_UNUSABLE;
        let (code, why) = match self.network.link_named(name)? {
            link if link.kind == LinkKind::Loopback || link.framing == Framing::Unknown => {
                (unusable, "is not a tun, WireGuard or Ethernet-like device")
            }
            link if !link.is_up => (unusable, "is down"),
            link if link.source_addresses().next().is_none() => (unusable, "has no address"),
            link if !(self.is_hooked)(link.index) => (codes::EXIT_NOT_READY, "has no hooks"),
            link => return Some(Ok(link)),
        };
        Some(Err(warning(code, format!("interface {name} {why}"))))
    }
}

impl Exits {
    /// Also notes in `health` which exits have gone down or come back.
    pub fn judge(config: &Config, health: &mut Health, env: &Environment<'_>) -> Self {
        let mut exits = Self::default();
        for (name, exit) in &config.exits {
            let mut warn = |prefix: &str, cause: &Problem| {
                exits.problems.push(Problem {
                    message: format!("exit `{name}`{prefix}: {}", cause.message),
                    place: exit.place.clone(),
                    ..cause.clone()
                })
            };
            for cause in health.results(name).flat_map(|it| &it.warnings) {
                warn("", cause);
            }
            let device = health.combine(name, env.device_of(exit));
            let is_held_down = health.judge(name, device.as_ref().err(), env.now);
            match (device, &exit.kind) {
                (Ok(link), ExitKind::Interface(_) | ExitKind::WireGuard { .. }) => {
                    exits.add(name, link, env.network, is_held_down)
                }
                (Ok(link), ExitKind::Proxy(_)) => exits.add_proxy(name, link, env, is_held_down),
                (Err(cause), _) => warn(" is down", &cause),
            }
            for family in [family::V4, family::V6] {
                let key = exit_key(name, family);
                if health.is_awaited(name, family, exits.up.contains_key(&key), env.now) {
                    exits.awaited.insert(key);
                }
            }
        }
        exits
    }

    fn add_proxy(&mut self, name: &str, link: &Link, env: &Environment<'_>, is_held_down: bool) {
        for family in [family::V4, family::V6] {
            let listener = relay::address(family, relay::host::RELAY);
            let mut addresses = env.network.own_addresses();
            if addresses.any(|own| own == listener.to_ip(family)) {
                let exit = Exit {
                    address: listener,
                    ifindex: link.index,
                    delivery: delivery::RELAY,
                    is_held_down: is_held_down.into(),
                    relay_port: env.relay_port.unwrap_or_default(),
                };
                self.up.insert(exit_key(name, family), exit);
            }
        }
    }

    fn add(&mut self, name: &str, link: &Link, network: &Network, is_held_down: bool) {
        let is_ethernet = link.framing == Framing::Ethernet;
        let delivery = if is_ethernet {
            delivery::ETHERNET
        } else {
            delivery::LAYER3
        };
        let mut addresses: Vec<IpAddr> = link.source_addresses().collect();
        addresses.sort_by_key(|address| is_link_local(*address));
        for address in addresses {
            let key = exit_key(name, family::of(address));
            self.up.entry(key).or_insert(Exit {
                address: address.into(),
                ifindex: link.index,
                delivery,
                is_held_down: is_held_down.into(),
                relay_port: 0,
            });
        }
        if !is_ethernet {
            return;
        }
        let mut routes =
            Vec::from_iter(network.routes.iter().filter(|it| it.ifindex == link.index));
        routes.sort_by_key(|route| (Reverse(route.is_main), route.metric));
        for route in routes {
            let key = Prefix::new(link.index, route.prefix.addr(), route.prefix.prefix_len());
            let is_ipv4 = route.prefix.addr().is_ipv4();
            let gateway = route.gateway.filter(|it| it.is_ipv4() == is_ipv4);
            let gateway = gateway.map(Address::from).unwrap_or_default();
            self.next_hops.entry(key).or_insert(gateway);
        }
    }

    /// The one of `names` that the kernel gives new connections to, in either family.
    pub fn serving<'a>(&self, names: &'a [String]) -> Option<&'a String> {
        let up = names
            .iter()
            .filter_map(|name| Some((name, self.get(name, None)?)));
        Some(best_exit(up)?.0)
    }

    /// With no address, in either family.
    pub fn get(&self, name: &str, address: Option<IpAddr>) -> Option<Exit> {
        let in_family = |family| self.up.get(&exit_key(name, family)).copied();
        match address {
            Some(address) => in_family(family::of(address)),
            None => in_family(family::V4).or(in_family(family::V6)),
        }
    }

    pub fn next_hop(&self, ifindex: u32, destination: IpAddr) -> Address {
        let key = |net: IpNet| Prefix::new(ifindex, net.addr(), net.prefix_len());
        let found = enclosing(destination.into()).find_map(|net| self.next_hops.get(&key(net)));
        let gateway = found.copied().filter(|gateway| !gateway.is_unset());
        gateway.unwrap_or(destination.into())
    }
}

pub(crate) fn exit_key(name: &str, family: u8) -> ExitKey {
    ExitKey {
        exit: id_of(name),
        family: family.into(),
    }
}

/// The first that is up and trusted, else the first that is up.
pub fn best_exit<T>(exits: impl IntoIterator<Item = (T, Exit)>) -> Option<(T, Exit)> {
    exits.into_iter().min_by_key(|(_, exit)| exit.is_held_down)
}

//! Which exits are usable now, from which address, and by which next hop.

#![allow(clippy::result_large_err, reason = "an exit seldom fails")]

pub mod gateway;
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
    /// By a gateway exit's short id: the egress addresses that its flows may keep.
    pub egress_addresses: BTreeSet<(u32, IpAddr)>,
    /// The same, for the flows that this node forwards as a gateway.
    pub served_addresses: BTreeSet<(u32, IpAddr)>,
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
            ExitKind::Gateway(gateway) => {
                let link = self.network.link_named(&gateway.device);
                link.filter(|it| it.is_up && (self.is_hooked)(it.index))
                    .ok_or_else(|| {
                        warning(
                            codes::EXIT_NOT_READY,
                            format!("its device, {}, is not ready", gateway.device),
                        )
                    })
            }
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
            let facts = health
                .gateways()
                .find(|it| it.0 == name)
                .map(|it| it.1.clone());
            let device = env.device_of(exit).and_then(|link| match exit.gateway() {
                Some(_) if facts.is_none() => Err(warning(codes::EXIT_NOT_READY, "its gateways have not been asked yet")),
                None if !exit.source.is_empty() && sources(exit, link, env.network).is_empty() => {
                    let problem = warning(codes::SOURCE_MISSING, "the node holds none of its `source` addresses");
                    Err(problem.with_fix("add one to the interface, or give the exit a `gateway`, which can announce it"))
                }
                _ => Ok(link),
            });
            let device = health.combine(name, device);
            let is_held_down = health.judge(name, device.as_ref().err(), env.now);
            match (device, &exit.kind) {
                (Ok(link), ExitKind::Interface(_) | ExitKind::WireGuard { .. }) => {
                    exits.add(name, link, sources(exit, link, env.network), is_held_down);
                    exits.add_next_hops(link, env.network);
                }
                (Ok(link), ExitKind::Gateway(_)) => {
                    for address in facts.iter().flat_map(|it| &it.addresses) {
                        let exit = Exit {
                            address: Address::default(),
                            ifindex: link.index,
                            delivery: delivery::GATEWAY,
                            is_held_down: is_held_down.into(),
                            relay_port: 0,
                        };
                        exits.up.insert(exit_key(name, family::of(*address)), exit);
                    }
                }
                (Ok(link), ExitKind::Proxy(_)) => exits.add_proxy(name, link, env, is_held_down),
                (Err(cause), _) => warn(" is down", &cause),
            }
            if let Some(facts) = facts {
                let with_id = |address: IpAddr| (gateway::id_of(name), address);
                exits
                    .egress_addresses
                    .extend(facts.kept.into_iter().map(with_id));
                exits
                    .served_addresses
                    .extend(facts.served.into_iter().map(with_id));
                if let Some(link) = facts.device.and_then(|it| env.network.link_named(&it)) {
                    exits.add_next_hops(link, env.network);
                }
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

    fn add(&mut self, name: &str, link: &Link, addresses: Vec<IpAddr>, is_held_down: bool) {
        let delivery = delivery_of(link);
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
    }

    fn add_next_hops(&mut self, link: &Link, network: &Network) {
        if link.framing != Framing::Ethernet {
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

fn delivery_of(link: &Link) -> u8 {
    if link.framing == Framing::Ethernet {
        delivery::ETHERNET
    } else {
        delivery::LAYER3
    }
}

/// What the exit may send from by `link`, best first.
pub fn sources(exit: &byway_config::Exit, link: &Link, network: &Network) -> Vec<IpAddr> {
    if exit.source.is_empty() {
        let mut addresses = Vec::from_iter(link.source_addresses());
        addresses.sort_by_key(|address| is_link_local(*address));
        return addresses;
    }
    let is_held = |it: &IpAddr| link.tunnel_addresses.contains(it) || network.has_address(*it);
    exit.source.iter().copied().filter(is_held).collect()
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

//! Which exits can carry traffic now, from which address, and by which next hop.

mod health;
mod schedule;
pub mod tailscale;
pub mod wireguard;

use std::{cmp::Reverse, collections::BTreeMap, net::IpAddr, time::Duration};

use byway_config::{Config, ExitKind, ids::id_of, problem::Problem};
use byway_ebpf::{
    address::{Address, family},
    flow::delivery,
    relay,
    routing::{Exit, ExitKey, Prefix},
};
use ipnet::IpNet;

pub use self::{
    health::{CheckReport, CheckResult, Facts, Health, HealthCheck},
    schedule::{PATIENCE, ProbeSchedule},
    tailscale::{CHART_TAILSCALE_DEVICE, TAILSCALE_DEVICE, TailscaleStatus},
};
use crate::endpoints::network::{Framing, Link, LinkKind, Network, RELAY, is_link_local};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Exits {
    pub up: BTreeMap<ExitKey, Exit>,
    /// For Ethernet-like exits. An unset address means that the prefix is on the link.
    pub next_hops: BTreeMap<Prefix, Address>,
    pub problems: Vec<Problem>,
}

/// What decides whether an exit is up, beside its [`Health`].
pub struct Surroundings<'a> {
    pub network: &'a Network,
    /// An exit counts only once it is hooked, since nothing would hand its replies back.
    pub is_hooked: &'a dyn Fn(u32) -> bool,
    /// Where the relay listens, if it does.
    pub relay_port: Option<u16>,
    pub now: Duration,
}

impl Surroundings<'_> {
    fn device_of(&self, exit: &byway_config::Exit) -> Result<&Link, String> {
        match &exit.kind {
            ExitKind::Interface(name) => self.tunnel(
                name,
                "does not exist; start the tunnel, or correct `interface`",
            ),
            ExitKind::WireGuard { device, .. } => self.tunnel(device, "is not made yet"),
            ExitKind::Proxy(_) => self.relay(),
        }
    }

    fn relay(&self) -> Result<&Link, String> {
        let pair = self
            .network
            .own_pair(RELAY)
            .filter(|_| self.relay_port.is_some());
        let device = pair
            .map(|[near, _]| near)
            .filter(|near| near.is_up && (self.is_hooked)(near.index));
        device.ok_or_else(|| format!("the relay's device, {}, is not ready", RELAY.near))
    }

    fn tunnel(&self, name: &str, if_missing: &str) -> Result<&Link, String> {
        let trouble = match self.network.link_named(name) {
            None => if_missing,
            Some(link) if link.kind == LinkKind::Loopback || link.framing == Framing::Unknown => {
                "is not a tun, WireGuard or Ethernet-like device"
            }
            Some(link) if !link.is_up => "is down",
            Some(link) if link.source_addresses().next().is_none() => "has no address",
            Some(link) if !(self.is_hooked)(link.index) => "has no hooks",
            Some(link) => return Ok(link),
        };
        Err(format!("interface {name} {trouble}"))
    }
}

impl Exits {
    /// By their devices alone.
    pub fn of(config: &Config, network: &Network, is_hooked: impl Fn(u32) -> bool) -> Self {
        let around = Surroundings {
            network,
            is_hooked: &is_hooked,
            relay_port: None,
            now: Duration::ZERO,
        };
        Self::judge(config, &mut Health::default(), &around)
    }

    /// Also notes in `health` which exits have gone down or come back.
    pub fn judge(config: &Config, health: &mut Health, around: &Surroundings<'_>) -> Self {
        let mut exits = Self::default();
        for (name, exit) in &config.exits {
            let mut warn = |message| {
                let problem = Problem::warning(Default::default(), exit.place.clone(), message);
                exits.problems.push(problem)
            };
            for warning in health.results(name).flat_map(|it| &it.warnings) {
                warn(format!("exit `{name}`: {warning}"));
            }
            // A tunnel knows best why its device is unfit, and an unfit device fails any probe.
            let device = match health.tunnel_trouble(name) {
                Some(trouble) => Err(trouble.to_owned()),
                None => around.device_of(exit),
            };
            let device = device.and_then(|link| match health.trouble(name) {
                Some(trouble) => Err(trouble.to_owned()),
                None => Ok(link),
            });
            let is_held_down = health.judge(name, device.as_ref().err(), around.now);
            match (device, &exit.kind) {
                (Ok(link), ExitKind::Interface(_) | ExitKind::WireGuard { .. }) => {
                    exits.add(name, link, around.network, is_held_down)
                }
                (Ok(link), ExitKind::Proxy(_)) => exits.add_proxy(name, link, around, is_held_down),
                (Err(trouble), _) => warn(format!("exit `{name}` is down: {trouble}")),
            }
        }
        exits
    }

    fn add_proxy(
        &mut self,
        name: &str,
        link: &Link,
        around: &Surroundings<'_>,
        is_held_down: bool,
    ) {
        for family in [family::V4, family::V6] {
            let listener = relay::address(family, relay::host::RELAY);
            if around
                .network
                .own_addresses()
                .any(|own| own == listener.to_ip(family))
            {
                let exit = Exit {
                    address: listener,
                    ifindex: link.index,
                    delivery: delivery::RELAY,
                    is_held_down: is_held_down.into(),
                    relay_port: around.relay_port.unwrap_or_default(),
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
        let mut routes: Vec<_> = network
            .routes
            .iter()
            .filter(|route| route.ifindex == link.index)
            .collect();
        routes.sort_by_key(|route| (Reverse(route.is_main), route.metric));
        for route in routes {
            let key = Prefix::new(link.index, route.prefix.addr(), route.prefix.prefix_len());
            let gateway = route
                .gateway
                .filter(|gateway| gateway.is_ipv4() == route.prefix.addr().is_ipv4());
            self.next_hops
                .entry(key)
                .or_insert(gateway.map(Address::from).unwrap_or_default());
        }
    }

    /// The one of `names` that the kernel gives new connections to, in either family.
    pub fn serving<'a>(&self, names: &'a [String]) -> Option<&'a String> {
        let hold_down = |name: &String| {
            let in_family = |family| self.up.get(&exit_key(name, family));
            let exit = in_family(family::V4).or(in_family(family::V6));
            exit.map(|exit| exit.is_held_down)
        };
        let up = names
            .iter()
            .filter_map(|name| Some((hold_down(name)?, name)));
        up.min_by_key(|(hold_down, _)| *hold_down)
            .map(|(_, name)| name)
    }

    pub fn next_hop(&self, ifindex: u32, destination: IpAddr) -> Address {
        let found = enclosing(destination).find_map(|net| {
            self.next_hops
                .get(&Prefix::new(ifindex, net.addr(), net.prefix_len()))
        });
        found
            .copied()
            .filter(|gateway| !gateway.is_unset())
            .unwrap_or(destination.into())
    }
}

pub(crate) fn exit_key(name: &str, family: u8) -> ExitKey {
    ExitKey {
        exit: id_of(name),
        family: family.into(),
    }
}

/// Every prefix that holds `address`, longest first.
fn enclosing(address: IpAddr) -> impl Iterator<Item = IpNet> {
    std::iter::successors(Some(IpNet::from(address)), IpNet::supernet)
}

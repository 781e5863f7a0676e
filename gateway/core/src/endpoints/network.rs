//! The node's network, as the kernel describes it.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;

/// A veth pair that byway makes.
#[derive(Clone, Copy, Debug)]
pub struct OwnPair<'a> {
    /// The end that gets the hooks.
    pub near: &'a str,
    pub far: &'a str,
}

/// The fallback device, for first packets that would otherwise reach no uplink hook.
pub const FALLBACK_PAIR: OwnPair = OwnPair {
    near: FALLBACK,
    far: "byway1",
};
pub const FALLBACK: &str = "byway0";
/// For proxies. The relay listens on the far end.
pub const RELAY: OwnPair = OwnPair {
    near: "byway-proxy",
    far: "byway-relay",
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Network {
    pub links: BTreeMap<u32, Link>,
    /// Unicast routes of every table but byway's own; one entry for each next hop.
    pub routes: Vec<KernelRoute>,
    /// The blackhole, unreachable and prohibit routes of the main table.
    pub dead_ends: Vec<IpNet>,
    /// The IPv4 routes of tailscaled's own table.
    pub tailscale_routes: BTreeMap<IpNet, RouteTarget>,
    /// The other nodes, as the CNI's VXLAN devices know them.
    pub vxlan_peers: Vec<IpAddr>,
    /// It grows whenever a route or an ip rule that leads to the fallback device may have been lost.
    pub fallback_losses: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RouteTarget {
    Device(u32),
    /// On to the next ip rule.
    Throw,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// The kernel takes these wherever it takes the name, except in ip rules, `/proc` and `/sys`.
    pub alt_names: Vec<String>,
    pub kind: LinkKind,
    pub framing: Framing,
    /// Set up, and with a carrier.
    pub is_up: bool,
    pub mtu: u32,
    /// Zeros on a device that has none.
    pub mac: [u8; 6],
    /// The bridge or bond that it is a port of.
    pub controller: Option<u32>,
    /// A veth's other end, if that is in another network namespace.
    pub peer: Option<Peer>,
    pub addresses: Vec<LinkAddress>,
    /// The `Address` of a `wireguard:` exit. It is the node's only inside the tunnel.
    pub tunnel_addresses: Vec<IpAddr>,
    /// Where a VXLAN device sends its own packets from.
    pub local: Option<IpAddr>,
    /// Where a kernel tunnel sends its own packets.
    pub remote: Option<IpAddr>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum LinkKind {
    Loopback,
    Veth,
    Bridge,
    /// A network card, or a bond or VLAN on one.
    Wire,
    /// A shaper's device, which a packet meets before the firewall does.
    Ifb,
    Vrf,
    Netkit,
    OpenVswitch,
    Xfrm,
    #[default]
    Other,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Framing {
    #[default]
    Ethernet,
    Layer3,
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Peer {
    pub netns: i32,
    pub index: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkAddress {
    pub net: IpNet,
    /// Fit to be an exit's source: not IPv6 link-local, host-scoped, secondary, temporary, or refused
    /// as a duplicate.
    pub is_usable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelRoute {
    pub prefix: IpNet,
    pub ifindex: u32,
    pub gateway: Option<IpAddr>,
    pub is_main: bool,
    pub metric: u32,
}

impl Link {
    /// By its name or an alternative name. No two links share either.
    pub fn is_named(&self, name: &str) -> bool {
        self.name == name || self.alt_names.iter().any(|it| it == name)
    }

    pub fn is_exclusive_to(&self, exit: &byway_config::Exit) -> bool {
        let is_its = |exit: &byway_config::Exit| exit.device().is_some_and(|it| self.is_named(it));
        exit.exclusive && (is_its(exit) || exit.tunnel_on_gateway().as_ref().is_some_and(is_its))
    }

    /// If it is a gateway exit's own device: that exit's short id.
    pub fn gateway_exit(&self) -> Option<u32> {
        let digits = self
            .name
            .strip_prefix("bygw")
            .filter(|it| it.len() == 8 && self.kind == LinkKind::Veth)?;
        u32::from_str_radix(digits, 16).ok()
    }

    pub fn has_address(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|own| own.net.addr() == address)
    }

    pub fn usable_addresses(&self) -> impl Iterator<Item = IpNet> {
        let usable = self.addresses.iter().filter(|it| it.is_usable);
        usable.map(|it| it.net)
    }

    /// What it may send from as an exit, best first.
    pub fn source_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let usable = self.usable_addresses().map(|net| net.addr());
        self.tunnel_addresses.iter().copied().chain(usable)
    }
}

impl Network {
    pub fn link_named(&self, name: &str) -> Option<&Link> {
        self.links.values().find(|link| link.is_named(name))
    }

    /// The near and the far end, unless a user's device has one of those names.
    pub fn own_pair(&self, pair: OwnPair) -> Option<[&Link; 2]> {
        let end = |name| {
            self.link_named(name)
                .filter(|link| link.kind == LinkKind::Veth && link.peer.is_none())
        };
        Some([end(pair.near)?, end(pair.far)?])
    }

    /// Where tailscaled's routes lead, whatever its name.
    pub fn tailscale_device(&self) -> Option<&Link> {
        (self.tailscale_routes.values()).find_map(|target| match target {
            RouteTarget::Device(index) => self.links.get(index),
            RouteTarget::Throw => None,
        })
    }

    /// Whether `ifindex` is tailscaled's device, and its routes leave `address` out.
    pub fn tailnet_lacks(&self, ifindex: u32, address: IpAddr) -> bool {
        let covers = |it: &KernelRoute| it.ifindex == ifindex && it.prefix.contains(&address);
        self.tailscale_device()
            .is_some_and(|it| it.index == ifindex)
            && !self.routes.iter().any(covers)
    }

    pub fn own_addresses(&self) -> impl Iterator<Item = IpAddr> {
        let addresses = self.links.values().flat_map(|link| &link.addresses);
        addresses.map(|address| address.net.addr())
    }

    pub fn has_address(&self, address: IpAddr) -> bool {
        self.own_addresses().any(|own| own == address)
    }

    /// Those of the main table.
    pub fn default_routes(&self) -> impl Iterator<Item = &KernelRoute> {
        let routes = self.routes.iter();
        routes.filter(|route| route.is_main && route.prefix.prefix_len() == 0)
    }

    pub fn has_default_route(&self, family: u8) -> bool {
        self.default_routes()
            .any(|route| byway_ebpf::address::family::of(route.prefix.addr()) == family)
    }
}

pub fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

pub(crate) fn has_family_of(address: &IpAddr, addresses: &[IpAddr]) -> bool {
    addresses.iter().any(|it| it.is_ipv4() == address.is_ipv4())
}

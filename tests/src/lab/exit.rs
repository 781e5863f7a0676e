//! Exits, and the servers behind them.

use std::{env, net::Ipv4Addr};

use super::{
    Dual, Host, Lab, Process,
    addresses::{NODE, PRIVATE, PRIVATE_NET, PUBLIC_NET, exit_link, server_link, transport_link},
    ipsec,
    wireguard::Tunnel,
};

/// If this variable is set, every WireGuard exit is the kernel's.
pub const KERNEL_WIREGUARD: &str = "BYWAY_KERNEL_WIREGUARD";
/// The far end of the exit's link, where that is a veth.
const FAR_DEVICE: &str = "node";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExitKind {
    /// A wireguard-go tun. The node has no route into it.
    WireGuard,
    /// The same with the kernel's own WireGuard, which the guests of [`crate::vm`] have.
    KernelWireGuard,
    /// An xfrm interface, which only the guests have. The node has no route into it.
    Ipsec,
    /// A veth to a router. The node's only route by it is a default that the uplink's outranks.
    Ethernet,
    /// A veth straight to the servers, with [`PRIVATE`] on the link and no other private address.
    OnLink,
}

pub struct Exit {
    pub interface: String,
    /// The node's address on the exit. [`Exit::create`] applies it.
    pub address: Dual,
    /// [`Exit::create`] applies it.
    pub mtu: u16,
    /// The far end of the link. Its device toward the servers is `servers`.
    pub router: Host,
    pub router_address: Dual,
    /// Answers for [`PRIVATE_NET`] and [`PUBLIC_NET`]. Its name is `behind-INTERFACE`.
    pub servers: Host,
    kind: ExitKind,
    number: u8,
    node: Host,
    tunnel: Option<Tunnel>,
    node_daemon: Option<Process>,
}

impl Exit {
    pub(super) fn new(lab: &Lab, kind: ExitKind, interface: &str, number: u8) -> Self {
        let kind = match kind {
            ExitKind::WireGuard if env::var_os(KERNEL_WIREGUARD).is_some() => {
                ExitKind::KernelWireGuard
            }
            other => other,
        };
        let servers = lab.host(&format!("behind-{interface}"));
        servers.answer_for(PUBLIC_NET);
        let (router, router_address) = if kind == ExitKind::OnLink {
            (servers.clone(), PRIVATE)
        } else {
            servers.answer_for(PRIVATE_NET);
            // A local route is not enough for IPv6 to send errors from this address.
            servers.ip(&format!("address add {} dev lo", PRIVATE.v6));
            let router = lab.host(&format!("router-{interface}"));
            put_behind(&router, &servers, server_link(number));
            (router, exit_link(number))
        };
        let is_tunnel = matches!(kind, ExitKind::WireGuard | ExitKind::KernelWireGuard);
        if kind == ExitKind::Ipsec {
            ipsec::listen(&lab.internet, &router, number);
        }
        Self {
            interface: interface.to_owned(),
            address: router_address.sibling(2),
            mtu: if is_tunnel || kind == ExitKind::Ipsec {
                1280
            } else {
                1500
            },
            tunnel: is_tunnel.then(|| Tunnel::listen(kind, &lab.internet, &router, number)),
            node_daemon: None,
            router,
            router_address,
            servers,
            kind,
            number,
            node: lab.node.clone(),
        }
    }

    /// Makes the device on the node, with a new index each time.
    pub fn create(&mut self) {
        let (node, interface, mtu) = (&self.node, &self.interface, self.mtu);
        if let Some(tunnel) = &self.tunnel {
            self.node_daemon = tunnel.dial(node, interface, mtu);
            node.ip(&self.address_commands("add"));
            return;
        }
        if self.kind == ExitKind::Ipsec {
            ipsec::dial(node, interface, mtu, self.number);
            node.ip(&self.address_commands("add"));
            return;
        }
        node.wire(interface, &self.router, FAR_DEVICE);
        self.router.bring_up(FAR_DEVICE, self.router_address);
        node.ip(&format!("link set dev {interface} mtu {mtu} up"));
        self.router.wait_for_link(FAR_DEVICE);
        node.wait_for_link(interface);
        node.ip(&(self.address_commands("add") + &self.route_commands()));
    }

    /// Removes the device from the node.
    pub fn delete(&mut self) {
        self.node.ip(&format!("link delete dev {}", self.interface));
        self.node_daemon = None;
    }

    /// Gives the device another address in the same subnet.
    pub fn renumber(&mut self, host: u8) {
        let delete = self.address_commands("delete");
        self.address = self.address.sibling(host);
        let add = self.address_commands("add");
        self.node.ip(&(delete + &add + &self.route_commands()));
    }

    pub fn set_mtu(&mut self, mtu: u16) {
        self.mtu = mtu;
        let interface = &self.interface;
        self.node.ip(&format!("link set dev {interface} mtu {mtu}"));
    }

    /// The router's end of the exit's link.
    pub fn far_device(&self) -> &str {
        self.tunnel.as_ref().map_or(FAR_DEVICE, Tunnel::far_device)
    }

    fn address_commands(&self, verb: &str) -> String {
        let (interface, Dual { v4, v6 }) = (&self.interface, self.address);
        let (bits4, bits6) = match self.kind {
            ExitKind::WireGuard | ExitKind::KernelWireGuard | ExitKind::Ipsec => (32, 128),
            ExitKind::Ethernet | ExitKind::OnLink => (24, 64),
        };
        format!(
            "address {verb} {v4}/{bits4} dev {interface}
             address {verb} {v6}/{bits6} dev {interface} nodad\n"
        )
    }

    fn route_commands(&self) -> String {
        if self.kind != ExitKind::Ethernet {
            return String::new();
        }
        let (interface, Dual { v4, v6 }) = (&self.interface, self.router_address);
        let metric = 2000 + u32::from(self.number);
        format!(
            "route replace 0.0.0.0/0 via {v4} dev {interface} metric {metric}
             route replace ::/0 via {v6} dev {interface} metric {metric}\n"
        )
    }
}

/// Wires a tunnel's `router` to the internet, and gives its address there.
pub(super) fn put_on_internet(internet: &Host, router: &Host, number: u8) -> Ipv4Addr {
    let (device, link) = (format!("far{number}"), transport_link(number));
    internet.wire(&device, router, "internet");
    internet.bring_up(&device, link);
    router.bring_up("internet", link.sibling(2));
    router.ip(&format!("route add {} via {}", NODE.v4, link.v4));
    link.sibling(2).v4
}

fn put_behind(router: &Host, servers: &Host, link: Dual) {
    let far = link.sibling(2);
    router.become_gateway("servers", servers, far);
    let routes = [PRIVATE_NET, PUBLIC_NET].map(|net| {
        format!(
            "route add {} via {}\nroute add {} via {}\n",
            net.v4, far.v4, net.v6, far.v6
        )
    });
    router.ip(&routes.concat());
}

//! The address plan.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() {
            Self::V4
        } else {
            Self::V6
        }
    }
}

/// An address in each family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dual {
    pub v4: Ipv4Addr,
    pub v6: Ipv6Addr,
}

impl Dual {
    /// The IPv6 address is `v6_prefix` followed by the last byte of `v4`.
    pub const fn new(v4: [u8; 4], v6_prefix: [u16; 3]) -> Self {
        let ([a, b, c, host], [x, y, z]) = (v4, v6_prefix);
        Self {
            v4: Ipv4Addr::new(a, b, c, host),
            v6: Ipv6Addr::new(x, y, z, 0, 0, 0, 0, host as u16),
        }
    }

    /// Another host in the same /24 and /64.
    pub const fn sibling(self, host: u8) -> Self {
        let ([a, b, c, _], [x, y, z, ..]) = (self.v4.octets(), self.v6.segments());
        Self::new([a, b, c, host], [x, y, z])
    }

    pub fn of(self, family: Family) -> IpAddr {
        match family {
            Family::V4 => self.v4.into(),
            Family::V6 => self.v6.into(),
        }
    }

    pub fn at(self, family: Family, port: u16) -> SocketAddr {
        SocketAddr::new(self.of(family), port)
    }

    pub fn both(self) -> [IpAddr; 2] {
        [self.v4.into(), self.v6.into()]
    }
}

/// A prefix in each family.
#[derive(Clone, Copy, Debug)]
pub struct DualNet {
    pub v4: &'static str,
    pub v6: &'static str,
}

pub const ANY: Dual = Dual::new([0; 4], [0; 3]);

pub const POD_NET: DualNet = DualNet {
    v4: "10.244.0.0/16",
    v6: "fd00:244::/32",
};
pub const POD_GATEWAY: Dual = Dual::new([10, 244, 1, 1], [0xfd00, 0x244, 1]);

pub const SERVICE_NET: DualNet = DualNet {
    v4: "10.96.0.0/12",
    v6: "fd00:96::/108",
};
pub const SERVICE: Dual = Dual::new([10, 96, 0, 10], [0xfd00, 0x96, 0]);

/// The two ends of the uplink.
pub const NODE: Dual = Dual::new([192, 0, 2, 2], [0x2001, 0xdb8, 0]);
pub const INTERNET: Dual = NODE.sibling(1);

/// Answered by the internet, and also behind every exit.
pub const PUBLIC_NET: DualNet = DualNet {
    v4: "198.51.100.0/24",
    v6: "2001:db8:100::/48",
};
pub const PUBLIC: Dual = Dual::new([198, 51, 100, 7], [0x2001, 0xdb8, 0x100]);
pub const RESOLVER: Dual = PUBLIC.sibling(53);

/// Answered only behind an exit.
pub const PRIVATE_NET: DualNet = DualNet {
    v4: "100.64.0.0/16",
    v6: "fd7a:115c:a1e0::/48",
};
pub const PRIVATE: Dual = Dual::new([100, 64, 0, 7], [0xfd7a, 0x115c, 0xa1e0]);

/// The router's end of an exit's link.
pub(super) const fn exit_link(exit: u8) -> Dual {
    Dual::new([100, 65, exit, 1], [0xfd00, 0x65, exit as u16])
}

/// The router's end of its link to the servers.
pub(super) const fn server_link(exit: u8) -> Dual {
    Dual::new([100, 66, exit, 1], [0xfd00, 0x66, exit as u16])
}

/// The internet's end of its link to a WireGuard router.
pub(super) const fn transport_link(exit: u8) -> Dual {
    Dual::new([198, 18, exit, 1], [0x2001, 0xdb8, 0x1800 + exit as u16])
}

//! Addresses and connection tuples, one shape for both IP families.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use bytemuck::{Pod, Zeroable};

pub mod family {
    pub const V4: u8 = 0;
    pub const V6: u8 = 1;

    pub fn of(address: core::net::IpAddr) -> u8 {
        if address.is_ipv4() { V4 } else { V6 }
    }
}

pub mod protocol {
    /// ICMP echo, in either family.
    pub const PING: u8 = 1;
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
}

/// The bytes as on the wire. IPv4 takes the first four, and the rest are zero.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Pod, Zeroable)]
pub struct Address(pub u64, pub u64);

impl Address {
    #[inline(always)]
    pub fn from_v4(wire: u32) -> Self {
        Self(bytemuck::cast([wire, 0]), 0)
    }

    #[inline(always)]
    pub fn v4(self) -> u32 {
        bytemuck::cast::<u64, [u32; 2]>(self.0)[0]
    }

    #[inline(always)]
    pub fn is_unset(self) -> bool {
        self.0 | self.1 == 0
    }

    pub fn to_ip(self, family: u8) -> IpAddr {
        match family {
            family::V4 => Ipv4Addr::from(self.v4().to_ne_bytes()).into(),
            _ => Ipv6Addr::from(bytemuck::cast::<Self, [u8; 16]>(self)).into(),
        }
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => Self::from_v4(u32::from_ne_bytes(address.octets())),
            IpAddr::V6(address) => bytemuck::cast(address.octets()),
        }
    }
}

/// One direction of a connection. A ping's id is the port of the side that asks.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Tuple {
    pub source: Address,
    pub destination: Address,
    pub source_port: u16,
    pub destination_port: u16,
    pub protocol: u8,
    pub family: u8,
    /// In a key: where the tuple is seen, one of [`crate::flow::side`].
    pub side: u8,
    /// In a key: the flow takes DNS queries to an exit's resolver, and no other packet may find it.
    pub is_for_lookups: u8,
}

impl Tuple {
    #[inline(always)]
    pub fn reversed(&self, side: u8) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
            source_port: self.destination_port,
            destination_port: self.source_port,
            side,
            ..*self
        }
    }

    pub fn tcp(from: SocketAddr, to: SocketAddr, side: u8) -> Self {
        let (source, destination) = (from.ip().to_canonical(), to.ip().to_canonical());
        Self {
            source: source.into(),
            destination: destination.into(),
            source_port: from.port(),
            destination_port: to.port(),
            protocol: protocol::TCP,
            family: family::of(source),
            side,
            is_for_lookups: 0,
        }
    }

    pub fn sender(&self) -> SocketAddr {
        SocketAddr::new(self.source.to_ip(self.family), self.source_port)
    }

    pub fn receiver(&self) -> SocketAddr {
        SocketAddr::new(self.destination.to_ip(self.family), self.destination_port)
    }
}

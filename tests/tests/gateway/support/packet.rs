//! Single packets: captured as they reach a host, or sent exactly as built.

use std::{
    io::Read,
    net::{IpAddr, SocketAddr},
};

use etherparse::{
    IpHeaders, LaxNetSlice, LaxSlicedPacket, PacketBuilder, PacketBuilderStep, TcpOptionElement,
    TransportSlice, checksum::Sum16BitWords,
};
use nix::sys::socket::{setsockopt, sockopt::RcvBufForce};
use socket2::{Domain, Protocol};

use super::*;

/// Every packet of one family that reaches a host.
pub struct Capture(Socket);

impl Capture {
    pub fn new(host: &Host, family: Family) -> Self {
        Self::of_type(host, if family == V4 { 0x0800 } else { 0x86dd })
    }

    /// Also frames that hold no IP packet.
    pub fn of_everything(host: &Host) -> Self {
        Self::of_type(host, libc::ETH_P_ALL as u16)
    }

    fn of_type(host: &Host, ether_type: u16) -> Self {
        let protocol = Protocol::from(i32::from(ether_type.to_be()));
        let socket = host.enter(|| Socket::new(Domain::PACKET, Type::DGRAM, Some(protocol)));
        let socket = socket.unwrap();
        setsockopt(&socket, RcvBufForce, &(16 << 20)).unwrap();
        socket.set_nonblocking(true).unwrap();
        Self(socket)
    }

    /// What has arrived since the last look.
    pub fn arrived(&self) -> impl Iterator<Item = Packet> {
        let mut buffer = vec![0; 1 << 17];
        std::iter::from_fn(move || {
            let length = (&self.0).read(&mut buffer).ok()?;
            Some(Packet(buffer[..length].to_vec()))
        })
    }

    /// Waits for a packet that is `wanted`, and discards those before it.
    #[track_caller]
    pub fn first(&self, what: &str, wanted: impl Fn(&Packet) -> bool) -> Packet {
        wait_for(what, || self.arrived().find(&wanted))
    }
}

fn ip_header(from: SocketAddr, to: SocketAddr) -> PacketBuilderStep<IpHeaders> {
    match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => PacketBuilder::ipv4(from.octets(), to.octets(), 64),
        (IpAddr::V6(from), IpAddr::V6(to)) => PacketBuilder::ipv6(from.octets(), to.octets(), 64),
        _ => panic!("{from} and {to} differ in family"),
    }
}

/// An IP packet, possibly cut short.
#[derive(Debug)]
pub struct Packet(pub Vec<u8>);

impl Packet {
    pub fn udp(from: SocketAddr, to: SocketAddr, payload: &[u8]) -> Self {
        let mut bytes = Vec::new();
        let udp = ip_header(from, to).udp(from.port(), to.port());
        udp.write(&mut bytes, payload).unwrap();
        Self(bytes)
    }

    /// With numbers that are all but surely outside the connection's windows.
    pub fn stray_reset(from: SocketAddr, to: SocketAddr) -> Self {
        let mut bytes = Vec::new();
        let tcp = ip_header(from, to).tcp(from.port(), to.port(), 12_345, 0);
        tcp.rst().ack(54_321).write(&mut bytes, &[]).unwrap();
        Self(bytes)
    }

    /// The kernel fills in an IPv4 header's length and checksum, and changes nothing else.
    pub fn send_from(&self, host: &Host) {
        let to = self.destination();
        let raw = Some(Protocol::from(libc::IPPROTO_RAW));
        let socket = host.socket(Family::of(to), Type::RAW, raw);
        socket
            .send_to(&self.0, &SocketAddr::new(to, 0).into())
            .unwrap();
    }

    pub fn source(&self) -> IpAddr {
        self.ip_header().0
    }

    pub fn destination(&self) -> IpAddr {
        self.ip_header().1
    }

    pub fn ttl(&self) -> u8 {
        self.ip_header().2
    }

    /// The source and destination of a TCP or UDP packet.
    pub fn ends(&self) -> Option<(SocketAddr, SocketAddr)> {
        let (from, to) = match self.parsed().transport? {
            TransportSlice::Tcp(tcp) => (tcp.source_port(), tcp.destination_port()),
            TransportSlice::Udp(udp) => (udp.source_port(), udp.destination_port()),
            _ => return None,
        };
        Some((
            (self.source(), from).into(),
            (self.destination(), to).into(),
        ))
    }

    pub fn mss(&self) -> Option<u16> {
        let TransportSlice::Tcp(tcp) = self.parsed().transport? else {
            return None;
        };
        tcp.options_iterator().find_map(|option| match option {
            Ok(TcpOptionElement::MaximumSegmentSize(size)) => Some(size),
            _ => None,
        })
    }

    /// The packet that an ICMP error quotes.
    pub fn quoted(&self) -> Option<Self> {
        let quote = match self.parsed().transport? {
            TransportSlice::Icmpv4(icmp) if matches!(icmp.type_u8(), 3 | 11) => icmp.payload(),
            TransportSlice::Icmpv6(icmp) if icmp.type_u8() < 128 => icmp.payload(),
            _ => return None,
        };
        Some(Self(quote.to_vec()))
    }

    pub fn is_time_exceeded(&self) -> bool {
        match self.parsed().transport {
            Some(TransportSlice::Icmpv4(icmp)) => icmp.type_u8() == 11,
            Some(TransportSlice::Icmpv6(icmp)) => icmp.type_u8() == 3,
            _ => false,
        }
    }

    /// Checks the IPv4 header's checksum and the transport's.
    pub fn checksums(&self) -> Checksums {
        let parsed = self.parsed();
        let (pseudo_header, payload) = match parsed.net.as_ref().unwrap() {
            LaxNetSlice::Ipv4(ip) => {
                let header = Sum16BitWords::new().add_slice(ip.header().slice());
                if header.ones_complement() != 0 {
                    return Checksums::Wrong;
                }
                (&self.0[12..20], ip.payload())
            }
            LaxNetSlice::Ipv6(ip) => (&self.0[8..40], ip.payload()),
            LaxNetSlice::Arp(_) => unreachable!("an IP packet"),
        };
        let pseudo_header = Sum16BitWords::new()
            .add_slice(pseudo_header)
            .add_2bytes([0, payload.ip_number.0])
            .add_2bytes(u16::try_from(payload.payload.len()).unwrap().to_be_bytes());
        let (covered, field) = match parsed.transport {
            Some(TransportSlice::Icmpv4(icmp)) => (Sum16BitWords::new(), icmp.checksum()),
            Some(TransportSlice::Icmpv6(icmp)) => (pseudo_header, icmp.checksum()),
            Some(TransportSlice::Tcp(tcp)) => (pseudo_header, tcp.checksum()),
            Some(TransportSlice::Udp(udp)) => (pseudo_header, udp.checksum()),
            _ => panic!("no transport header in {self:?}"),
        };
        if covered.clone().add_slice(payload.payload).ones_complement() == 0 {
            Checksums::Complete
        } else if !covered.ones_complement().to_be() == field {
            Checksums::LeftToTheDevice
        } else {
            Checksums::Wrong
        }
    }

    fn ip_header(&self) -> (IpAddr, IpAddr, u8) {
        match self.parsed().net.unwrap() {
            LaxNetSlice::Ipv4(ip) => {
                let ip = ip.header();
                (
                    ip.source_addr().into(),
                    ip.destination_addr().into(),
                    ip.ttl(),
                )
            }
            LaxNetSlice::Ipv6(ip) => {
                let ip = ip.header();
                (
                    ip.source_addr().into(),
                    ip.destination_addr().into(),
                    ip.hop_limit(),
                )
            }
            LaxNetSlice::Arp(_) => unreachable!("an IP packet"),
        }
    }

    fn parsed(&self) -> LaxSlicedPacket<'_> {
        LaxSlicedPacket::from_ip(&self.0).unwrap()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksums {
    Complete,
    /// Offloaded: the field holds the sum of the pseudo-header, from which a device finishes it.
    LeftToTheDevice,
    Wrong,
}

//! Reading a packet's headers.

use bytemuck::{Pod, Zeroable};
pub use byway_ebpf::tcp;
use byway_ebpf::{
    address::{Address, Tuple, family, protocol},
    reason::Reason,
};

use super::{checksum::Sum, scratch::Scratch, skb::Skb};

const IGMP: u8 = 2;
pub const ICMP_V4: u8 = 1;
pub const ICMP_V6: u8 = 58;
pub const DONT_FRAGMENT: u16 = 0x4000;
pub const MORE_FRAGMENTS: u16 = 0x2000;
const MAX_EXTENSION_HEADERS: usize = 6;

#[repr(u8)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Nothing that a route can match.
    Other,
    Tcp,
    Udp,
    EchoRequest,
    EchoReply,
    IcmpError,
    LaterFragment,
    /// Such as SCTP, GRE or ESP. A route can only refuse it.
    OtherProtocol,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ipv4 {
    pub version_and_len: u8,
    pub class: u8,
    pub total_len: u16,
    pub id: u16,
    pub fragment: u16,
    pub ttl: u8,
    pub protocol: u8,
    pub checksum: u16,
    pub source: u32,
    pub destination: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ipv6 {
    pub version_and_flow: u32,
    pub payload_len: u16,
    pub next_header: u8,
    pub ttl: u8,
    pub source: Address,
    pub destination: Address,
}

/// A TCP header. Its first eight bytes also serve for UDP, ICMP and IPv6 extension headers.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Transport {
    pub source_port: u16,
    pub destination_port: u16,
    pub sequence: u32,
    pub ack: u32,
    pub data_offset: u8,
    pub flags: u8,
    pub window: u16,
    pub checksum: u16,
    pub urgent: u16,
}

#[repr(C)]
pub struct Packet {
    pub tuple: Tuple,
    pub ipv6: Ipv6,
    pub ipv4: Ipv4,
    pub transport: Transport,
    /// Where the IP and the transport header start.
    pub l3: u32,
    pub l4: u32,
    pub fragment_id: u32,
    /// How far into the TCP header the search for an option has come.
    pub option: u32,
    pub kind: Kind,
    pub is_first_fragment: bool,
    pub ttl: u8,
}

impl Packet {
    #[inline(always)]
    pub fn forget(&mut self) {
        self.kind = Kind::Other;
        self.is_first_fragment = false;
    }

    #[inline(always)]
    pub fn is_v4(&self) -> bool {
        self.tuple.family == family::V4
    }

    #[inline(always)]
    pub fn has_flag(&self, flag: u8) -> bool {
        self.kind == Kind::Tcp && self.transport.flags & flag != 0
    }

    #[inline(always)]
    pub fn is_syn(&self) -> bool {
        self.kind == Kind::Tcp
            && self.transport.flags & (tcp::SYN | tcp::ACK | tcp::RST) == tcp::SYN
    }

    /// For an ICMP error, whose type and code lie where a source port would.
    #[inline(always)]
    pub fn is_reassembly_timeout(&self) -> bool {
        self.transport.source_port.to_ne_bytes() == [if self.is_v4() { 11 } else { 3 }, 1]
    }

    /// Whether it could be the first packet of a connection.
    #[inline(always)]
    pub fn may_open(&self) -> bool {
        matches!(
            self.kind,
            Kind::Udp | Kind::EchoRequest | Kind::OtherProtocol
        ) || self.is_syn()
    }

    #[inline(always)]
    pub fn transport_header_len(&self) -> u32 {
        if self.kind == Kind::Tcp {
            u32::from(self.transport.data_offset >> 4) * 4
        } else {
            8
        }
    }

    /// For a packet that is yet to be segmented. Those of IPv6's BIG TCP have a header of eight bytes
    /// for their length, which their segments lack.
    #[inline(always)]
    pub fn segments_ip_header_len(&self) -> u32 {
        let is_jumbo = !self.is_v4() && self.ipv6.payload_len == 0 && self.ipv6.next_header == 0;
        self.l4 - self.l3 - 8 * u32::from(is_jumbo)
    }

    #[inline(always)]
    pub fn segment(&self, skb: Skb) -> tcp::Segment {
        tcp::Segment {
            flags: self.transport.flags,
            sequence: u32::from_be(self.transport.sequence),
            end: self.sequence_end(skb),
            ack: u32::from_be(self.transport.ack),
        }
    }

    /// The sequence number that follows this TCP segment.
    #[inline(always)]
    pub fn sequence_end(&self, skb: Skb) -> u32 {
        let data = skb
            .len()
            .wrapping_sub(self.l4 + self.transport_header_len());
        u32::from_be(self.transport.sequence)
            .wrapping_add(data)
            .wrapping_add(tcp::numbers_taken_by(self.transport.flags))
    }
}

/// Reads the packet whose IP header is at `l3`, and for an ICMP error the packet that it quotes.
#[inline(always)]
pub fn parse(skb: Skb, scratch: &mut Scratch, l3: u32) -> Result<(), Reason> {
    read(skb, &mut scratch.packet, l3, false)?;
    if scratch.packet.kind == Kind::IcmpError {
        scratch.quoted.forget();
        let quotes_a_flow = read(skb, &mut scratch.quoted, scratch.packet.l4 + 8, true).is_ok()
            && !matches!(
                scratch.quoted.kind,
                Kind::Other | Kind::IcmpError | Kind::LaterFragment | Kind::OtherProtocol
            )
            && scratch.quoted.tuple.source == scratch.packet.tuple.destination;
        if !quotes_a_flow {
            scratch.packet.kind = Kind::Other;
        }
    }
    Ok(())
}

#[inline(never)]
fn read(skb: Skb, packet: &mut Packet, l3: u32, is_quoted: bool) -> Result<(), Reason> {
    let tuple = &mut packet.tuple;
    (tuple.family, tuple.source_port, tuple.destination_port) = (skb.family(), 0, 0);
    packet.l3 = l3;
    if packet.is_v4() {
        read_ipv4(skb, packet)?
    } else {
        read_ipv6(skb, packet)?
    }
    if packet.kind == Kind::LaterFragment {
        Ok(())
    } else {
        read_transport(skb, packet, is_quoted)
    }
}

#[inline(always)]
fn read_ipv4(skb: Skb, packet: &mut Packet) -> Result<(), Reason> {
    skb.load_header::<20, _>(packet.l3, &mut packet.ipv4)?;
    let header = &packet.ipv4;
    packet.tuple.source = Address::from_v4(header.source);
    packet.tuple.destination = Address::from_v4(header.destination);
    packet.tuple.protocol = header.protocol;
    packet.ttl = header.ttl;
    packet.l4 = packet.l3 + u32::from(header.version_and_len & 0xf) * 4;
    if !(0x45..=0x4f).contains(&header.version_and_len) {
        return Err(Reason::Malformed);
    }
    let fragment = u16::from_be(header.fragment) & (DONT_FRAGMENT - 1);
    if fragment != 0 {
        packet.fragment_id = u32::from(header.id) | u32::from(header.protocol) << 16;
        packet.is_first_fragment = fragment == MORE_FRAGMENTS;
        if !packet.is_first_fragment {
            packet.kind = Kind::LaterFragment;
        }
    }
    Ok(())
}

#[inline(always)]
fn read_ipv6(skb: Skb, packet: &mut Packet) -> Result<(), Reason> {
    const HOP_BY_HOP: u8 = 0;
    const ROUTING: u8 = 43;
    const FRAGMENT: u8 = 44;
    const OPTIONS: u8 = 60;

    skb.load_header::<40, _>(packet.l3, &mut packet.ipv6)?;
    packet.tuple.source = packet.ipv6.source;
    packet.tuple.destination = packet.ipv6.destination;
    packet.tuple.protocol = packet.ipv6.next_header;
    packet.ttl = packet.ipv6.ttl;
    packet.l4 = packet.l3 + 40;
    for _ in 0..=MAX_EXTENSION_HEADERS {
        let current = packet.tuple.protocol;
        if !matches!(current, HOP_BY_HOP | ROUTING | FRAGMENT | OPTIONS) {
            return Ok(());
        }
        let [next, len] = load_first_eight(skb, packet)?;
        packet.tuple.protocol = next;
        if current != FRAGMENT {
            packet.l4 += (u32::from(len) + 1) * 8;
            continue;
        }
        packet.l4 += 8;
        packet.fragment_id = packet.transport.sequence;
        packet.is_first_fragment = u16::from_be(packet.transport.destination_port) >> 3 == 0;
        if !packet.is_first_fragment {
            packet.kind = Kind::LaterFragment;
            return Ok(());
        }
    }
    Err(Reason::Malformed)
}

/// Loads eight bytes at `l4` into `transport`, and returns the first two.
#[inline(always)]
fn load_first_eight(skb: Skb, packet: &mut Packet) -> Result<[u8; 2], Reason> {
    let bytes = bytemuck::cast_mut::<_, [u8; 20]>(&mut packet.transport);
    skb.load(
        packet.l4,
        bytes.first_chunk_mut::<8>().ok_or(Reason::Malformed)?,
    )?;
    Ok(packet.transport.source_port.to_ne_bytes())
}

#[inline(always)]
fn read_transport(skb: Skb, packet: &mut Packet, is_quoted: bool) -> Result<(), Reason> {
    let icmp = if packet.is_v4() { ICMP_V4 } else { ICMP_V6 };
    match packet.tuple.protocol {
        protocol::TCP if !is_quoted => {
            skb.load_header::<20, _>(packet.l4, &mut packet.transport)?;
            packet.kind = Kind::Tcp;
        }
        found @ (protocol::TCP | protocol::UDP) => {
            let [first_eight @ .., _, _, _] =
                bytemuck::must_cast_mut::<_, [u32; 5]>(&mut packet.transport);
            skb.load_header::<8, _>(packet.l4, first_eight)?;
            packet.kind = if found == protocol::TCP {
                Kind::Tcp
            } else {
                Kind::Udp
            };
        }
        found if found == icmp => return read_icmp(skb, packet),
        IGMP => return Ok(()),
        _ => {
            packet.kind = Kind::OtherProtocol;
            return Ok(());
        }
    }
    packet.tuple.source_port = u16::from_be(packet.transport.source_port);
    packet.tuple.destination_port = u16::from_be(packet.transport.destination_port);
    Ok(())
}

#[inline(always)]
fn read_icmp(skb: Skb, packet: &mut Packet) -> Result<(), Reason> {
    let [message, _code] = load_first_eight(skb, packet)?;
    let id = (u32::from_be(packet.transport.sequence) >> 16) as u16;
    packet.tuple.protocol = protocol::PING;
    match (packet.is_v4(), message) {
        (true, 8) | (false, 128) => {
            (packet.kind, packet.tuple.source_port) = (Kind::EchoRequest, id)
        }
        (true, 0) | (false, 129) => {
            (packet.kind, packet.tuple.destination_port) = (Kind::EchoReply, id)
        }
        (true, 3 | 11 | 12) | (false, 1..=4) => packet.kind = Kind::IcmpError,
        // The other requests: for a timestamp, information or an address mask.
        (true, 13 | 15 | 17) => (packet.kind, packet.tuple.protocol) = (Kind::OtherProtocol, 0),
        _ => {}
    }
    Ok(())
}

impl Ipv4 {
    /// Fills in the checksum of a header that has no options.
    #[inline(always)]
    pub fn seal(&mut self) {
        self.checksum = 0;
        self.checksum = Sum::of::<5>(bytemuck::must_cast_ref(self)).field();
    }
}

//! The packets that take the agent's responses to a client, as if from the server that it dialled.

use std::net::SocketAddr;

use byway_ebpf::dns::{Client, Handoff};
use etherparse::{IpHeaders, PacketBuilder, PacketBuilderStep, TcpHeader, TcpOptionElement};

const TTL: u8 = 64;
/// With the headers, it fits the least MTU that IPv6 allows.
pub(super) const SEGMENT_LEN: usize = 1200;

fn addressed(
    macs: [[u8; 6]; 2],
    from: SocketAddr,
    to: SocketAddr,
) -> Option<PacketBuilderStep<IpHeaders>> {
    let frame = PacketBuilder::ethernet2(macs[1], macs[0]);
    match (from, to) {
        (SocketAddr::V4(from), SocketAddr::V4(to)) => {
            Some(frame.ipv4(from.ip().octets(), to.ip().octets(), TTL))
        }
        (SocketAddr::V6(from), SocketAddr::V6(to)) => {
            Some(frame.ipv6(from.ip().octets(), to.ip().octets(), TTL))
        }
        _ => None,
    }
}

fn to_client(client: &Client) -> Option<PacketBuilderStep<IpHeaders>> {
    addressed(
        bytemuck::cast(client.origin.macs),
        client.tuple.receiver(),
        client.tuple.sender(),
    )
}

pub fn datagram(client: &Client, response: &[u8]) -> Option<Vec<u8>> {
    let packet = to_client(client)?.udp(client.tuple.destination_port, client.tuple.source_port);
    let mut frame = Vec::new();
    packet.write(&mut frame, response).ok()?;
    Some(frame)
}

/// `header` has the sequence number of the first byte. With no data, there is one segment.
pub(super) fn segments(client: &Client, mut header: TcpHeader, data: &[u8]) -> Vec<Vec<u8>> {
    (header.source_port, header.destination_port) =
        (client.tuple.destination_port, client.tuple.source_port);
    let segment = |piece: &[u8]| {
        let mut frame = Vec::new();
        to_client(client)?
            .tcp_header(header.clone())
            .write(&mut frame, piece)
            .ok()?;
        header.sequence_number = header.sequence_number.wrapping_add(piece.len() as u32);
        Some(frame)
    };
    data.chunks(SEGMENT_LEN)
        .chain(data.is_empty().then_some(data))
        .filter_map(segment)
        .collect()
}

/// As the client would send it.
pub(super) fn to_server(client: &Client, mut header: TcpHeader, data: &[u8]) -> Option<Vec<u8>> {
    let (tuple, [own, server]) = (
        client.tuple,
        bytemuck::cast::<_, [[u8; 6]; 2]>(client.origin.macs),
    );
    (header.source_port, header.destination_port) = (tuple.source_port, tuple.destination_port);
    let packet = addressed([server, own], tuple.sender(), tuple.receiver())?;
    let mut frame = Vec::new();
    packet.tcp_header(header).write(&mut frame, data).ok()?;
    Some(frame)
}

pub(super) fn tcp_header_of(handoff: &Handoff) -> Option<TcpHeader> {
    Some(
        TcpHeader::from_slice(bytemuck::bytes_of(&handoff.tcp_header))
            .ok()?
            .0,
    )
}

pub(super) fn timestamps_of(header: &TcpHeader) -> Option<(u32, u32)> {
    header
        .options_iterator()
        .flatten()
        .find_map(|option| match option {
            TcpOptionElement::Timestamp(own, echoed) => Some((own, echoed)),
            _ => None,
        })
}

/// A server's segment that the kernel has dropped, for one of the messages in it.
pub struct HeldSegment {
    header: TcpHeader,
    /// What comes before that message's body, from the first byte of the handoff on.
    before: Vec<u8>,
    /// How much of that the client has already.
    carried: usize,
    pub message_len: usize,
}

impl HeldSegment {
    /// Also gives as much of the message as the segment has.
    pub fn read<'a>(handoff: &Handoff, bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (before, message) = bytes.split_at_checked(handoff.message_at as usize + 2)?;
        let message_len = u16::from_be_bytes(*before.last_chunk()?).into();
        let header = TcpHeader {
            sequence_number: handoff.sequence.wrapping_add(handoff.carried),
            // The server sends its FIN again, after whatever else the segment held.
            fin: false,
            ..tcp_header_of(handoff)?
        };
        let (before, carried) = (before.to_vec(), handoff.carried as usize);
        let held = Self {
            header,
            before,
            carried,
            message_len,
        };
        Some((held, message.get(..message_len).unwrap_or(message)))
    }

    /// None if the client has a part of the server's own message.
    pub fn with_message(self, client: &Client, message: &[u8]) -> Vec<Vec<u8>> {
        let before = self.before.get(self.carried..);
        before.map_or_else(Vec::new, |it| {
            segments(client, self.header, &[it, message].concat())
        })
    }
}

//! The packet that takes the agent's response to the sender of a query.

use std::net::SocketAddr;

use byway_ebpf::dns::Miss;
use etherparse::PacketBuilder;

const TTL: u8 = 64;

/// An Ethernet frame from the resolver that the sender dialled.
pub fn reply_frame(miss: &Miss, response: &[u8]) -> Option<Vec<u8>> {
    let [destination, source] = bytemuck::cast(miss.origin.macs);
    let frame = PacketBuilder::ethernet2(source, destination);
    let (from, to) = (miss.tuple.receiver(), miss.tuple.sender());
    let packet = match (from, to) {
        (SocketAddr::V4(from), SocketAddr::V4(to)) => {
            frame.ipv4(from.ip().octets(), to.ip().octets(), TTL)
        }
        (SocketAddr::V6(from), SocketAddr::V6(to)) => {
            frame.ipv6(from.ip().octets(), to.ip().octets(), TTL)
        }
        _ => return None,
    };
    let mut bytes = Vec::new();
    packet
        .udp(from.port(), to.port())
        .write(&mut bytes, response)
        .ok()?;
    Some(bytes)
}

//! The Ethernet frames that the agent sends for gateway exits.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::Result;
use byway_ebpf::flow::Flow;
use etherparse::{ArpHardwareId, ArpOperation, ArpPacket, EtherType, PacketBuilder};

const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

/// Says that `mac` has the address from now on.
pub fn announcement(address: IpAddr, mac: [u8; 6]) -> Result<Vec<u8>> {
    match address {
        IpAddr::V4(address) => arp(mac, address, address),
        IpAddr::V6(address) => {
            let (overrides, body) = (
                [0x20, 0, 0, 0],
                [&address.octets()[..], &[2, 1], &mac].concat(),
            );
            discovery(mac, [address, ALL_NODES], (ADVERTISEMENT, overrides), &body)
        }
    }
}

/// Asks who has the address, and changes nobody's cache.
pub fn probe(address: IpAddr, mac: [u8; 6]) -> Result<Vec<u8>> {
    match address {
        IpAddr::V4(address) => arp(mac, Ipv4Addr::UNSPECIFIED, address),
        IpAddr::V6(address) => discovery(
            mac,
            [Ipv6Addr::UNSPECIFIED, solicited_node(address)],
            (SOLICITATION, [0; 4]),
            &address.octets(),
        ),
    }
}

/// The group in which neighbours ask for the address.
pub fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::from_bits(0xff02 << 112 | 0x1_ff00_0000 | address.to_bits() & 0xff_ffff)
}

fn arp(mac: [u8; 6], sender: Ipv4Addr, target: Ipv4Addr) -> Result<Vec<u8>> {
    let (sender, target) = (sender.octets(), target.octets());
    let packet = ArpPacket::new(
        ArpHardwareId::ETHERNET,
        EtherType::IPV4,
        ArpOperation::REQUEST,
        &mac,
        &sender,
        &[0; 6],
        &target,
    )?;
    let mut frame = Vec::new();
    PacketBuilder::ethernet2(mac, [0xff; 6])
        .arp(packet)
        .write(&mut frame)?;
    Ok(frame)
}

fn discovery(
    mac: [u8; 6],
    [from, group]: [Ipv6Addr; 2],
    (message, flags): (u8, [u8; 4]),
    body: &[u8],
) -> Result<Vec<u8>> {
    let ([.., a, b, c, d], mut frame) = (group.octets(), Vec::new());
    let packet = PacketBuilder::ethernet2(mac, [0x33, 0x33, a, b, c, d]).ipv6(
        from.octets(),
        group.octets(),
        255,
    );
    packet
        .icmpv6_raw(message, 0, flags)
        .write(&mut frame, body)?;
    Ok(frame)
}

/// An empty packet of the flow as it leaves this node, with its sequence numbers.
pub fn of_flow(flow: &Flow) -> Result<Vec<u8>> {
    let (from, to) = (flow.translated.sender(), flow.translated.receiver());
    let (link, mut frame) = (PacketBuilder::ethernet2([0; 6], [0; 6]), Vec::new());
    let packet = match (from.ip(), to.ip()) {
        (IpAddr::V4(from), IpAddr::V4(to)) => link.ipv4(from.octets(), to.octets(), 64),
        _ => link.ipv6(
            bytemuck::cast(flow.translated.source),
            bytemuck::cast(flow.translated.destination),
            64,
        ),
    };
    if flow.is_tcp() {
        packet
            .tcp(from.port(), to.port(), flow.sent_end, 0)
            .ack(flow.last_ack)
            .write(&mut frame, &[])?;
    } else {
        packet.udp(from.port(), to.port()).write(&mut frame, &[])?;
    }
    Ok(frame)
}

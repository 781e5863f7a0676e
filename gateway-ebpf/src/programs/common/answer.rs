//! Turning a packet into the TCP reset or ICMP error that answers it.

use core::mem::offset_of;

use byway_ebpf::{
    address::{Tuple, family, protocol},
    reason::Reason,
};

use super::{
    checksum::Sum,
    packet::{DONT_FRAGMENT, ICMP_V4, ICMP_V6, Ipv4, Ipv6, Kind, Transport, tcp},
    records::{Buffer, PAYLOAD_LEN, QUOTE_LEN},
    scratch::Scratch,
    skb::Skb,
};

pub const RESET: u8 = tcp::RST | tcp::ACK;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answer {
    Refusal,
    TooBig,
    NoRoute,
    NoProtocol,
    /// To a SYN: a reset that acknowledges nothing. conntrack ends its entry, and the sender ignores it.
    EndEntry,
}

/// The answer comes from the address that was dialled, which passes any reverse-path check that a
/// true reply would.
#[inline(never)]
pub fn turn_into(skb: Skb, scratch: &mut Scratch, answer: Answer) -> Result<(), Reason> {
    let packet = &scratch.packet;
    if !matches!(
        packet.kind,
        Kind::Tcp | Kind::Udp | Kind::EchoRequest | Kind::EchoReply | Kind::OtherProtocol
    ) || packet.has_flag(tcp::RST)
    {
        return Err(Reason::Malformed);
    }
    turn_round(skb, scratch)?;
    let (packet, l3) = (&scratch.packet, scratch.packet.l3);
    if matches!(answer, Answer::Refusal | Answer::EndEntry) && packet.kind == Kind::Tcp {
        let sequence = if packet.has_flag(tcp::ACK) {
            u32::from_be(packet.transport.ack)
        } else {
            0
        };
        let ack = packet.sequence_end(skb);
        let flags = if answer == Answer::Refusal {
            RESET
        } else {
            tcp::RST
        };
        write_segment(skb, scratch, l3, [sequence, ack], flags)
    } else {
        write_icmp_error(skb, scratch, answer)
    }
}

/// Swaps the Ethernet addresses, and leaves the answer's tuple in `scratch.target`.
#[inline(always)]
pub fn turn_round(skb: Skb, scratch: &mut Scratch) -> Result<(), Reason> {
    if scratch.packet.l3 != 0 {
        skb.reversed_macs(&mut scratch.buffer.macs)?;
        skb.store(0, &scratch.buffer.macs)?;
    }
    scratch.target = scratch.packet.tuple.reversed(0);
    Ok(())
}

/// Makes the packet an empty TCP segment with the tuple `scratch.target`.
#[inline(always)]
pub fn write_segment(
    skb: Skb,
    scratch: &mut Scratch,
    l3: u32,
    [sequence, ack]: [u32; 2],
    flags: u8,
) -> Result<(), Reason> {
    scratch.buffer.clear();
    let header = scratch
        .buffer
        .words
        .first_chunk_mut::<5>()
        .ok_or(Reason::Malformed)?;
    *bytemuck::must_cast_mut(header) = Transport {
        source_port: scratch.target.source_port.to_be(),
        destination_port: scratch.target.destination_port.to_be(),
        sequence: sequence.to_be(),
        ack: ack.to_be(),
        data_offset: 5 << 4,
        flags,
        window: 0,
        checksum: 0,
        urgent: 0,
    };
    scratch.target.protocol = protocol::TCP;
    replace(skb, &mut scratch.buffer, &scratch.target, l3, 20)
}

#[inline(always)]
fn write_icmp_error(skb: Skb, scratch: &mut Scratch, answer: Answer) -> Result<(), Reason> {
    let (is_v4, l3) = (scratch.packet.is_v4(), scratch.packet.l3);
    let quote_len = (skb.len() - l3).min(QUOTE_LEN as u32);
    scratch.buffer.clear();
    let quote = scratch
        .buffer
        .bytes()
        .last_chunk_mut::<QUOTE_LEN>()
        .ok_or(Reason::Malformed)?;
    skb.load_some(l3, quote, quote_len)?;
    let (message, code) = match (answer, is_v4) {
        (Answer::Refusal | Answer::EndEntry, true) => (3, 3),
        (Answer::TooBig, true) => (3, 4),
        (Answer::NoRoute, true) => (3, 0),
        (Answer::NoProtocol, true) => (3, 2),
        (Answer::Refusal | Answer::EndEntry, false) => (1, 4),
        (Answer::TooBig, false) => (2, 0),
        (Answer::NoRoute, false) => (1, 0),
        (Answer::NoProtocol, false) => (4, 1),
    };
    scratch.buffer.words[0] = u32::from_ne_bytes([message, code, 0, 0]);
    if answer == Answer::TooBig {
        scratch.buffer.words[1] = scratch.mtu.to_be();
    } else if answer == Answer::NoProtocol && !is_v4 {
        scratch.buffer.words[1] = (offset_of!(Ipv6, next_header) as u32).to_be();
    }
    scratch.target.protocol = if is_v4 { ICMP_V4 } else { ICMP_V6 };
    replace(skb, &mut scratch.buffer, &scratch.target, l3, 8 + quote_len)
}

/// Replaces everything from `l3` on by an IP header and the first `len` bytes of the buffer.
#[inline(never)]
pub fn replace(
    skb: Skb,
    buffer: &mut Buffer,
    tuple: &Tuple,
    l3: u32,
    len: u32,
) -> Result<(), Reason> {
    let mut sum = Sum::of(&buffer.words);
    if tuple.protocol != ICMP_V4 {
        sum = sum.plus_pseudo_header(tuple, len);
    }
    let halves = bytemuck::must_cast_mut::<_, [u16; PAYLOAD_LEN / 2]>(&mut buffer.words);
    halves[if tuple.protocol == protocol::TCP {
        8
    } else {
        1
    }] = sum.field();
    reshape(skb, buffer, tuple, l3, len)?;
    skb.store_some(skb.len() - len, buffer.bytes(), len)
}

/// Replaces everything from `l3` on by an IP header and room for `len` bytes.
#[inline(never)]
pub fn reshape(
    skb: Skb,
    buffer: &mut Buffer,
    tuple: &Tuple,
    l3: u32,
    len: u32,
) -> Result<(), Reason> {
    // The old packet may have left its checksum to the network card, which would then write into the
    // new one. Cutting out more than its headers is the one way to make the kernel forget that.
    const SLACK: u32 = 256;
    const TTL: u8 = 64;

    let l4 = l3 + if tuple.family == family::V4 { 20 } else { 40 };
    skb.resize(l4 + SLACK + len)?;
    skb.cut_after_ip_header(SLACK)?;
    if tuple.family == family::V4 {
        buffer.ipv4 = Ipv4 {
            version_and_len: 0x45,
            class: 0,
            total_len: (20 + len as u16).to_be(),
            id: 0,
            fragment: DONT_FRAGMENT.to_be(),
            ttl: TTL,
            protocol: tuple.protocol,
            checksum: 0,
            source: tuple.source.v4(),
            destination: tuple.destination.v4(),
        };
        buffer.ipv4.seal();
        skb.store_summed(l3, &buffer.ipv4)
    } else {
        buffer.ipv6 = Ipv6 {
            version_and_flow: (6u32 << 28).to_be(),
            payload_len: (len as u16).to_be(),
            next_header: tuple.protocol,
            ttl: TTL,
            source: tuple.source,
            destination: tuple.destination,
        };
        skb.store_summed(l3, &buffer.ipv6)
    }
}

//! NAT: rewriting addresses and ports.

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};
use byway_ebpf::{
    address::{Address, Tuple},
    flow::side,
    reason::Reason,
};

use crate::common::{
    checksum::Sum,
    packet::{Kind, Packet},
    scratch::Scratch,
    skb::Skb,
};

/// Gives the packet the tuple `scratch.target`, and takes `hops` off its TTL.
#[inline(always)]
pub fn apply_nat(skb: Skb, scratch: &mut Scratch, hops: u8) -> Result<(), Reason> {
    if scratch.packet.kind == Kind::IcmpError {
        apply_nat_to_quote(skb, scratch)?;
    }
    rewrite(skb, &scratch.packet, &scratch.target, hops)
}

/// The quoted packet went the other way, so it gets the reverse of the target.
#[inline(never)]
fn apply_nat_to_quote(skb: Skb, scratch: &mut Scratch) -> Result<(), Reason> {
    scratch.key = scratch.target.reversed(0);
    let before = sum_of_quote(skb, scratch);
    rewrite(skb, &scratch.quoted, &scratch.key, 0)?;
    let change = Sum::default()
        .plus(sum_of_quote(skb, scratch))
        .minus(before);
    let checksum = change.applied_to(scratch.packet.transport.destination_port);
    skb.store_summed(scratch.packet.l4 + 2, &checksum)?;

    // An error from a router on the way in keeps that router's address.
    let from_router = scratch.packet.tuple.source != scratch.quoted.tuple.destination;
    if from_router && scratch.target.side == side::REPLY {
        scratch.target.source = scratch.packet.tuple.source;
    }
    Ok(())
}

/// Covers every byte that [`rewrite`] changes: the start of each of the two quoted headers.
#[inline(never)]
fn sum_of_quote(skb: Skb, scratch: &mut Scratch) -> u32 {
    let quoted = &scratch.quoted;
    scratch.buffer.clear();
    let (ip, transport) = scratch.buffer.bytes().split_at_mut(40);
    if let (Some(ip), Some(transport)) = (
        ip.first_chunk_mut::<40>(),
        transport.first_chunk_mut::<20>(),
    ) {
        // The parser has read these bytes already.
        let _ = skb.load_some(quoted.l3, ip, (quoted.l4 - quoted.l3).min(40));
        let _ = skb.load_some(quoted.l4, transport, (skb.len() - quoted.l4).min(20));
    }
    Sum::of(&scratch.buffer.words).word()
}

#[inline(never)]
pub fn rewrite(skb: Skb, packet: &Packet, target: &Tuple, hops: u8) -> Result<(), Reason> {
    let old = &packet.tuple;
    let addresses = Sum::default()
        .minus_address(old.source)
        .minus_address(old.destination);
    let addresses = addresses
        .plus_address(target.source)
        .plus_address(target.destination)
        .word();
    let has_ports = matches!(packet.kind, Kind::Tcp | Kind::Udp);
    let ports = [target.source_port.to_be(), target.destination_port.to_be()];
    // Then one helper call writes both headers.
    let ports_follow = has_ports && packet.l4 == packet.l3 + 20;
    if packet.is_v4() {
        let header = &packet.ipv4;
        let before = u16::from_ne_bytes([packet.ttl, header.protocol]);
        let after = u16::from_ne_bytes([packet.ttl.wrapping_sub(hops), header.protocol]);
        let change = Sum::default()
            .plus(addresses)
            .minus(before.into())
            .plus(after.into());
        let first = bytemuck::must_cast([after, change.applied_to(header.checksum)]);
        let words = [
            first,
            target.source.v4(),
            target.destination.v4(),
            bytemuck::must_cast(ports),
        ];
        let [up_to_ports @ .., _] = &words;
        if ports_follow {
            skb.store(packet.l3 + 8, &words)?;
        } else {
            skb.store(packet.l3 + 8, up_to_ports)?;
        }
    } else {
        let tuple = bytemuck::must_cast_ref::<_, [u64; 5]>(target);
        let both = tuple
            .first_chunk::<{ 2 * size_of::<Address>() / 8 }>()
            .ok_or(Reason::Malformed)?;
        skb.store_summed(packet.l3 + 8, both)?;
        skb.store_summed(packet.l3 + 7, &packet.ttl.wrapping_sub(hops))?;
    }

    let (checksum_at, flags) = match packet.kind {
        Kind::Tcp => (packet.l4 + 16, 0),
        Kind::Udp => (packet.l4 + 6, BPF_F_MARK_MANGLED_0),
        Kind::EchoRequest | Kind::EchoReply | Kind::IcmpError => (packet.l4 + 2, 0),
        Kind::LaterFragment | Kind::Other | Kind::OtherProtocol => return Ok(()),
    };
    if has_ports && !ports_follow {
        skb.store(packet.l4, &ports)?;
    } else if matches!(packet.kind, Kind::EchoRequest | Kind::EchoReply) {
        skb.store(packet.l4 + 4, &(ports[0] | ports[1]))?;
    }
    // A quoted TCP header may end before its checksum.
    if checksum_at + 2 > skb.len() {
        return Ok(());
    }
    if has_ports || !packet.is_v4() {
        skb.adjust_checksum(checksum_at, addresses, flags | BPF_F_PSEUDO_HDR)?;
    }
    if packet.kind != Kind::IcmpError {
        let old_ports =
            bytemuck::must_cast([old.source_port.to_be(), old.destination_port.to_be()]);
        let change = Sum::default()
            .minus(old_ports)
            .plus(bytemuck::must_cast(ports));
        skb.adjust_checksum(checksum_at, change.word(), flags)?;
    }
    Ok(())
}

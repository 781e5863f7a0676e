//! Putting a packet into UDP, and taking it out again.

use aya_ebpf::bindings::{
    BPF_F_ADJ_ROOM_ENCAP_L3_IPV4, BPF_F_ADJ_ROOM_ENCAP_L3_IPV6, BPF_F_ADJ_ROOM_ENCAP_L4_UDP,
};
use byway_ebpf::{
    address::{Address, family, protocol},
    gateway::{Header, PORT, Path, kind, overhead},
    reason::Reason,
};

use crate::common::{
    checksum::Sum,
    packet::{DONT_FRAGMENT, Ipv4, Ipv6, Kind},
    scratch::Scratch,
    skb::{ETHERNET_LEN, Skb, ethertype_of, tag},
};

const TTL: u8 = 64;

/// Wraps an Ethernet frame's packet in `scratch.wrapping`.
#[inline(never)]
pub fn wrap(skb: Skb, scratch: &mut Scratch) -> Result<(), Reason> {
    let (wrapping, buffer) = (&mut scratch.wrapping, &mut scratch.buffer);
    let (inner, outer) = (skb.family(), wrapping.family as u8);
    let udp_len = skb.len() - ETHERNET_LEN + 8 + size_of::<Header>() as u32;
    // Zero, as with BIG TCP, for a packet that is too long until it is segmented.
    let field = |len: u32| u16::try_from(len).unwrap_or(0).to_be();
    let l3 = if outer == family::V4 {
        BPF_F_ADJ_ROOM_ENCAP_L3_IPV4
    } else {
        BPF_F_ADJ_ROOM_ENCAP_L3_IPV6
    };
    let room = overhead(outer) as i32;

    if let Err(reason) = skb.adjust_front(room, l3 | BPF_F_ADJ_ROOM_ENCAP_L4_UDP) {
        // A packet that came wrapped over a virtual wire is still marked as a tunnel's. The kernel then
        // makes room only if it need not mark it again, and so does not change its family.
        let needs_family = skb.gso_size() != 0 || wrapping.header.kind != kind::BACK;
        if inner != outer && needs_family {
            return Err(reason);
        }
        skb.adjust_front(room, 0)?;
    }
    if inner != outer {
        skb.store(12, &ethertype_of(outer))?;
    }
    wrapping.header.family = inner;
    // The source port spreads flows over the receiver's queues.
    let source_port = 0xc000 | (wrapping.header.token >> 1) as u16;
    wrapping.udp = [source_port.to_be(), PORT.to_be(), field(udp_len), 0];
    let l4 = if outer == family::V4 {
        buffer.ipv4 = Ipv4 {
            version_and_len: 0x45,
            class: 0,
            total_len: field(20 + udp_len),
            id: 0,
            fragment: DONT_FRAGMENT.to_be(),
            ttl: TTL,
            protocol: protocol::UDP,
            checksum: 0,
            source: wrapping.source.v4(),
            destination: wrapping.destination.v4(),
        };
        let words: [u32; 5] = bytemuck::must_cast(buffer.ipv4);
        buffer.ipv4.checksum = words.into_iter().fold(Sum::default(), Sum::plus).field();
        skb.store(ETHERNET_LEN, &buffer.ipv4)?;
        ETHERNET_LEN + 20
    } else {
        buffer.ipv6 = Ipv6 {
            version_and_flow: (6u32 << 28).to_be(),
            payload_len: field(udp_len),
            next_header: protocol::UDP,
            ttl: TTL,
            source: wrapping.source,
            destination: wrapping.destination,
        };
        skb.store_summed(ETHERNET_LEN, &buffer.ipv6)?;
        ETHERNET_LEN + 40
    };
    let [first, second]: [u64; 2] = bytemuck::must_cast(wrapping.header);
    skb.store_summed(l4, &[bytemuck::must_cast(wrapping.udp), first, second])?;
    skb.set_tag(tag::JUDGED);
    Ok(())
}

/// Wraps the packet with `scratch.wrapping.header`, and sends it to a gateway.
#[inline(always)]
pub fn send(skb: Skb, scratch: &mut Scratch, path: &Path) -> Result<(), Reason> {
    let wrapping = &mut scratch.wrapping;
    (wrapping.source, wrapping.destination, wrapping.family) =
        (path.local, path.gateway, path.family);
    wrap(skb, scratch)?;
    let next_hop: Address = path.next_hop;
    if next_hop.is_unset() {
        skb.redirect(path.ifindex, 0);
    } else {
        skb.redirect_to_neighbour(path.ifindex, next_hop);
    }
    Ok(())
}

/// Reads the header of a parsed packet into `scratch.wrapping`, if it may have one.
#[inline(always)]
pub fn read_header(skb: Skb, scratch: &mut Scratch) -> bool {
    let packet = &scratch.packet;
    packet.kind == Kind::Udp
        && packet.tuple.destination_port == PORT
        && !packet.is_first_fragment
        && packet.l4 - packet.l3 + 24 == overhead(packet.tuple.family)
        && skb
            .load_header::<16, _>(packet.l4 + 8, &mut scratch.wrapping.header)
            .is_ok()
}

/// After [`read_header`]. The packet inside is then still to be parsed.
#[inline(never)]
pub fn unwrap(skb: Skb, scratch: &mut Scratch) -> Result<(), Reason> {
    let inner = scratch.wrapping.header.family & 1;
    if inner != scratch.packet.tuple.family {
        skb.change_family(inner)?;
        if scratch.packet.l3 != 0 {
            skb.store(12, &ethertype_of(inner))?;
        }
    }
    scratch.packet.forget();
    skb.adjust_front(-(overhead(inner) as i32), 0)
}

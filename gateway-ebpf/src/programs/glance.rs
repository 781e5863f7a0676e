//! Letting most packets that no route matches go on after a look at their headers and at `SIEVE`.
//!
//! Every packet of the node pays for this, so it calls no helper and writes no memory. Each function
//! is true only where the hook's full path would do nothing; in any doubt, that path decides.

use byway_ebpf::{
    address::{family, protocol},
    dns::PORT,
    sieve,
};

use crate::{
    dns::servers,
    door,
    maps::{is_in_sieve, setting},
    packet::{DONT_FRAGMENT, tcp},
    skb::{ETHERNET_LEN, Skb},
};

const MOST_LABELS: u32 = 12;
/// UDP's, and that of DNS.
const QUERY_HEADERS_LEN: u32 = 8 + 12;

/// A TCP or UDP packet in an Ethernet frame, with no IP option, and not a fragment.
struct Glance {
    source_block: u32,
    destination_block: u32,
    source_port: u16,
    destination_port: u16,
    is_tcp: bool,
    /// Of TCP. In UDP they are some byte of the data.
    flags: u8,
    l4: u32,
}

#[inline(always)]
fn glance(skb: Skb) -> Option<Glance> {
    let family = skb.family();
    let (protocol, source, destination, header_len) = if family == family::V4 {
        let ip = skb.window::<20>(ETHERNET_LEN)?;
        if ip.byte::<0>() != 0x45 || ip.number::<6>() & (DONT_FRAGMENT - 1) != 0 {
            return None;
        }
        (ip.byte::<9>(), ip.number::<12>(), ip.number::<16>(), 20)
    } else {
        let ip = skb.window::<40>(ETHERNET_LEN)?;
        (ip.byte::<6>(), ip.number::<8>(), ip.number::<24>(), 40)
    };
    let l4 = ETHERNET_LEN + header_len;
    let transport = skb.window::<14>(l4)?;
    matches!(protocol, protocol::TCP | protocol::UDP).then(|| Glance {
        source_block: sieve::block(family, source),
        destination_block: sieve::block(family, destination),
        source_port: transport.number::<0>(),
        destination_port: transport.number::<2>(),
        is_tcp: protocol == protocol::TCP,
        flags: transport.byte::<13>(),
        l4,
    })
}

#[inline(always)]
pub fn passes_from_pod(skb: Skb) -> bool {
    let Some(packet) = glance(skb).filter(|packet| !is_in_sieve(packet.destination_block)) else {
        return false;
    };
    if packet.is_tcp {
        return packet.source_port != PORT
            && packet.destination_port != PORT
            && !(packet.flags & tcp::SYN != 0 && door::is_at(packet.destination_port));
    }
    (packet.source_port != PORT || servers::was_just_seen(skb))
        && (packet.destination_port != PORT || asks_for_no_routed_name(skb, packet.l4))
}

#[inline(always)]
fn asks_for_no_routed_name(skb: Skb, l4: u32) -> bool {
    let mut at = l4 + QUERY_HEADERS_LEN;
    for _ in 0..=MOST_LABELS {
        let Some(label) = skb.window::<3>(at) else {
            return false;
        };
        let len = label.byte::<0>();
        if len == 0 {
            return true;
        }
        if is_in_sieve(sieve::label(len, label.byte::<1>(), label.byte::<2>())) {
            return false;
        }
        at += 1 + u32::from(len);
    }
    false
}

#[inline(always)]
pub fn passes_to_pod(skb: Skb) -> bool {
    glance(skb).is_some_and(|packet| {
        if packet.is_tcp {
            return packet.source_port != setting!(agent_port);
        }
        !is_in_sieve(packet.source_block)
            && (packet.destination_port != PORT || servers::was_just_seen(skb))
    })
}

#[inline(always)]
pub fn passes_to_net(skb: Skb) -> bool {
    at_plain_uplink(skb).is_some_and(|packet| {
        let may_need_more = if packet.is_tcp {
            packet.flags & tcp::RST != 0
        } else {
            packet.destination_port == PORT
        };
        let is_the_nodes = skb.ingress_ifindex() == 0;
        !(is_in_sieve(packet.destination_block) || may_need_more && is_the_nodes)
    })
}

#[inline(always)]
pub fn passes_from_net(skb: Skb) -> bool {
    at_plain_uplink(skb).is_some_and(|packet| packet.is_tcp || !is_in_sieve(packet.source_block))
}

#[inline(always)]
fn at_plain_uplink(skb: Skb) -> Option<Glance> {
    if is_in_sieve(sieve::device(skb.ifindex())) {
        return None;
    }
    glance(skb)
}

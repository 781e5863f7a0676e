//! Letting most packets that no route matches go on after a look at their headers and at `PREFILTER_BITMAP`.
//!
//! Every packet of the node pays for this, so it seldom jumps, and calls a helper only for DNS or a stamp.
//! Each function is true only where the hook's full path would do nothing else; in any doubt, that path decides.

use byway_ebpf::{
    address::{family, protocol},
    dns::{PORT, record_type},
    gateway,
    prefilter::{self, Device, Listing},
    relay::DOOR_SERVICE_PORT,
};

use crate::{
    common::{
        likely::{equal, unequal},
        maps::{prefilter_bit, setting, situation},
        packet::{DONT_FRAGMENT, tcp},
        skb::{ETHERNET_LEN, ETHERTYPE_V4, ETHERTYPE_V6, Skb, tag},
    },
    conntrack::{ports, stamp},
    dns::{client, servers},
    nat::direct,
};

const DNS: u64 = PORT as u64;
const POINTER_TO_QUESTION: u16 = 0xc00c;
const MOST_LABELS: u32 = 12;
/// UDP's, and that of DNS.
const QUERY_HEADERS_LEN: u32 = 8 + 12;

/// A TCP or UDP packet in an Ethernet frame, with no IP option and no tag, and not a fragment.
struct Headers {
    family: u8,
    source_block: u32,
    destination_block: u32,
    source_port: u64,
    destination_port: u64,
    /// One or zero.
    is_udp: u64,
    /// Of TCP. In UDP they are some byte of the data.
    flags: u8,
    l4: u32,
}

impl Headers {
    /// One or zero.
    #[inline(always)]
    fn is_reset(&self) -> u64 {
        u64::from(self.flags / tcp::RST) & !self.is_udp & 1
    }

    /// One or zero.
    #[inline(always)]
    fn is_syn(&self) -> u64 {
        u64::from(self.flags / tcp::SYN) & !self.is_udp & 1
    }

    #[inline(always)]
    fn may_open(&self) -> bool {
        self.is_udp | u64::from(self.flags & tcp::SYN) != 0
    }

    /// Asks the Bloom filter. The two addresses end where the transport header starts.
    #[inline(always)]
    fn lists(&self, skb: Skb, end: End, listing: Listing) -> bool {
        if self.family == family::V4 {
            lists_v4(skb, self.l4 - 4 * end as u32, listing)
        } else {
            lists_v6(skb, self.l4 - 16 * end as u32, listing)
        }
    }
}

#[derive(Clone, Copy)]
enum End {
    Destination = 1,
    Source = 2,
}

#[inline(always)]
fn lists_v4(skb: Skb, at: u32, listing: Listing) -> bool {
    skb.window::<4>(at).is_none_or(|it| {
        let address = [u64::from(u32::from_be(it.word(0))) << 32, 0];
        let has = |len| prefilter_bit(prefilter::prefix(listing, address, len)) != 0;
        let [a, b, c] = prefilter::LENGTHS_V4;
        has(a) || has(b) || has(c)
    })
}

#[inline(never)]
fn lists_v6(skb: Skb, at: u32, listing: Listing) -> bool {
    skb.window::<16>(at).is_none_or(|it| {
        let half = |first| {
            u64::from(u32::from_be(it.word(first))) << 32
                | u64::from(u32::from_be(it.word(first + 1)))
        };
        let address = [half(0), half(2)];
        let has = |len| prefilter_bit(prefilter::prefix(listing, address, len)) != 0;
        let [a, b, c, d, e] = prefilter::LENGTHS_V6;
        has(c) || has(e) || has(a) || has(b) || has(d)
    })
}

/// For a pod's packet into a /16 that has a routed prefix, or one whose first packets get tickets.
#[inline(always)]
fn passes_on_a_closer_look(skb: Skb, it: &Headers) -> bool {
    if stamp::all_until() != 0 || it.lists(skb, End::Destination, Listing::Routed) {
        return false;
    }
    if !it.lists(skb, End::Destination, Listing::Identified) {
        return true;
    }
    if !it.may_open() {
        stamp::set(skb, (it.source_port ^ it.destination_port) as u16);
    }
    !it.may_open() && it.destination_port != DNS
}

#[inline(always)]
pub fn passes_from_pod(skb: Skb) -> bool {
    prefilter(
        skb,
        #[inline(always)]
        |it| {
            let door = setting!(door_port);
            let misses_door = || {
                unequal(it.destination_port, door.into())
                    && unequal(it.destination_port, DOOR_SERVICE_PORT.into())
            };
            (equal(prefilter_bit(it.destination_block) | stamp::all_until(), 0)
                || passes_on_a_closer_look(skb, &it))
                && (door == 0 || misses_door())
                && (unequal(it.source_port, DNS)
                    || (it.is_udp != 0
                        && servers::was_just_seen(skb)
                        && leads_to_no_routed_name(skb, &it)))
                && (unequal(it.destination_port, DNS) || stamps_unrouted_query(skb, &it))
        },
    )
}

#[inline(always)]
pub fn passes_to_pod(skb: Skb) -> bool {
    prefilter(
        skb,
        #[inline(always)]
        |it| {
            (equal(
                prefilter_bit(it.source_block) & it.is_udp | it.is_reset(),
                0,
            ) || (it.is_reset() == 0 && !it.lists(skb, End::Source, Listing::Routed)))
                && (unequal(it.source_port, DNS) || leads_to_no_routed_name(skb, &it))
                && (unequal(it.destination_port, DNS)
                    || (servers::was_just_seen(skb)
                        && (was_seen(skb) || !client::may_be_local(skb))))
        },
    )
}

#[inline(always)]
pub fn passes_to_net(skb: Skb) -> bool {
    prefilter(
        skb,
        #[inline(always)]
        |it| {
            let is_special = prefilter_bit(prefilter::device(skb.ifindex(), Device::NotPlain));
            let readdressing = direct::readdressing_until();
            // Flows must keep off the ports of such connections, whose server may be listed later.
            let may_take_a_port = prefilter_bit(prefilter::HAS_VIRTUAL_IPS) & it.is_syn();
            (equal(
                is_special | readdressing | may_take_a_port | prefilter_bit(it.destination_block),
                0,
            ) || ((may_take_a_port == 0 || !ports::is_shared(it.source_port as u16))
                && direct::has_unlisted_server() == 0
                && (is_special == 0
                    || (skb.ingress_ifindex() != 0 && has_no_flows_at(skb, it.source_port)))
                && (readdressing == 0 || !it.may_open())
                && !it.lists(skb, End::Destination, Listing::Routed)))
                && (equal(it.is_reset(), 0) || skb.ingress_ifindex() != 0)
                && (unequal(it.destination_port, DNS)
                    || (skb.ingress_ifindex() != 0 && was_seen(skb)))
        },
    )
}

#[inline(always)]
pub fn passes_from_net(skb: Skb) -> bool {
    prefilter(
        skb,
        #[inline(always)]
        |it| {
            let is_special = prefilter_bit(prefilter::device(skb.ifindex(), Device::NotPlain))
                | direct::has_unlisted_server();
            (equal(is_special | prefilter_bit(it.source_block), 0)
                || ((is_special == 0 || has_no_flows_at(skb, it.destination_port))
                    && (is_special | it.is_udp | prefilter_bit(prefilter::HAS_VIRTUAL_IPS) == 0
                        || !it.lists(skb, End::Source, Listing::Routed))))
                && unequal(it.destination_port, gateway::PORT.into())
                && (unequal(it.source_port, DNS) || leads_to_no_routed_name(skb, &it))
        },
    )
}

/// Whether the device is at most an exit, whose flows keep off this `port` of the node.
#[inline(always)]
fn has_no_flows_at(skb: Skb, port: u64) -> bool {
    !ports::is_shared(port as u16)
        && prefilter_bit(prefilter::device(skb.ifindex(), Device::NotPlainExit)) == 0
}

#[inline(always)]
fn prefilter(skb: Skb, passes: impl Fn(Headers) -> bool) -> bool {
    let ethertype = skb.ethertype().into();
    if !equal((skb.tag() & !0xff).into(), tag::NONE.into()) {
        return false;
    }
    if equal(ethertype, ETHERTYPE_V4.to_be().into()) {
        let Some(ip) = skb.window::<20>(ETHERNET_LEN) else {
            return false;
        };
        let oddities = u16::from(ip.byte::<0>() ^ 0x45) | ip.number::<6>() & (DONT_FRAGMENT - 1);
        let blocks =
            [ip.number::<12>(), ip.number::<16>()].map(|it| prefilter::block(family::V4, it));
        equal(oddities.into(), 0) && transport(skb, ip.byte::<9>(), blocks, 20, &passes)
    } else if equal(ethertype, ETHERTYPE_V6.to_be().into()) {
        let Some(ip) = skb.window::<40>(ETHERNET_LEN) else {
            return false;
        };
        let blocks =
            [ip.number::<8>(), ip.number::<24>()].map(|it| prefilter::block(family::V6, it));
        transport(skb, ip.byte::<6>(), blocks, 40, &passes)
    } else {
        false
    }
}

#[inline(always)]
fn transport(
    skb: Skb,
    protocol: u8,
    blocks: [u32; 2],
    ip_header_len: u32,
    passes: &impl Fn(Headers) -> bool,
) -> bool {
    let (l4, [source_block, destination_block]) = (ETHERNET_LEN + ip_header_len, blocks);
    let Some(header) = skb.window::<14>(l4) else {
        return false;
    };
    let is_udp = u64::from(protocol >> 4 & 1);
    let expected = u64::from(protocol::TCP) + is_udp * u64::from(protocol::UDP - protocol::TCP);
    equal(protocol.into(), expected)
        && passes(Headers {
            family: u8::from(ip_header_len != 20),
            source_block,
            destination_block,
            source_port: header.number::<0>().into(),
            destination_port: header.number::<2>().into(),
            is_udp,
            flags: header.byte::<13>(),
            l4,
        })
}

#[inline(always)]
fn has_no_names() -> bool {
    situation(|it| &it.has_names) == 0
}

/// Whether a packet to a DNS server needs no look after its pod's own hook.
#[inline(always)]
fn was_seen(skb: Skb) -> bool {
    has_no_names() || stamp::is_on(skb)
}

#[inline(always)]
fn stamps_unrouted_query(skb: Skb, it: &Headers) -> bool {
    if has_no_names() {
        return true;
    }
    let is_unrouted = it.is_udp != 0
        && situation(|it| &it.may_skip_pod_egress) == 0
        && end_of_unrouted_name(skb, it.l4) != 0;
    if is_unrouted {
        stamp::set(skb, (it.source_port ^ DNS) as u16);
    }
    is_unrouted
}

/// For a packet from a DNS server.
#[inline(always)]
fn leads_to_no_routed_name(skb: Skb, it: &Headers) -> bool {
    if has_no_names() {
        return true;
    }
    if !is_plain_response(skb, it) {
        return false;
    }
    if situation(|it| &it.may_skip_pod_egress) != 0
        && let Some(message) = skb.window::<18>(it.l4 + 8)
    {
        let [id, start @ ..] = [
            message.number::<0>(),
            message.number::<12>(),
            message.number::<14>(),
            message.number::<16>(),
        ]
        .map(u16::to_be);
        client::forget(
            client::datagram_key(it.destination_port as u16, id),
            client::question_key(id, start),
        );
    }
    true
}

/// A name that has a record of the type that was asked for is no alias.
#[inline(always)]
fn is_plain_response(skb: Skb, it: &Headers) -> bool {
    let (name, end) = (it.l4 + QUERY_HEADERS_LEN, end_of_unrouted_name(skb, it.l4));
    // The four counts and the start of the name, and then the type and class.
    let (Some(header), Some(tail)) = (skb.window::<12>(name - 8), skb.window::<4>(end)) else {
        return false;
    };
    let kind = tail.number::<0>();
    if it.is_udp == 0 || end == 0 || matches!(kind, record_type::SRV | record_type::MX) {
        return false;
    }
    if header.number::<2>() == 0 {
        return true;
    }
    let Some(first) = skb.window::<4>(end + 4) else {
        return false;
    };
    if first.number::<0>() == POINTER_TO_QUESTION {
        return first.number::<2>() == kind;
    }
    // CoreDNS spells the owner out. One that starts and ends as the question does is taken for it.
    let is_alike =
        first.number::<0>() == header.number::<8>() && first.number::<2>() == header.number::<10>();
    is_alike
        && skb
            .window::<3>(end + 3 + end - name)
            .is_some_and(|it| it.byte::<0>() == 0 && it.number::<1>() == kind)
}

/// Where the question's name ends, or zero if a route may match it.
#[inline(always)]
fn end_of_unrouted_name(skb: Skb, l4: u32) -> u32 {
    let mut at = l4 + QUERY_HEADERS_LEN;
    for _ in 0..=MOST_LABELS {
        let Some(label) = skb.window::<3>(at) else {
            return 0;
        };
        let len = label.byte::<0>();
        if !unequal(len.into(), 0) {
            return at + 1;
        }
        if !equal(
            prefilter_bit(prefilter::label(len, label.byte::<1>(), label.byte::<2>())),
            0,
        ) {
            return 0;
        }
        at += 1 + u32::from(len);
    }
    0
}

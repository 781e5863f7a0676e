//! Who asks. The first hook that sees a query decides, and notes it for the hook that sees the response.

use byway_ebpf::{
    address::Address,
    dns::way,
    flow::generation,
    routing::{Prefix, class},
};

use crate::{
    common::{
        maps::{LOOKUPS, RESOLVERS, SECOND, SOURCES, TICKETS, entry, situation},
        scratch,
        scratch::Scratch,
        skb::{ETHERNET_LEN, Skb},
    },
    conntrack::stamp,
    policy::{cilium, route, sender, sender::Sender},
};

/// No client waits this long for a response.
pub const LIFETIME: u64 = 60 * SECOND;

#[inline(always)]
pub fn is_resolver(scratch: &mut Scratch, address: Address) -> bool {
    scratch.prefix = Prefix::host(0, scratch.packet.tuple.family, address);
    RESOLVERS.get_ptr(&scratch.prefix).is_some()
}

/// Starts `scratch.dns.lookup`, whose tuple is set, for the pod behind this interface.
#[inline(always)]
fn of_interface(skb: Skb, scratch: &mut Scratch) {
    let client = &mut scratch.dns.lookup.client;
    scratch.prefix = Prefix::host(skb.ifindex(), client.tuple.family, client.tuple.source);
    let source = entry(SOURCES.get_ptr_mut(&scratch.prefix));
    let unidentified = (class::UNIDENTIFIED, generation::UNIDENTIFIED);
    let (class, generation) = source.map_or(unidentified, |it| (it.class, it.generation));
    client.class = class;
    skb.describe_origin(&mut client.origin, generation, ETHERNET_LEN);
}

/// For a packet to a DNS server, at its pod's hook. The stamp tells later hooks that it has been here.
#[inline(never)]
pub fn of_pod(skb: Skb, scratch: &mut Scratch) {
    stamp::apply(skb, scratch);
    scratch::clear(&mut scratch.dns.lookup);
    scratch::copy(&scratch.packet.tuple, &mut scratch.dns.lookup.client.tuple);
    of_interface(skb, scratch);
    let server = scratch.packet.tuple.destination;
    // A flow's replies go past the pod's egress hook too.
    let is_early = route::covers(scratch, server) || situation(|it| &it.may_skip_pod_egress) != 0;
    scratch.dns.lookup.client.is_checked_early = is_early.into();
    scratch.dns.lookup.client.asks_resolver = is_resolver(scratch, server).into();
}

/// For a response to a query of which there is no note, at the egress of its pod's interface.
#[inline(never)]
pub fn of_receiver(skb: Skb, scratch: &mut Scratch) {
    scratch::clear(&mut scratch.dns.lookup);
    scratch.dns.lookup.client.tuple = scratch.packet.tuple.reversed(0);
    of_interface(skb, scratch);
    let client = &mut scratch.dns.lookup.client;
    client.way = way::OUTBOUND;
    let _ = skb.load(0, &mut client.origin.macs);
}

/// At a DNS pod, whether a query may be from the node or from one of its own pods that has no hook.
#[inline(always)]
pub fn may_be_local(skb: Skb) -> bool {
    let arrived_by = skb.ingress_ifindex();
    arrived_by.wrapping_sub(1) >= situation(|it| &it.newest_link)
        || arrived_by == situation(|it| &it.pod_bridges[0])
        || arrived_by == situation(|it| &it.pod_bridges[1])
        || arrived_by == situation(|it| &it.pod_bridges[2])
}

/// For a packet to a DNS server, at an uplink or at that server's own pod. Returns whether its sender
/// is the node, or a pod that has no hook.
#[inline(never)]
pub fn of_stack(skb: Skb, scratch: &mut Scratch) -> bool {
    if stamp::is_on(skb) || TICKETS.get_ptr(skb.hash()).is_some() || cilium::is_from_proxy(skb) {
        return false;
    }
    let (class, generation) = match sender::identify(skb, scratch) {
        Sender::Host => (class::HOST, generation::HOST),
        Sender::UnidentifiedPod => (class::UNIDENTIFIED, generation::UNIDENTIFIED),
        Sender::Pod | Sender::Exempt => return false,
    };
    scratch::clear(&mut scratch.dns.lookup);
    let client = &mut scratch.dns.lookup.client;
    scratch::copy(&scratch.packet.tuple, &mut client.tuple);
    skb.describe_origin(&mut client.origin, generation, scratch.packet.l3);
    (client.class, client.way, client.is_checked_early) = (class, way::INBOUND, 1);
    scratch.dns.lookup.client.asks_resolver =
        is_resolver(scratch, scratch.packet.tuple.destination).into();
    true
}

/// A key in `LOOKUPS`. It has no address, since a masquerade may come between the two hooks.
#[inline(always)]
pub fn datagram_key(client_port: u16, id: u16) -> u64 {
    1 << 48 | u64::from(client_port) << 32 | u64::from(id) << 1
}

/// A second key, for when the masquerade changes the port too. `start` is that of the question's name.
#[inline(always)]
pub fn question_key(id: u16, start: [u16; 3]) -> u64 {
    bytemuck::must_cast::<_, u64>([id, start[0], start[1], start[2]])
        .wrapping_mul(0x9e37_79b9_7f4a_7c15)
        | 1 << 63
}

/// Both keys of the message in this datagram.
#[inline(always)]
pub fn datagram_keys(skb: Skb, scratch: &Scratch, client_port: u16) -> Option<[u64; 2]> {
    let mut words = [0u16; 9];
    skb.load(scratch.packet.l4 + 8, &mut words).ok()?;
    let [id, .., a, b, c] = words;
    Some([datagram_key(client_port, id), question_key(id, [a, b, c])])
}

/// For a response that needs no check. Only the queries that still wait for one then take up room.
#[inline(never)]
pub fn forget(by_port: u64, by_question: u64) {
    let _ = LOOKUPS.remove(by_port);
    let _ = LOOKUPS.remove(by_question);
}

/// The high bits of the client's sequence number tell connections from one port apart.
#[inline(always)]
pub fn stream_key(client_port: u16, client_sequence: u32) -> u64 {
    u64::from(client_port) << 32 | u64::from(client_sequence >> 24) << 1
}

#[inline(never)]
pub fn note_query(skb: Skb, scratch: &mut Scratch) {
    let Some([by_port, by_question]) =
        datagram_keys(skb, scratch, scratch.packet.tuple.source_port)
    else {
        return;
    };
    let lookup = &mut scratch.dns.lookup;
    lookup.expires = scratch.now + LIFETIME;
    let _ = LOOKUPS.insert(by_port, &*lookup, 0);
    let may_be_masqueraded = lookup.client.asks_resolver == 0 || lookup.passed_hash != 0;
    if may_be_masqueraded
        && lookup.client.way == way::INTO_POD
        && situation(|it| &it.may_skip_pod_egress) != 0
    {
        let _ = LOOKUPS.insert(by_question, &*lookup, 0);
    }
}

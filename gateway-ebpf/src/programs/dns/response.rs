//! Responses that lead to a routed name. One goes on only if it says what the kernel has routed.

use aya_ebpf::{
    bindings::{BPF_F_CURRENT_NETNS, BPF_F_MARK_MANGLED_0},
    helpers,
};
use byway_ebpf::{
    dns::{MAX_TTL, PORT, RESERVED_FLAG, handoff, rcode, way},
    reason::Reason,
};

use super::{
    ask, client, query,
    scan::{self, finding},
    servers, stream,
};
use crate::{
    common::{
        checksum::Sum,
        maps::{ANSWERS, HEARD, LOOKUPS, SECOND, entry, situation},
        packet::{Kind, Packet},
        records::{Heard, Lookup, PREFIX_LEN},
        scratch,
        scratch::Scratch,
        skb::{Skb, tag},
        verdict::{Outcome, Stop, discard},
    },
    policy::{cilium, sender::verified_source},
};

const RCODE: u16 = 0xf;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Place {
    /// The egress of the client's own interface.
    Pod,
    /// An uplink, or the pod that answers.
    Earlier,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Pass,
    ToAgent,
    /// It cannot be routed.
    Fail,
    Undecided,
}

#[inline(always)]
pub fn is_from_server(skb: Skb, packet: &Packet) -> bool {
    packet.tuple.source_port == PORT
        && matches!(packet.kind, Kind::Udp | Kind::Tcp)
        && situation(|it| &it.has_names) != 0
        && skb.tag() != tag::OWN_DNS
}

/// `Ok` if the packet may go on. `client_port` is as the client's hook saw it.
#[inline(always)]
pub fn check(skb: Skb, scratch: &mut Scratch, place: Place, client_port: u16) -> Outcome {
    if scratch.packet.kind == Kind::Tcp {
        stream::from_server(skb, scratch, place, client_port)
    } else {
        check_datagram(skb, scratch, place, client_port)
    }
}

/// Whether this hook is the one to check the responses to `lookup`.
#[inline(always)]
pub fn is_checked_here(skb: Skb, lookup: &Lookup, place: Place) -> bool {
    match place {
        Place::Pod => {
            lookup.client.way != way::INBOUND && lookup.client.origin.ifindex == skb.ifindex()
        }
        Place::Earlier => lookup.client.is_checked_early != 0,
    }
}

#[inline(always)]
fn note_for(skb: Skb, scratch: &Scratch, key: u64, place: Place) -> Option<&'static mut Lookup> {
    entry(LOOKUPS.get_ptr_mut(key))
        .filter(|it| scratch.now < it.expires && is_checked_here(skb, it, place))
}

#[inline(never)]
fn check_datagram(skb: Skb, scratch: &mut Scratch, place: Place, client_port: u16) -> Outcome {
    let start = scratch.packet.l4 + 8;
    let Some([by_port, by_question]) = client::datagram_keys(skb, scratch, client_port) else {
        return Ok(());
    };
    let mut key = by_port;
    let mut noted = note_for(skb, scratch, key, place);
    if noted.is_none() && place == Place::Earlier {
        key = by_question;
        noted = note_for(skb, scratch, key, place);
    }
    match noted {
        Some(lookup) => scratch::copy(lookup, &mut scratch.dns.lookup),
        None if place == Place::Pod => client::of_receiver(skb, scratch),
        None => return Ok(()),
    }
    ask::load_datagram(skb, scratch);
    scratch.dns.walk.read_len = scratch
        .dns
        .message
        .handoff
        .len
        .saturating_sub(PREFIX_LEN as u32);
    scratch.dns.walk.carried = 0;
    let is_for_pod = scratch.dns.lookup.client.way == way::INTO_POD;
    if !scan::find_routed_name(scratch) {
        client::forget(by_port, by_question);
        return Ok(());
    }
    if place == Place::Earlier && is_for_pod && is_for_proxy(skb, scratch) {
        return Ok(());
    }
    // Only one response to each passed query is free of charge.
    if let Some(lookup) = entry(LOOKUPS.get_ptr_mut(key)) {
        lookup.passed_hash = 0;
    }
    match judge(skb, scratch) {
        Verdict::Pass if scratch.dns.lookup.passed_hash != 0 => {
            _ = ask::agent(scratch, handoff::ANSWERED)
        }
        Verdict::Pass => {}
        Verdict::Fail => turn_into_failure(skb, scratch, start)?,
        Verdict::Undecided => return Err(Reason::UnidentifiedPod.into()),
        Verdict::ToAgent => {
            let is_trusted = scratch.dns.lookup.client.asks_resolver != 0
                && u16::from_be(scratch.query.asked.header[1]) & RESERVED_FLAG == 0
                && client::is_resolver(scratch, scratch.packet.tuple.source);
            ask::agent(
                scratch,
                if is_trusted {
                    handoff::TRUSTED_RESPONSE
                } else {
                    handoff::RESPONSE
                },
            )?;
            return Err(Stop::Consumed);
        }
    }
    Ok(())
}

/// For a response in which a routed name was just found.
#[inline(never)]
pub fn judge(skb: Skb, scratch: &mut Scratch) -> Verdict {
    let (scan, client) = (&scratch.dns.scan, &scratch.dns.lookup.client);
    if client.is_exempt != 0
        || (client.way == way::OUTBOUND && servers::is_forwarding(skb, scan.question_hash))
    {
        return Verdict::Pass;
    }
    if scan.finding == finding::UNDECIDED {
        return Verdict::Undecided;
    }
    let is_whole = scan::has_read_every_answer(scratch) && scan.finding != finding::GLUE;
    let code = u16::from_be(scratch.query.asked.header[1]) & RCODE;
    let known = entry(ANSWERS.get_ptr_mut(&scratch.query.key)).filter(|it| it.rcode == code.into());
    let is_same = is_whole
        && known.as_deref().is_some_and(|answer| {
            match query::records_of(answer, query::kind(&scratch.query)) {
                Some(set) => set.has_failed == 0 && set.digest == scan.digest,
                None => scan.others == 0,
            }
        });
    if is_same && scratch.dns.lookup.passed_hash == scan.question_hash {
        // The kernel's own answers carry the whole TTL, so they serve for only half of it.
        let until = scratch.now + u64::from(scan.shortest_ttl.min(MAX_TTL)) * (SECOND / 2);
        let heard = Heard {
            until,
            digest: scan.digest.into(),
        };
        let _ = HEARD.insert(query::heard_key(scratch, scan.question_hash), heard, 0);
    }
    let is_as_ours =
        scan.longest_ttl <= MAX_TTL && (scan.finding == finding::ALIAS || scan.aliases == 0);
    // The agent cannot replace a message of which the client has a part.
    let is_good_enough = is_as_ours || scratch.dns.walk.carried > PREFIX_LEN as u32;
    let is_fresh = known.is_some_and(|it| scratch.now < it.fresh_until);
    if is_same && is_good_enough && is_fresh {
        Verdict::Pass
    } else if scan.finding != finding::ODD_NAME && ask::is_agent_alive(skb, is_same) {
        Verdict::ToAgent
    } else if is_same || scan.is_optional != 0 || (is_whole && scan.others == 0) {
        Verdict::Pass
    } else {
        Verdict::Fail
    }
}

/// Whether a socket of the node takes it. Cilium's DNS proxy asks with the pod's own address and port,
/// and must see the response.
#[inline(never)]
fn is_for_proxy(skb: Skb, scratch: &mut Scratch) -> bool {
    let (tuple, key) = (&scratch.packet.tuple, &mut scratch.buffer.words);
    let ports = bytemuck::must_cast([tuple.source_port, tuple.destination_port].map(u16::to_be));
    let [source, destination]: [[u32; 4]; 2] =
        bytemuck::must_cast([tuple.source, tuple.destination]);
    let len = if scratch.packet.is_v4() {
        [key[0], key[1], key[2]] = [tuple.source.v4(), tuple.destination.v4(), ports];
        12
    } else {
        [key[0], key[1], key[2], key[3]] = source;
        [key[4], key[5], key[6], key[7]] = destination;
        key[8] = ports;
        36
    };
    // SAFETY: the first `len` bytes of `key` are a `struct bpf_sock_tuple`, and a socket that is found is
    // read before it is released, once.
    unsafe {
        let socket = helpers::bpf_sk_lookup_udp(
            skb.raw().cast(),
            key.as_mut_ptr().cast(),
            len,
            BPF_F_CURRENT_NETNS as u64,
            0,
        );
        if socket.is_null() {
            return false;
        }
        let is_connected = (*socket).state == aya_ebpf::bindings::BPF_TCP_ESTABLISHED;
        let mark = (&raw const (*socket).mark).read_volatile();
        helpers::bpf_sk_release(socket.cast());
        is_connected || cilium::is_proxys_mark(mark)
    }
}

/// At a pod's hook. The agent believes its resolver's responses, so one that only claims to be such is marked.
#[inline(never)]
pub fn mark_if_forged(skb: Skb, scratch: &mut Scratch) -> Result<(), Reason> {
    if verified_source(skb, scratch).is_some()
        || !client::is_resolver(scratch, scratch.packet.tuple.source)
    {
        return Ok(());
    }
    // What is too short for a header is no response.
    let marked = change_header(skb, scratch, scratch.packet.l4 + 8, |header| {
        header[1] |= RESERVED_FLAG.to_be()
    });
    marked.or_else(|reason| {
        if reason == Reason::Malformed {
            Ok(())
        } else {
            Err(reason)
        }
    })
}

/// Makes the message at `start` a SERVFAIL with no records. Its length stays, for TCP's sake.
#[inline(never)]
pub fn turn_into_failure(skb: Skb, scratch: &Scratch, start: u32) -> Result<(), Reason> {
    discard(Reason::DnsUnroutable);
    change_header(skb, scratch, start, |header| {
        let flags = u16::from_be(header[1]) & !RCODE | u16::from(rcode::SERVER_FAILURE);
        [header[1], header[3], header[4], header[5]] = [flags.to_be(), 0, 0, 0];
    })
}

#[inline(always)]
fn change_header(
    skb: Skb,
    scratch: &Scratch,
    start: u32,
    change: impl FnOnce(&mut [u16; 6]),
) -> Result<(), Reason> {
    let mut words = [0u32; 3];
    skb.load(start, &mut words)?;
    let sum = words.into_iter().fold(Sum::default(), Sum::minus);
    change(bytemuck::must_cast_mut(&mut words));
    skb.store(start, &words)?;
    let l4 = scratch.packet.l4;
    // At an odd offset, every byte falls in the other half of a checksum word.
    let sum = words
        .into_iter()
        .fold(sum, Sum::plus)
        .word()
        .rotate_left(8 * ((start - l4) & 1));
    if scratch.packet.kind == Kind::Tcp {
        skb.adjust_checksum(l4 + 16, sum, 0)
    } else {
        skb.adjust_checksum(l4 + 6, sum, BPF_F_MARK_MANGLED_0)
    }
}

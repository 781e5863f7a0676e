//! DNS over TCP. Both directions are followed from message to message, however the segments cut them.
//!
//! The connection is the pod's own, with its real server, so it needs no agent and passes the firewall
//! as any other. At a query that byway must answer, the agent takes the connection over. At a response
//! that leads to a routed name, the agent sends another of the same length in its place.

use byway_ebpf::{
    dns::{handoff, lookup, way},
    reason::Reason,
    routing::action,
};

use super::{
    ask, client, query,
    response::{self, Place, Verdict},
    scan, servers,
};
use crate::common::{
    maps::{LOOKUPS, MESSAGE_HEADS, TCP_INVITATIONS, entry, is_current},
    packet::tcp,
    records::{HEAD_LEN, Lookup, PREFIX_LEN, Stream, stage},
    scratch,
    scratch::Scratch,
    skb::{Skb, repeat},
    verdict::{Outcome, Stop},
};

const CLIENT: usize = 0;
const SERVER: usize = 1;
/// As many as the largest packet holds.
const MOST_MESSAGES: u32 = 1 << 16;

struct Context<'a> {
    skb: Skb,
    scratch: &'a mut Scratch,
}

#[inline(always)]
fn data_start(scratch: &Scratch) -> u32 {
    scratch.packet.l4 + scratch.packet.transport_header_len()
}

/// A short frame may be padded, and the header of a very long packet has no length.
#[inline(always)]
fn data_end(skb: Skb, scratch: &Scratch) -> u32 {
    let packet = &scratch.packet;
    let (len, uncounted) = if packet.is_v4() {
        (packet.ipv4.total_len, 0)
    } else {
        (packet.ipv6.payload_len, 40)
    };
    let end = if len == 0 {
        skb.len()
    } else {
        packet.l3 + uncounted + u32::from(u16::from_be(len))
    };
    end.min(skb.len()).max(data_start(scratch))
}

/// The sequence number of the packet's byte at `offset`.
#[inline(always)]
fn sequence_at(scratch: &Scratch, offset: u32) -> u32 {
    let first = u32::from_be(scratch.packet.transport.sequence)
        .wrapping_add(scratch.packet.has_flag(tcp::SYN).into());
    first.wrapping_add(offset.wrapping_sub(data_start(scratch)))
}

#[inline(always)]
fn acknowledged(scratch: &Scratch) -> u32 {
    u32::from_be(scratch.packet.transport.ack)
}

/// For a connection that is not followed yet: whether the segment starts with a message of one question.
#[inline(always)]
fn starts_a_message(skb: Skb, scratch: &Scratch) -> bool {
    let mut header = [0u16; 4];
    skb.load(data_start(scratch), &mut header).is_ok() && u16::from_be(header[3]) == 1
}

/// Starts following the connection of the client in `scratch.dns.lookup`, from this segment on.
#[inline(never)]
fn follow(scratch: &mut Scratch, is_from_server: bool) -> Option<&'static mut Lookup> {
    let (own, other) = (
        sequence_at(scratch, data_start(scratch)),
        acknowledged(scratch),
    );
    let lookup = &mut scratch.dns.lookup;
    (lookup.streams[CLIENT].next, lookup.streams[SERVER].next) = if is_from_server {
        (other, own)
    } else {
        (own, other)
    };
    let _ = LOOKUPS.insert(&scratch.dns.walk.key, &scratch.dns.lookup, 0);
    entry(LOOKUPS.get_ptr_mut(&scratch.dns.walk.key))
}

/// For the client in `scratch.dns.lookup`. It is never `Ok`.
#[inline(never)]
pub fn from_client(skb: Skb, scratch: &mut Scratch) -> Outcome {
    let end = data_end(skb, scratch);
    let (has_data, is_syn) = (end > data_start(scratch), scratch.packet.is_syn());
    scratch.dns.walk.key =
        client::stream_key(scratch.packet.tuple.source_port, sequence_at(scratch, end));
    let own_way = scratch.dns.lookup.client.way;
    let lookup = match entry(LOOKUPS.get_ptr_mut(&scratch.dns.walk.key)).filter(|_| !is_syn) {
        Some(it) if it.client.way == own_way && it.client.origin.ifindex == skb.ifindex() => it,
        // The pod's own hook follows it.
        Some(it) if own_way == way::INBOUND && it.client.way == way::INTO_POD => {
            return Err(Stop::Pass);
        }
        _ if is_syn || starts_a_message(skb, scratch) => {
            follow(scratch, false).ok_or(Stop::Pass)?
        }
        _ => return Err(Stop::Pass),
    };
    lookup.expires = scratch.now + client::LIFETIME;
    let mut kind = if is_syn {
        handoff::FIRST_SEGMENT
    } else {
        handoff::CLIENT_SEGMENT
    };
    if is_syn && is_invited(scratch) {
        lookup.stage = stage::TAKEN_OVER;
    }
    if lookup.stage == stage::HELD
        && acknowledged(scratch).wrapping_sub(lookup.held_until) as i32 >= 0
    {
        // The message may have gone on when it was sent again, and others after it.
        if lookup.held_until.wrapping_sub(lookup.streams[SERVER].next) as i32 > 0 {
            let stream = &mut lookup.streams[SERVER];
            (stream.next, stream.carried, stream.messages) =
                (lookup.held_until, 0, lookup.held_count);
        }
        lookup.stage = stage::OPEN;
    }
    if scratch.packet.has_flag(tcp::RST) {
        return Err(Stop::Pass);
    }
    if lookup.stage != stage::TAKEN_OVER {
        if !has_data {
            return Err(Stop::Pass);
        }
        if lookup.stage == stage::OPENING && !is_syn {
            (lookup.streams[SERVER].next, lookup.stage) = (acknowledged(scratch), stage::OPEN);
        }
        // The pod may have been identified since its SYN.
        scratch::copy(&scratch.dns.lookup.client, &mut lookup.client);
        lookup.client.is_exempt =
            (own_way == way::INTO_POD && servers::is_forwarding(skb, 0)).into();
        if lookup.client.is_exempt != 0
            || !walk::<CLIENT>(skb, scratch, &mut lookup.streams[CLIENT])?
        {
            return Err(Stop::Pass);
        }
        // The server must first have answered what it was asked. The client sends this segment again.
        let [asked, answered] = &lookup.streams;
        if !is_syn && (answered.messages < asked.messages || answered.next != acknowledged(scratch))
        {
            return Err(Reason::DnsHeld.into());
        }
        (lookup.stage, kind) = (stage::TAKEN_OVER, handoff::FIRST_SEGMENT);
    } else if !has_data && !is_syn && !scratch.packet.has_flag(tcp::FIN) {
        return Err(Stop::Consumed);
    } else if !ask::is_agent_alive(skb, false) {
        return Err(Reason::DnsUnroutable.into());
    }
    let stream = &lookup.streams[CLIENT];
    let message = stream.next.wrapping_sub(stream.carried);
    hand_off(skb, scratch, stream, message, kind)
}

#[inline(always)]
fn is_invited(scratch: &mut Scratch) -> bool {
    scratch::copy(&scratch.packet.tuple, &mut scratch.key);
    (scratch.key.source_port, scratch.key.side) = (0, 0);
    is_current(&TCP_INVITATIONS, &scratch.key)
}

/// The key alone could be that of an earlier connection, or of another client's.
#[inline(always)]
fn is_its_connection(scratch: &Scratch, lookup: &Lookup) -> bool {
    /// More than a window, or a message that is yet to come whole.
    const NEAR: u32 = 1 << 17;
    let distance = acknowledged(scratch).wrapping_sub(lookup.streams[CLIENT].next);
    scratch.now < lookup.expires && distance.wrapping_add(NEAR) < 2 * NEAR
}

/// `Ok` if the segment may go on.
#[inline(never)]
pub fn from_server(skb: Skb, scratch: &mut Scratch, place: Place, client_port: u16) -> Outcome {
    scratch.dns.walk.key = client::stream_key(client_port, acknowledged(scratch));
    let lookup = match entry(LOOKUPS.get_ptr_mut(&scratch.dns.walk.key)) {
        Some(it) if is_its_connection(scratch, it) => {
            if !response::is_checked_here(skb, it, place) {
                return Ok(());
            }
            it
        }
        _ if place == Place::Pod && starts_a_message(skb, scratch) => {
            client::of_receiver(skb, scratch);
            (scratch.dns.lookup.stage, scratch.dns.lookup.expires) =
                (stage::OPEN, scratch.now + client::LIFETIME);
            let Some(lookup) = follow(scratch, true) else {
                return Ok(());
            };
            lookup
        }
        _ => return Ok(()),
    };
    if lookup.stage == stage::TAKEN_OVER {
        return Err(Stop::Consumed);
    }
    if lookup.stage == stage::OPENING && scratch.packet.has_flag(tcp::SYN) {
        // With TCP Fast Open, the client sends no more data.
        (lookup.streams[SERVER].next, lookup.stage) =
            (sequence_at(scratch, data_start(scratch)), stage::OPEN);
    }
    if lookup.stage == stage::OPENING
        || lookup.client.is_exempt != 0
        || data_end(skb, scratch) == data_start(scratch)
    {
        return Ok(());
    }
    scratch::copy(lookup, &mut scratch.dns.lookup);
    scratch.dns.walk.key |= SERVER as u64;
    match walk::<SERVER>(skb, scratch, &mut lookup.streams[SERVER]) {
        Ok(true) => {}
        Ok(false) => return Ok(()),
        // The stream stays where it is, so the message fails each time that it is sent.
        Err(Stop::Drop(Reason::DnsUnroutable)) if is_last_message(scratch) => {
            let walk = &scratch.dns.walk;
            lookup.held_until =
                sequence_at(scratch, walk.at).wrapping_add(walk.message_len - walk.carried);
            (lookup.stage, lookup.held_count) = (stage::HELD, walk.messages as u32 + 1);
            return Ok(response::turn_into_failure(
                skb,
                scratch,
                walk.at + PREFIX_LEN as u32 - walk.carried,
            )?);
        }
        Err(stop) => return Err(stop),
    }
    let walk = &scratch.dns.walk;
    let message = sequence_at(scratch, walk.at).wrapping_sub(walk.carried);
    (lookup.held_until, lookup.stage) = (message.wrapping_add(walk.message_len), stage::HELD);
    lookup.held_count = walk.messages as u32 + 1;
    hand_off(
        skb,
        scratch,
        &lookup.streams[SERVER],
        message,
        handoff::SERVER_SEGMENT,
    )
}

/// Whether the message in hand has its header in this segment, and no other message comes after it.
#[inline(always)]
fn is_last_message(scratch: &Scratch) -> bool {
    let walk = &scratch.dns.walk;
    walk.carried <= PREFIX_LEN as u32 && walk.at + walk.message_len - walk.carried == walk.end
}

/// Reads the segment's messages, and returns whether one is for the agent. Only if none is does
/// `stream` move on, so a segment that is sent again is judged again.
#[inline(always)]
fn walk<const FROM: usize>(
    skb: Skb,
    scratch: &mut Scratch,
    stream: &mut Stream,
) -> Result<bool, Stop> {
    let start = data_start(scratch);
    let known = stream.next.wrapping_sub(sequence_at(scratch, start));
    if (known as i32) < 0 {
        return Err(Reason::DnsHeld.into());
    }
    scratch.dns.walk.end = data_end(skb, scratch);
    let walk = &mut scratch.dns.walk;
    (walk.at, walk.carried, walk.verdict) = (start + known, stream.carried, Verdict::Pass as u32);
    walk.messages = stream.messages.into();
    if walk.at >= walk.end {
        return Ok(false);
    }
    repeat(
        MOST_MESSAGES,
        &mut Context { skb, scratch },
        read_message::<FROM>,
    );
    let walk = &scratch.dns.walk;
    match walk.verdict {
        it if it == Verdict::Pass as u32 => {
            (stream.next, stream.carried, stream.messages) = (
                sequence_at(scratch, walk.at),
                walk.carried,
                walk.messages as u32,
            );
            Ok(false)
        }
        it if it == Verdict::ToAgent as u32 => Ok(true),
        it if it == Verdict::Undecided as u32 => Err(Reason::UnidentifiedPod.into()),
        _ => Err(Reason::DnsUnroutable.into()),
    }
}

/// Loads the `carried` bytes of earlier segments, and this one's from `from` on.
#[inline(never)]
fn load(skb: Skb, scratch: &mut Scratch, carried: u32, from: u32) -> bool {
    if carried != 0 {
        let head = entry(MESSAGE_HEADS.get_ptr_mut(&scratch.dns.walk.key));
        let Some((head, into)) = head.zip(scratch.dns.message.bytes.first_chunk_mut()) else {
            return false;
        };
        scratch::copy(head, into);
    }
    ask::load(skb, scratch, carried, from, data_end(skb, scratch));
    true
}

extern "C" fn read_message<const FROM: usize>(_: u64, context: &mut Context<'_>) -> u64 {
    let (skb, scratch) = (context.skb, &mut *context.scratch);
    if !load(skb, scratch, scratch.dns.walk.carried, scratch.dns.walk.at) {
        scratch.dns.walk.verdict = Verdict::Fail as u32;
        return 1;
    }
    let (walk, message) = (&mut scratch.dns.walk, &scratch.dns.message);
    let loaded = message.handoff.len;
    walk.message_len = PREFIX_LEN as u32 + u32::from(u16::from_be(message.bytes[0] as u16));
    if loaded < walk.message_len.min(HEAD_LEN as u32) {
        // Nobody can use a part of a message, so this one may go on.
        if let Some(head) = message.bytes.first_chunk() {
            let _ = MESSAGE_HEADS.insert(&walk.key, head, 0);
        }
        (walk.carried, walk.at) = (loaded, walk.end);
        return 1;
    }
    walk.read_len = loaded.min(walk.message_len) - PREFIX_LEN as u32;
    let verdict = if FROM == CLIENT {
        judge_query(skb, scratch)
    } else if scan::find_routed_name(scratch) {
        response::judge(skb, scratch)
    } else {
        Verdict::Pass
    };
    let walk = &mut scratch.dns.walk;
    walk.verdict = verdict as u32;
    if verdict != Verdict::Pass {
        return 1;
    }
    (walk.at, walk.carried) = (walk.at + walk.message_len - walk.carried, 0);
    walk.messages += 1;
    (walk.at >= walk.end).into()
}

#[inline(never)]
fn judge_query(skb: Skb, scratch: &mut Scratch) -> Verdict {
    if !scan::query(scratch) {
        return Verdict::Pass;
    }
    query::look_up(&mut scratch.query);
    let Some(rule) = query::has_views(&scratch.query)
        .then(|| query::rule(scratch))
        .flatten()
    else {
        return Verdict::Pass;
    };
    let is_ours =
        query::leads_to_address(query::kind(&scratch.query)) || rule.lookup & lookup::IN_EXIT != 0;
    if rule.action == action::DIRECT || !is_ours || query::is_tunnelled_anyway(scratch, rule) {
        Verdict::Pass
    } else if rule.action == action::HOLD {
        Verdict::Undecided
    } else if query::may_pass(scratch, rule) {
        Verdict::Pass
    } else if ask::is_agent_alive(skb, rule.lookup & lookup::MAY_PASS != 0) {
        Verdict::ToAgent
    } else if rule.lookup & lookup::MAY_PASS != 0 || rule.direct_on_failure != 0 {
        // The response goes on if it has the addresses that the kernel knows.
        Verdict::Pass
    } else {
        Verdict::Fail
    }
}

/// `message` is the sequence number at which the agent is to start reading.
#[inline(never)]
fn hand_off(skb: Skb, scratch: &mut Scratch, stream: &Stream, message: u32, kind: u32) -> Outcome {
    let start = data_start(scratch);
    let known = stream.next.wrapping_sub(sequence_at(scratch, start));
    let is_joined = stream.carried != 0 && known < data_end(skb, scratch) - start;
    let (carried, from) = if is_joined {
        (stream.carried, start + known)
    } else {
        (0, start)
    };
    if !load(skb, scratch, carried, from) {
        return Err(Reason::DnsUnroutable.into());
    }
    let sequence = sequence_at(scratch, from).wrapping_sub(carried);
    let handoff = &mut scratch.dns.message.handoff;
    (handoff.sequence, handoff.carried, handoff.message_at) =
        (sequence, carried, message.wrapping_sub(sequence));
    handoff.is_behind_netkit =
        (scratch.dns.lookup.client.way == way::INTO_POD && skb.ingress_ifindex() == 0).into();
    let header = bytemuck::must_cast_mut::<_, [u8; 64]>(&mut handoff.tcp_header);
    skb.load_some(
        scratch.packet.l4,
        header,
        scratch.packet.transport_header_len(),
    )?;
    ask::agent(scratch, kind)?;
    Err(Stop::Consumed)
}

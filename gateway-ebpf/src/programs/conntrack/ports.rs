//! Source ports on an exit, shared between all pods and the node itself.

use aya_ebpf::{
    bindings::{BPF_F_CURRENT_NETNS, BPF_NOEXIST},
    helpers,
};
use byway_ebpf::{
    address::{Tuple, family, protocol},
    flow::{Flow, delivery},
    gateway::{FIRST_STEADY_PORT, TAKEOVER_PORTS},
    settings::{ALL_PORTS, FIRST_PORT},
};

use super::{address_pairs, flows};
use crate::common::{
    maps::{FLOW_INDEX, NODE_PORTS, SECOND, entry, now, setting},
    packet::{Packet, tcp},
    records::{NodePort, Ports},
    scratch::Scratch,
    skb::{Skb, repeat},
};

const PROBES: u32 = 1024;
/// After this many, free ports count as scarce.
const PATIENT_PROBES: u64 = 16;
const CLOSING_SECONDS: u32 = 60;

struct Search<'a> {
    skb: Skb,
    scratch: &'a mut Scratch,
}

/// Finds a source port for `scratch.draft`, and enters the reply's key for `scratch.slot`.
/// For a remote flow, the caller has filled in `scratch.ports`.
#[inline(always)]
pub fn allocate(skb: Skb, scratch: &mut Scratch) -> bool {
    scratch.key = scratch
        .draft
        .translated
        .reversed(scratch.draft.reply_side());
    address_pairs::add(&scratch.key);
    if !scratch.draft.is_remote() {
        // Only a gateway sees these ports, so the node's sockets are no concern.
        let len = ALL_PORTS * u32::from(scratch.draft.delivery == delivery::GATEWAY);
        scratch.ports = Ports {
            wanted: 0,
            first: FIRST_PORT as u16,
            len,
        };
    }
    scratch.draft.translated.source_port = 0;
    repeat(PROBES, &mut Search { skb, scratch }, probe);
    scratch.draft.translated.source_port != 0
}

extern "C" fn probe(attempt: u64, search: &mut Search) -> u64 {
    let scratch = &mut *search.scratch;
    if attempt == 2 * PATIENT_PROBES && scratch.ports.len == TAKEOVER_PORTS.into() {
        // They have run out. By then the nodes have told a new holder of most old flows.
        (scratch.ports.first, scratch.ports.len) =
            (FIRST_STEADY_PORT, FIRST_STEADY_PORT.wrapping_neg().into());
    }
    scratch.key.destination_port = match scratch.ports.wanted {
        wanted @ 1.. if attempt == 0 => wanted,
        _ => candidate(&scratch.draft, &scratch.ports, attempt),
    };
    let mut slot = 0;
    if let Some(holder) = flows::find(&scratch.key, &mut slot) {
        if attempt < PATIENT_PROBES || !flows::is_finished_exchange(holder, &scratch.draft) {
            return 0;
        }
        flows::release(holder, slot);
    }
    let is_taken = node_has_sent(&scratch.key)
        || (scratch.ports.len == 0 && node_has_socket(search.skb, scratch))
        || FLOW_INDEX
            .insert(&scratch.key, &scratch.slot, BPF_NOEXIST.into())
            .is_err();
    if is_taken {
        return 0;
    }
    scratch.draft.translated.source_port = scratch.key.destination_port;
    scratch.flow_cache.record(&scratch.key, scratch.slot);
    1
}

/// The first choice depends only on the sender's address and port. So a server sees a port reused
/// just when the pod reuses one, which its TIME_WAIT handling expects. Later choices are
/// scattered: with a common stride, the ports in use would form runs longer than the search.
#[inline(always)]
fn candidate(draft: &Flow, ports: &Ports, attempt: u64) -> u16 {
    let original = &draft.original;
    let skipped = if ports.len == 0 {
        u32::from(setting!(skipped_ports_len))
    } else {
        0
    };
    let len = if ports.len == 0 {
        ALL_PORTS - skipped
    } else {
        ports.len
    };
    let start = (original.source.0 ^ original.source.1).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
    let first = start + u64::from(original.source_port);
    let scatter = ((first << 10 | attempt) * attempt).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let position = first + ((scatter ^ scatter >> 32) & 0xffff_ffff);
    let among = |choices: u32| position.checked_rem(choices.into()).unwrap_or(0) as u32;
    // A whole node may need them all.
    let offset = if draft.is_remote() {
        among(len)
    } else {
        share_of(draft.holder, among(len / 8 * 7))
    };
    let port = u32::from(ports.first) + offset;
    (if port < setting!(skipped_ports_first).into() {
        port
    } else {
        port + skipped
    }) as u16
}

/// A sender may use seven of each eight ports. Each leaves out different ones, so none can take all of another's.
#[inline(always)]
fn share_of(holder: u32, choice: u32) -> u32 {
    let (group, place) = (choice / 7, choice % 7);
    let mixed = (u64::from(holder) << 16 | u64::from(group)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let left_out = ((mixed ^ mixed >> 32).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 61) as u32;
    group * 8 + (left_out + 1 + place) % 8
}

/// Whether a packet with the tuple `scratch.key` is for the node, or for a connection that it forwards.
#[inline(always)]
pub fn is_the_nodes(skb: Skb, scratch: &mut Scratch) -> bool {
    node_has_sent(&scratch.key) || node_has_socket(skb, scratch)
}

#[inline(always)]
fn node_has_sent(reply_key: &Tuple) -> bool {
    entry(NODE_PORTS.get_ptr_mut(reply_key)).is_some_and(|port| now() < port.expires)
}

/// Whether a packet with the tuple `scratch.key` would reach one of the node's sockets.
#[inline(always)]
fn node_has_socket(skb: Skb, scratch: &mut Scratch) -> bool {
    let key = &scratch.key;
    let ports = bytemuck::must_cast([key.source_port.to_be(), key.destination_port.to_be()]);
    let lookup = &mut scratch.buffer.words;
    if key.family == family::V4 {
        [lookup[0], lookup[1], lookup[2]] = [key.source.v4(), key.destination.v4(), ports];
        has_socket::<12>(skb, key.protocol, lookup.as_mut_ptr())
    } else {
        [lookup[0], lookup[1], lookup[2], lookup[3]] = bytemuck::must_cast(key.source);
        [lookup[4], lookup[5], lookup[6], lookup[7]] = bytemuck::must_cast(key.destination);
        lookup[8] = ports;
        has_socket::<36>(skb, key.protocol, lookup.as_mut_ptr())
    }
}

#[inline(always)]
fn has_socket<const LEN: u32>(skb: Skb, protocol: u8, lookup: *mut u32) -> bool {
    let (context, lookup, netns) = (skb.raw().cast(), lookup.cast(), BPF_F_CURRENT_NETNS as u64);
    // SAFETY: `lookup` holds a `struct bpf_sock_tuple` of `LEN` bytes, and a socket that is found
    // is released once.
    unsafe {
        let socket = match protocol {
            protocol::TCP => helpers::bpf_sk_lookup_tcp(context, lookup, LEN, netns, 0),
            protocol::UDP => helpers::bpf_sk_lookup_udp(context, lookup, LEN, netns, 0),
            _ => return false,
        };
        !socket.is_null() && helpers::bpf_sk_release(socket.cast()) == 0
    }
}

/// Whether [`allocate`] could hand out `port`.
#[inline(always)]
pub fn is_shared(port: u16) -> bool {
    u32::from(port) >= FIRST_PORT
        && port.wrapping_sub(setting!(skipped_ports_first)) >= setting!(skipped_ports_len)
}

/// Keeps flows off the tuple of a packet that the node itself sends into an exit.
#[inline(always)]
pub fn note_node_use(reply_key: &Tuple, packet: &Packet) {
    let known = entry(NODE_PORTS.get_ptr_mut(reply_key));
    let was_closing = known.as_ref().is_some_and(|port| port.is_closing != 0);
    let is_closing =
        packet.has_flag(tcp::FIN | tcp::RST) || (was_closing && !packet.has_flag(tcp::SYN));
    let seconds = match packet.tuple.protocol {
        protocol::TCP if is_closing => CLOSING_SECONDS,
        protocol::TCP => setting!(tcp_idle_seconds),
        _ => setting!(udp_idle_seconds),
    };
    let port = NodePort {
        expires: now() + u64::from(seconds) * SECOND,
        is_closing: is_closing.into(),
    };
    match known {
        Some(known) => *known = port,
        None => drop(NODE_PORTS.insert(reply_key, &port, 0)),
    }
}

//! What the scratch memory and the private maps hold.

use bytemuck::{Pod, Zeroable};
use byway_ebpf::{
    address::{Address, Tuple},
    dns::{AnswerKey, Client, Handoff, OPT_ROOM, Pattern},
    flow::Origin,
    gateway::{AddressKey, Header},
};

use super::packet::{Ipv4, Ipv6};

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Ticket {
    /// As the pod sent it.
    pub tuple: Tuple,
    pub origin: Origin,
    pub expires: u64,
    /// One for each stamped packet that has not reached an uplink, or very many for unrouted datagrams.
    pub uses: u64,
    /// One of [`purpose`].
    pub purpose: u64,
}

pub mod purpose {
    pub const OPENING: u64 = 0;
    /// It may be the reply to an inbound datagram.
    pub const REPLY: u64 = 1;
    /// It is for a virtual IP, and has the [true address](crate::nat::direct) in its place.
    pub const READDRESSED: u64 = 2;
}

/// The headers in front of a packet between nodes, but for the first.
#[repr(C)]
pub struct Wrapping {
    pub udp: [u16; 4],
    pub header: Header,
    pub source: Address,
    pub destination: Address,
    pub key: AddressKey,
    /// Of those two addresses.
    pub family: u32,
    /// The device by which it has come. Zero for this node's own.
    pub arrived_by: u32,
    pub macs: [u32; 3],
}

/// Where a flow's source port may lie.
#[repr(C)]
pub struct Ports {
    /// To be tried first, or zero.
    pub wanted: u16,
    pub first: u16,
    /// Zero: among those that the node's own sockets leave.
    pub len: u32,
}

/// A CPU's own part of the [flow cache](crate::conntrack::flow_cache).
#[repr(C)]
pub struct FlowCache(pub [u32; 256]);

/// An entry of the [pass cache](crate::conntrack::pass_cache).
#[repr(C)]
pub struct Pass {
    pub tuple: Tuple,
    /// The hook's, and the one by which the packet came to the node.
    pub devices: u64,
    pub epoch: u64,
    pub hash_before: u32,
    pub hash_after: u32,
    pub is_judged: u64,
}

pub const PASSES: usize = 128;

/// What that cache needs to know of the packet as it came to the hook.
#[repr(C)]
pub struct Arrival {
    pub epoch: u64,
    pub hash: u32,
    pub may_repeat: u32,
}

#[repr(C)]
pub struct Datagram {
    pub source: Address,
    pub destination: Address,
    pub id: u32,
    pub ifindex: u32,
}

#[repr(C)]
pub struct Fate {
    pub recorded: u64,
    /// The flow's slot, or [`NO_SLOT`].
    pub slot: u32,
    pub was_dropped: u32,
}

/// A connection in an exit that is not a flow, and may have no socket here: a masqueraded one, say.
#[repr(C)]
pub struct NodePort {
    pub expires: u64,
    pub is_closing: u64,
}

/// A header and a question, with room to write a whole label past the longest name.
pub const MESSAGE_LEN: usize = 336;

/// What a response repeats of its query.
#[repr(C)]
pub struct Asked {
    /// Id, flags and the four counts, as on the wire.
    pub header: [u16; 6],
    /// Type and class, as on the wire.
    pub tail: [u16; 2],
    pub name_len: u32,
    /// Zero if the query has no OPT record.
    pub udp_payload: u32,
    /// The response's OPT record, with zeros after it.
    pub opt: [u64; OPT_ROOM / 8],
    pub opt_len: u64,
}

#[repr(C)]
pub struct Query {
    pub asked: Asked,
    pub key: AnswerKey,
    pub pattern: Pattern,
    /// Of the name in `key`.
    pub hash: u64,
    /// Outlasts the packet: the DNS server that this CPU has just seen, which needs no lookup.
    pub last_server: u64,
    pub labels: u32,
    /// As it came, until the parser has put dots into its name.
    pub message: [u64; MESSAGE_LEN / 8],
    pub label_starts: [u8; 256],
    pub echoed_name: [u64; 32],
    /// The name is a routed one with the pod's first search domain after it.
    pub is_expansion: bool,
}

/// A query whose response needs checking, or a connection of DNS over TCP.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Lookup {
    pub client: Client,
    pub expires: u64,
    /// Of the name that it asks for, if it is routed and has gone on to the server. Else zero.
    pub passed_hash: u64,
    /// The client's and the server's.
    pub streams: [Stream; 2],
    /// Where the server's message ends that the agent is to replace.
    pub held_until: u32,
    /// How many of the server's messages the client will then have.
    pub held_count: u32,
    pub padding: u32,
    /// One of [`stage`].
    pub stage: u32,
}

pub mod stage {
    pub const OPENING: u32 = 0;
    /// The client has sent data, so it is known where the server's begins.
    pub const OPEN: u32 = 1;
    pub const HELD: u32 = 2;
    /// The agent stands in for the server.
    pub const TAKEN_OVER: u32 = 3;
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Stream {
    /// The sequence number of the first byte that is yet to be read.
    pub next: u32,
    /// How many bytes of its message came before that, and are in `MESSAGE_HEADS`.
    pub carried: u32,
    /// How many have gone on.
    pub messages: u32,
    pub padding: u32,
}

#[repr(C)]
pub struct Heard {
    pub until: u64,
    pub digest: u64,
}

/// A message of DNS over TCP is judged once this much of it has come.
pub const HEAD_LEN: usize = 1024;
/// The most that is read of a message.
pub const READ_LEN: usize = 4096;
/// The length before a message of DNS over TCP. A datagram is put at the same place.
pub const PREFIX_LEN: usize = 2;

/// It goes into the ring as it lies.
#[repr(C)]
pub struct Message {
    pub handoff: Handoff,
    /// The verifier wants room for the longest read at the highest offset.
    pub bytes: [u64; (READ_LEN + HEAD_LEN) / 8],
}

/// Where the reading of a response has come to, and what it has found.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Scan {
    pub question_hash: u64,
    pub excepted_by: u64,
    /// Offsets into the message.
    pub at: u32,
    pub cursor: u32,
    /// How much of a name has been spelt out.
    pub name_len: u32,
    pub is_name_whole: u32,
    pub records_read: u32,
    /// One of `dns::scan::finding`.
    pub finding: u32,
    /// What the finding would be, for the name in hand.
    pub place: u32,
    pub padding: u32,
    pub is_optional: u32,
    /// How many answers are CNAMEs, and how many are not.
    pub aliases: u32,
    pub others: u32,
    pub digest: u32,
    pub longest_ttl: u32,
    pub shortest_ttl: u32,
}

/// Where the reading of a segment has come to.
#[repr(C)]
pub struct Walk {
    /// In `LOOKUPS`, with the direction in the lowest bit.
    pub key: u64,
    /// Offsets into the packet.
    pub at: u32,
    pub end: u32,
    pub carried: u32,
    /// Of the message in hand: how much of it has been read, and its whole length.
    pub read_len: u32,
    pub message_len: u32,
    /// One of `dns::response::Verdict`.
    pub verdict: u32,
    /// How many of the stream have gone on, with those of this segment.
    pub messages: u64,
}

#[repr(C)]
pub struct Dns {
    pub lookup: Lookup,
    pub scan: Scan,
    pub walk: Walk,
    /// The query is to go to an exit's resolver by a flow, since no agent is there to forward it.
    pub needs_flow: u64,
    pub message: Message,
}

pub const QUOTE_LEN: usize = 96;
pub const PAYLOAD_LEN: usize = 8 + QUOTE_LEN;

/// Room for the parts of a packet that is being built or examined.
#[repr(C)]
pub struct Buffer {
    pub ipv6: Ipv6,
    pub ipv4: Ipv4,
    pub macs: [u32; 3],
    pub words: [u32; PAYLOAD_LEN / 4],
}

impl Buffer {
    #[inline(always)]
    pub fn clear(&mut self) {
        for word in &mut self.words {
            // SAFETY: `word` is a valid reference. Volatile keeps this from becoming a byte-wise memset.
            unsafe { core::ptr::write_volatile(word, 0) };
        }
    }

    #[inline(always)]
    pub fn bytes(&mut self) -> &mut [u8; PAYLOAD_LEN] {
        bytemuck::must_cast_mut(&mut self.words)
    }
}

pub const CHUNK_LEN: usize = 256;
/// Enough for the longest datagram and its headers.
pub const CHUNKS: u32 = 257;

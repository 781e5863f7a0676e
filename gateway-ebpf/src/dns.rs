//! The tables from which the kernel answers DNS queries, and what it asks of the agent.

use bytemuck::{Pod, Zeroable};

use crate::{
    address::{Address, Tuple},
    flow::Origin,
};

pub const PORT: u16 = 53;
/// Room for 14 A or 8 AAAA records, which fit 512 bytes after the longest question.
pub const RECORDS_LEN: usize = 224;
pub const MAX_ANSWERS: u32 = 1 << 17;
/// In seconds. A pod is told no longer TTL for a routed name.
pub const MAX_TTL: u32 = 30;
pub const OPT_LEN: usize = 11;
/// With the longest cookie, in whole words.
pub const OPT_ROOM: usize = 56;
/// The code of the EDNS option.
pub const COOKIE: u16 = 10;
/// The lengths of a cookie that has a server's part. One without it is never echoed, and none is
/// made up: a client would then refuse the answers of a server that has no cookies.
pub const FULL_COOKIE: core::ops::RangeInclusive<usize> = 16..=40;
/// The header's Z bit, which no server sets and every client ignores.
pub const RESERVED_FLAG: u16 = 0x40;
pub const UDP_PAYLOAD: u16 = 1232;
/// The agent holds a UDP socket here. That socket's existence is how the programs know it is alive.
pub const LIVENESS_SOCKET: [u8; 4] = [127, 183, 183, 183];
/// The view that gives a name's own addresses, from the agent's own resolver. Others are routes' ids.
pub const PLAIN_VIEW: u64 = 1;

/// In a key of `DNS_SERVERS`, in the place of a name's hash.
pub const ALL_NAMES: u64 = 0;

pub mod record_type {
    pub const A: u16 = 1;
    pub const CNAME: u16 = 5;
    pub const MX: u16 = 15;
    pub const AAAA: u16 = 28;
    pub const SRV: u16 = 33;
    pub const OPT: u16 = 41;
    pub const SVCB: u16 = 64;
    pub const HTTPS: u16 = 65;
    pub const ANY: u16 = 255;
}

pub mod rcode {
    pub const NO_ERROR: u8 = 0;
    pub const SERVER_FAILURE: u8 = 2;
    pub const NO_SUCH_NAME: u8 = 3;
}

/// A name in lower case, last byte first, so that a wildcard is a prefix: `moc.elpmaxe.tig`.
/// A whole name includes the zero after it, and a wildcard ends with a dot.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct NameKey {
    pub bits: u32,
    pub reversed: [u8; 256],
}

impl NameKey {
    pub fn exact(name: &str) -> Self {
        Self::of(name, 0)
    }

    /// Every name below `base`; every name, if it is empty.
    pub fn below(base: &str) -> Self {
        if base.is_empty() {
            Self::zeroed()
        } else {
            Self::of(base, b'.')
        }
    }

    /// The name's bytes, first one first.
    pub fn bytes(&self) -> impl Iterator<Item = u8> {
        self.reversed.into_iter().rev().filter(|byte| *byte != 0)
    }

    fn of(name: &str, end: u8) -> Self {
        let mut key = Self::zeroed();
        for (slot, byte) in key.reversed.iter_mut().zip(name.bytes().rev().chain([end])) {
            *slot = byte;
            key.bits += 8;
        }
        key
    }
}

pub const EVERY_ROUTE: u64 = u64::MAX;

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Pattern {
    /// In `RULES`, where a rule's route is the view that the sender gets. Zero: not ours.
    pub group: u32,
    /// It is the bare `*`, which takes no single label.
    pub is_bare: u8,
    /// The API server's name, which the node must be able to resolve with no agent.
    pub is_vital: u8,
    /// For the zone of Services: how many labels a pod's first search domain has.
    pub search_labels: u16,
    /// A route that takes no alias that such a name leads to, or [`EVERY_ROUTE`], or zero.
    pub excepted_by: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Pod, Zeroable)]
pub struct AnswerKey {
    pub view: u64,
    pub padding: u32,
    pub name: NameKey,
}

/// Records as on the wire, owned by a pointer to the question. The rest of `bytes` is zero.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct RecordSet {
    pub count: u16,
    pub len: u16,
    /// The name has more, so the agent should answer if it can.
    pub is_partial: u16,
    /// No resolver has answered for this family, so it gets SERVFAIL.
    pub has_failed: u16,
    /// Of all the addresses, also those that do not fit.
    pub digest: u32,
    pub bytes: [u32; RECORDS_LEN / 4],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Answer {
    /// After this the agent is asked, if it is alive.
    pub fresh_until: u64,
    pub rcode: u32,
    /// The resolver fails for it, so no pod's query is sent there.
    pub is_failing: u32,
    pub a: RecordSet,
    pub aaaa: RecordSet,
}

/// What every hook needs to know of DNS with no lookup.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Situation {
    /// Some route wants some lookups.
    pub has_names: u32,
    /// A response may reach a pod past the hook on the egress of its interface.
    pub may_skip_pod_egress: u32,
    /// Some pods have no such hook, so a response from a server on the node may pass no hook at all.
    pub lacks_pod_egress_hooks: u32,
    /// A policy may watch what pods ask of any server, and not only of those in `RESOLVERS`.
    pub has_dns_proxy: u32,
    /// An interface with a higher index is that of a pod that has no hook.
    pub newest_link: u32,
    /// What arrives by one of these comes from a pod of this node.
    pub pod_bridges: [u32; 3],
}

/// The bits of a rule's `lookup`.
pub mod lookup {
    /// Other kinds of record than addresses are also asked through the exit.
    pub const IN_EXIT: u8 = 1;
    /// The pod's own server can give the answer, where a policy by name sees it.
    pub const MAY_PASS: u8 = 2;
    /// No route matches the name. The pod's whole internet goes through the exit, so its lookups do.
    pub const ONLY_FORWARDED: u8 = 4;
    /// A team's route, which may name anything and so must not hold up a pod that is not identified.
    pub const NEVER_HOLDS: u8 = 32;

    /// The rule's `to` is the exit's resolver, and an address of this family.
    #[inline(always)]
    pub fn to_resolver(family: u8) -> u8 {
        8 << (family & 1)
    }
}

/// How a response gets to its client.
pub mod way {
    /// Straight into the pod, past the CNI's programs.
    pub const INTO_POD: u8 = 0;
    /// It arrives at the interface by which the query was leaving, and the stack undoes its own NAT.
    pub const INBOUND: u8 = 1;
    /// It goes on through the egress of the pod's interface.
    pub const OUTBOUND: u8 = 2;
}

/// The sender of a query, as the first hook to see it knew it.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Client {
    /// Of the query.
    pub tuple: Tuple,
    pub origin: Origin,
    pub class: u32,
    /// One of [`way`].
    pub way: u8,
    /// The response may pass no hook of the client's own, so the first hook that sees it checks it.
    pub is_checked_early: u8,
    /// It serves DNS itself.
    pub is_exempt: u8,
    /// It asked one of `RESOLVERS`.
    pub asks_resolver: u8,
}

pub mod handoff {
    /// A query that the kernel cannot answer.
    pub const QUERY: u32 = 0;
    /// A query that has gone on to the pod's server. The agent answers if that stays silent.
    pub const PASSED: u32 = 1;
    /// The response to such a query, which has gone on to the pod.
    pub const ANSWERED: u32 = 2;
    /// A response that leads to a routed name, and has been dropped.
    pub const RESPONSE: u32 = 3;
    /// The same, where the agent's own resolver has answered a query that the kernel saw.
    pub const TRUSTED_RESPONSE: u32 = 4;
    /// The client's segment at which the agent takes a TCP connection over from its server.
    pub const FIRST_SEGMENT: u32 = 5;
    /// A later one.
    pub const CLIENT_SEGMENT: u32 = 6;
    /// A server's segment with a response that leads to a routed name. It has been dropped.
    pub const SERVER_SEGMENT: u32 = 7;
}

/// What the kernel hands to the agent. `len` bytes follow it: a segment's data, or two spare bytes and a
/// datagram's.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Handoff {
    pub client: Client,
    /// For a query. Zero: ask cluster DNS, and refuse an answer that `autopath` made up.
    pub view: u64,
    /// One of [`handoff`].
    pub kind: u32,
    pub len: u32,
    /// For a segment: the sequence number of the first byte.
    pub sequence: u32,
    /// How many of the bytes are from earlier segments, which have gone on.
    pub carried: u32,
    /// Where the first of a client's messages starts, or the server's message that is meant.
    pub message_at: u32,
    /// The client is behind a netkit device, on which nothing can be sent in its name.
    pub is_behind_netkit: u32,
    pub tcp_header: [u64; 8],
}

/// The sum of these over a set of addresses tells it from another, in whatever order they come.
#[inline(always)]
pub fn digest(address: Address) -> u32 {
    let mixed = (address.0.rotate_left(29) ^ address.1 ^ 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 32).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) as u32
}

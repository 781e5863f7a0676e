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
pub const UDP_PAYLOAD: u16 = 1232;
/// The agent holds a UDP socket here. That socket's existence is how the programs know it is alive.
pub const LIVENESS_SOCKET: [u8; 4] = [127, 183, 183, 183];
/// The view that gives a name's own addresses, from the agent's own resolver. Others are routes' ids.
pub const PLAIN_VIEW: u64 = 1;

pub mod record_type {
    pub const A: u16 = 1;
    pub const AAAA: u16 = 28;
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
    pub bytes: [u32; RECORDS_LEN / 4],
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Answer {
    /// After this the agent is asked, if it is alive.
    pub fresh_until: u64,
    pub rcode: u64,
    pub a: RecordSet,
    pub aaaa: RecordSet,
}

/// A query that the kernel could not answer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Miss {
    pub tuple: Tuple,
    pub origin: Origin,
    /// Zero: ask cluster DNS, and refuse an answer that `autopath` made up.
    pub view: u64,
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
    /// As on the wire.
    pub name: [u8; 256],
}

/// Where a pod's DNS over TCP goes for a moment, after it was sent a truncated answer.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct TcpInvitation {
    /// The address that the pod asked. Its connections to any other are left alone.
    pub resolver: Address,
    pub listener: Address,
    pub expires: u64,
}

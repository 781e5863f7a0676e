//! What the scratch memory and the private maps hold.

use byway_ebpf::{
    address::{Address, Tuple},
    dns::{AnswerKey, Miss, Pattern},
    flow::Origin,
};

use super::packet::{Ipv4, Ipv6};

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Ticket {
    /// As the pod sent it.
    pub tuple: Tuple,
    pub origin: Origin,
    pub expires: u64,
    /// One for each stamped packet that has not reached an uplink.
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

/// By a byte of a tuple's hash: more of that hash, and the slot.
#[repr(C)]
pub struct FlowCache(pub [[u32; 2]; 256]);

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

pub const MESSAGE_LEN: usize = 288;

#[repr(C)]
pub struct Query {
    pub asked: Miss,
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

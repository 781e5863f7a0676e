//! What happened to flows lately, for `flows -f` and the status page.
//!
//! `FLOW_EVENTS` is an array that holds three rings, which overwrite their oldest events. Unlike a
//! kernel ring buffer it serves any number of readers, and needs none.

use bytemuck::{Pod, Zeroable};

use crate::address::Tuple;

/// The entry of `FLOW_EVENTS_STATE` that holds until when someone watches, or zero.
pub const WATCHED_UNTIL: u32 = 0;
pub const STATE_ENTRIES: u32 = 4;
pub const PLACES: u32 = REFUSALS.first + REFUSALS.len;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ring {
    /// The entry of `FLOW_EVENTS_STATE` that counts its events.
    pub counter: u32,
    first: u32,
    /// A power of two.
    pub len: u32,
}

/// [`kind::OPENED`] and [`kind::CLOSED`], while someone watches.
pub const FLOWS: Ring = Ring {
    counter: 1,
    first: 0,
    len: 8192,
};
/// [`kind::WAITING`] and [`kind::ADMITTED`], while someone watches.
pub const ADMISSIONS: Ring = Ring {
    counter: 2,
    first: FLOWS.len,
    len: 4096,
};
/// [`kind::REFUSED`] and [`kind::BLOCKED`], always.
pub const REFUSALS: Ring = Ring {
    counter: 3,
    first: ADMISSIONS.first + ADMISSIONS.len,
    len: 1024,
};

impl Ring {
    #[inline(always)]
    pub fn place_of(self, number: u64) -> u32 {
        self.first + (number as u32 & (self.len - 1))
    }
}

pub mod kind {
    pub const OPENED: u8 = 1;
    pub const CLOSED: u8 = 2;
    /// A first packet went into the stack with a ticket.
    pub const WAITING: u8 = 3;
    /// It came out.
    pub const ADMITTED: u8 = 4;
    pub const REFUSED: u8 = 5;
    /// Its sender tries again, and it never came out.
    pub const BLOCKED: u8 = 6;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Event {
    /// Counts from zero in each ring.
    pub number: u64,
    /// Nanoseconds of the monotonic clock, like `opened` and `expires`.
    pub at: u64,
    pub tuple: Tuple,
    /// Of a flow that opens or closes: as the server sees it.
    pub translated: Tuple,
    pub route: u64,
    pub exit: u64,
    pub opened: u64,
    pub expires: u64,
    pub bytes_out: u64,
    pub bytes_in: u64,
    /// The sender's, where it is known.
    pub generation: u32,
    pub kind: u8,
    /// Of a refusal: a [`Reason`](crate::reason::Reason).
    pub reason: u8,
    /// As in the flow.
    pub sent: u8,
    pub received: u8,
    /// A reader copies an event with no lock, and knows a whole one by this.
    pub seal: u64,
}

impl Event {
    #[inline(always)]
    pub fn digest(&self) -> u64 {
        let [words @ .., _seal] = bytemuck::must_cast_ref::<_, [u64; 20]>(self);
        words.iter().fold(1, |digest: u64, word| {
            (digest ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        })
    }

    pub fn is_whole(&self) -> bool {
        self.seal == self.digest()
    }
}

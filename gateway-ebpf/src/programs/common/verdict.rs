//! What a step of a hook can decide, and counting drops.

use aya_ebpf::{
    bindings::{TC_ACT_SHOT, TC_ACT_UNSPEC},
    programs::TcContext,
};
use aya_log_ebpf::debug;
use byway_ebpf::{address::Tuple, reason::Reason};

use super::{
    maps::{DROPS, entry},
    skb::Skb,
};

/// On to the next program, then the stack: `TCX_NEXT`, and `TC_ACT_UNSPEC` in classic tc.
pub const NEXT: i32 = TC_ACT_UNSPEC;

/// Why a hook does no more with a packet.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stop {
    Pass,
    /// The agent has it now.
    Consumed,
    Drop(Reason),
}

impl From<Reason> for Stop {
    #[inline(always)]
    fn from(reason: Reason) -> Self {
        Self::Drop(reason)
    }
}

/// `Ok` from a step means "go on", and from a whole hook, "redirected".
///
/// Steps leave what they find in [`Scratch`], so that this is one byte. A result with a payload has
/// undefined bytes, which the compiler may copy and the verifier then refuses to read.
pub type Outcome = Result<(), Stop>;

/// Counts a drop, and returns its verdict.
#[inline(always)]
pub fn discard(reason: Reason) -> i32 {
    if let Some(count) = entry(DROPS.get_ptr_mut(reason as u32)) {
        *count += 1;
    }
    TC_ACT_SHOT
}

/// Logs a drop or a new flow. Unless the agent loads the programs for debugging, the verifier removes it.
#[inline(never)]
pub fn log(skb: Skb, tuple: &Tuple, dropped: Option<Reason>) {
    let context = TcContext::new(skb.raw());
    let source = bytemuck::cast_ref::<_, [u8; 16]>(&tuple.source);
    let destination = bytemuck::cast_ref::<_, [u8; 16]>(&tuple.destination);
    // The agent turns these fields into words: formatting here would cost more stack than there is.
    debug!(
        &context,
        "{} {} {} {:i} {} {:i} {}",
        dropped.map_or(u8::MAX, |reason| reason as u8),
        tuple.family,
        tuple.protocol,
        *source,
        tuple.source_port,
        *destination,
        tuple.destination_port
    );
}

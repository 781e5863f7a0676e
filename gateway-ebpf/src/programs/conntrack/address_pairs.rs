//! A filter of the pairs of addresses that have had a flow, open or ended.
//!
//! Other packets need no look into the flow index, which would cost each a cache miss. A set bit only
//! means "perhaps", and none is ever cleared. The agent lists the pairs of earlier programs' flows in
//! the prefilter bitmap. The filter is believed only while that agent owns the node, since the next one's
//! programs make flows that it does not know.

use byway_ebpf::{
    address::Tuple,
    prefilter,
    settings::{FROZEN_AFTER_SECONDS, duty},
};

use crate::common::{
    atomic, liveness_socket,
    maps::{entry, prefilter_bit},
    scratch,
    skb::Skb,
};

const WORDS: usize = 1 << 14;

#[unsafe(link_section = ".bss.pairs")]
#[unsafe(no_mangle)]
static mut ADDRESS_PAIRS: [u64; WORDS] = [0; WORDS];

/// Twice the tick in which the filter was last reviewed, plus one if it is to be believed.
#[unsafe(link_section = ".data.state")]
#[unsafe(no_mangle)]
static mut PAIRS_REVIEW: u64 = 0;

#[inline(always)]
fn last_review() -> u64 {
    // SAFETY: the word is aligned, and any value that another CPU writes is valid.
    unsafe { (&raw const PAIRS_REVIEW).read_volatile() }
}

/// Call it before a packet's lookups. The next agent needs far longer than a tick to load its programs.
#[inline(always)]
pub fn review(skb: Skb, tick: u64) {
    if last_review() / 2 != tick {
        let holds = liveness_socket::is_agent_alive(skb, duty::SOLE_OWNER, FROZEN_AFTER_SECONDS);
        // SAFETY: as above.
        unsafe { (&raw mut PAIRS_REVIEW).write_volatile(2 * tick + u64::from(holds)) }
    }
}

#[inline(always)]
fn word_and_mask(hash: u32) -> (*mut u64, u64) {
    let word = (&raw mut ADDRESS_PAIRS).cast::<u64>();
    let word = word.wrapping_add(scratch::index_below::<WORDS>(hash / 64));
    (word, 1 << (hash % 64))
}

/// Call it before `key` enters the flow index.
#[inline(never)]
pub fn add(key: &Tuple) {
    let (word, mask) = word_and_mask(prefilter::hash_of_pair(key));
    if let Some(word) = entry(Some(word)).filter(|word| **word & mask == 0) {
        atomic::set_bits(word, mask);
    }
}

/// False only if neither the flow index nor `ENDED` has `key`.
#[inline(always)]
pub fn may_have_flow(key: &Tuple) -> bool {
    let hash = prefilter::hash_of_pair(key);
    let (word, mask) = word_and_mask(hash);
    // SAFETY: the word lies in the array, and any value that another CPU writes is valid.
    if unsafe { word.read_volatile() } & mask != 0 {
        return true;
    }
    let is_in_doubt = !last_review() & 1;
    // The agent lists the earlier pairs before it says that it is the sole owner.
    atomic::order_loads();
    prefilter_bit(prefilter::earlier_pair(hash)) | is_in_doubt != 0
}

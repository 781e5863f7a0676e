//! A filter of the pairs of addresses that have had a flow, open or ended.
//!
//! Other packets need no look into the flow index, which would cost each a cache miss. A set bit only
//! means "perhaps", and none is ever cleared. The agent lists the pairs of earlier programs' flows in
//! the prefilter bitmap. While other programs may be making flows, the filter is not believed.

use byway_ebpf::{address::Tuple, prefilter};

use crate::common::{
    atomic,
    maps::{SOLE_PROGRAMS, entry, prefilter_bit, setting},
    scratch,
};

const WORDS: usize = 1 << 14;

#[unsafe(link_section = ".bss.pairs")]
#[unsafe(no_mangle)]
static mut ADDRESS_PAIRS: [u64; WORDS] = [0; WORDS];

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
    let sole = entry(SOLE_PROGRAMS.get_ptr_mut(0)).map_or(0, |it| *it);
    // The agent lists the earlier pairs before it says that these programs are alone.
    atomic::order_loads();
    prefilter_bit(prefilter::earlier_pair(hash)) | (sole ^ setting!(id)) != 0
}

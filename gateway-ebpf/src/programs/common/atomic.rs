//! Atomic operations, which `core` does not offer for the BPF target.

use core::arch::asm;

#[inline(always)]
pub fn add(counter: &mut u64, amount: u64) {
    // SAFETY: the instruction touches only the aligned word that `counter` refers to.
    unsafe { asm!("lock *(u64 *)({} + 0) += {}", in(reg) counter, in(reg) amount) }
}

/// Stores `new` if the word holds `old`, and says whether it did. It is a full barrier.
#[inline(always)]
pub fn exchange(word: &mut u64, old: u64, new: u64) -> bool {
    let mut found = old;
    // SAFETY: the instruction touches only the aligned word that `word` refers to, and r0.
    unsafe {
        asm!("r0 = cmpxchg_64(r1 + 0, r0, r2)", in("r1") word, in("r2") new, inout("r0") found)
    }
    found == old
}

/// Adds one, and returns the number from before.
#[inline(always)]
pub fn next(counter: &mut u64) -> u64 {
    let mut number = 1;
    // SAFETY: the instruction touches only the aligned word that `counter` refers to, and one register.
    unsafe {
        asm!("{0} = atomic_fetch_add((u64 *)({1} + 0), {0})", inout(reg) number, in(reg) counter)
    }
    number
}

/// Unlike a plain addition, it is a barrier.
#[inline(always)]
pub fn set_bits(word: &mut u64, mask: u64) {
    // SAFETY: the instruction touches only the aligned word that `word` refers to, and one register.
    unsafe {
        asm!("{0} = atomic_fetch_or((u64 *)({1} + 0), {0})", inout(reg) mask => _, in(reg) word)
    }
}

/// Keeps later loads from overtaking earlier ones, which only arm64 would let them do.
#[inline(always)]
pub fn order_loads() {
    if cfg!(bpf_target_arch = "aarch64") {
        next(&mut 0);
    }
}

//! Waiting on conditions.

use std::{
    thread,
    time::{Duration, Instant},
};

use crate::vm;

/// How long anything may take before it counts as never. Long, for busy machines.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// An emulated processor is slower by more than this, above all in the verifier.
const GUEST_SLOWDOWN: u32 = 10;

/// [`PATIENCE`], by a guest's slower time if this is one.
pub(super) fn patience() -> Duration {
    PATIENCE * slowdown()
}

fn slowdown() -> u32 {
    if vm::is_guest() { GUEST_SLOWDOWN } else { 1 }
}

/// Polls until `probe` gives a value, or until [`PATIENCE`] runs out. In a guest, time runs slower.
pub fn eventually<T>(mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let last_try = start.elapsed() > patience();
        let found = probe();
        if found.is_some() || last_try {
            return found;
        }
        let pause = start.elapsed() / 4;
        thread::sleep(pause.clamp(
            Duration::from_millis(2),
            Duration::from_millis(100) * slowdown(),
        ));
    }
}

#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    match eventually(probe) {
        Some(found) => found,
        None => panic!("waited in vain: {what}"),
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

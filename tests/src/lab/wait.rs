//! Waiting on conditions.

use std::{
    thread,
    time::{Duration, Instant},
};

/// How long anything may take before it counts as never. Long, for busy and emulated machines.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Polls until `probe` gives a value, or until [`PATIENCE`] runs out.
pub fn eventually<T>(mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        let last_try = start.elapsed() > PATIENCE;
        let found = probe();
        if found.is_some() || last_try {
            return found;
        }
        let pause = start.elapsed() / 4;
        thread::sleep(pause.clamp(Duration::from_millis(2), Duration::from_millis(100)));
    }
}

#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    match eventually(probe) {
        Some(found) => found,
        None => panic!("waited {PATIENCE:?} in vain: {what}"),
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

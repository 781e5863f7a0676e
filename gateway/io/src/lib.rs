//! The plumbing that several crates share: the clock, threads, TLS and the state directory.

pub mod clock;
pub mod data;
pub mod descriptors;
pub mod name_log;
pub mod runtime;
pub mod secret_data;
pub mod state;
pub mod tls;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// A panic ends the process, so poisoning needs no handling.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

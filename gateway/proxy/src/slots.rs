//! How many connections may be open at once, in all and for one pod.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use byway_api::relay::{Cause, Failure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::lock;

/// Bounds memory where the descriptor limit does not.
const MAX_SLOTS: u64 = 32_768;
/// For the rest of the agent, whose lookups alone can take 600.
const KEPT_DESCRIPTORS: u64 = 1024;
/// A pod may hold this many for each that is free: three quarters of what the others leave.
const HELD_PER_FREE: u64 = 3;

#[derive(Clone, Default)]
pub(super) struct Slots(Arc<Mutex<Held>>);

#[derive(Default)]
struct Held {
    total: u64,
    capacity: u64,
    /// By the pod's generation.
    by_pod: HashMap<u32, u64>,
}

/// Room for two sockets, until it is dropped.
pub struct Slot {
    slots: Slots,
    pod: u32,
}

pub(super) fn raise_descriptor_limit() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    let current = maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
}

pub(super) fn capacity() -> u64 {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    MAX_SLOTS.min((limit - KEPT_DESCRIPTORS.min(limit / 2)) / 2)
}

impl Slots {
    /// The limit can be changed from outside, so it is read anew before each refusal.
    pub fn take(&self, pod: u32, capacity: fn() -> u64) -> Result<Slot, Failure> {
        self.try_take(pod).or_else(|_| {
            self.resize(capacity());
            self.try_take(pod)
        })
    }

    pub fn resize(&self, capacity: u64) -> u64 {
        lock(&self.0).capacity = capacity;
        capacity
    }

    fn try_take(&self, pod: u32) -> Result<Slot, Failure> {
        let mut held = lock(&self.0);
        let free = held.capacity.saturating_sub(held.total);
        let own = held.by_pod.get(&pod).copied().unwrap_or(0);
        let refusal = match free {
            0 if held.capacity < MAX_SLOTS => {
                "the relay is full; raise the agent's limit on open files"
            }
            0 => "the relay is full",
            _ if own >= free * HELD_PER_FREE => "the pod has used up its share of the relay",
            _ => {
                held.total += 1;
                held.by_pod.insert(pod, own + 1);
                let slots = self.clone();
                return Ok(Slot { slots, pod });
            }
        };
        Err(Failure::new(Cause::NoSlot, refusal))
    }

    pub fn in_use(&self) -> u64 {
        lock(&self.0).total
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut held = lock(&self.slots.0);
        held.total -= 1;
        match held.by_pod.get_mut(&self.pod) {
            Some(own @ 2..) => *own -= 1,
            _ => drop(held.by_pod.remove(&self.pod)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_greedy_pod_leaves_a_quarter_and_all_comes_back() {
        let slots = Slots::default();
        let grab = |pod| std::iter::from_fn(|| slots.take(pod, || 1600).ok()).collect::<Vec<_>>();
        let held = [grab(1), grab(2), grab(3)];
        assert_eq!(held.each_ref().map(Vec::len), [1200, 300, 75]);
        drop(held);
        assert_eq!(slots.in_use(), 0);
        assert!(lock(&slots.0).by_pod.is_empty());
    }
}

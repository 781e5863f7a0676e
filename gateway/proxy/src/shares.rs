//! Sharing the relay's connections, memory and ports between pods.
//!
//! A pod may hold three quarters of what the others leave.

use std::{
    collections::{BTreeMap, HashMap},
    mem::replace,
    sync::{Arc, Mutex},
};

use byway_io::clock;

use crate::lock;

const HELD_PER_FREE: u64 = 3;

#[derive(Clone, Default)]
pub(super) struct Pool(Arc<Mutex<Held>>);

#[derive(Default)]
struct Held {
    total: u64,
    peak: u64,
    capacity: u64,
    /// By the pod's generation.
    by_pod: HashMap<u32, u64>,
    /// What comes back by itself, by the second of that and the pod.
    lapsing: BTreeMap<(u64, u32), u64>,
}

/// It goes back to its pool when it is dropped.
pub struct Share {
    pool: Pool,
    pod: u32,
    amount: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Shortage {
    PoolEmpty,
    ShareUsed,
}

impl Pool {
    /// The capacity can be changed from outside, so it is read anew before each refusal.
    pub fn take_one(&self, pod: u32, capacity: impl Fn() -> u64) -> Result<Share, Shortage> {
        let mut held = lock(&self.0);
        if !held.lapsing.is_empty() {
            held.lapse(clock::now().as_secs());
        }
        if held.check(pod).is_err() {
            held.capacity = capacity();
            held.check(pod)?;
        }
        held.add(pod, 1);
        let (pool, amount) = (self.clone(), 1);
        Ok(Share { pool, pod, amount })
    }

    pub fn empty_share(&self, pod: u32) -> Share {
        let (pool, amount) = (self.clone(), 0);
        Share { pool, pod, amount }
    }

    pub fn resize(&self, capacity: u64) -> u64 {
        lock(&self.0).capacity = capacity;
        capacity
    }

    pub fn in_use(&self) -> u64 {
        lock(&self.0).total
    }

    /// By how much its use has fallen from the peak since the last call.
    pub fn take_fall(&self) -> u64 {
        let held = &mut *lock(&self.0);
        replace(&mut held.peak, held.total) - held.total
    }
}

impl Held {
    fn check(&self, pod: u32) -> Result<(), Shortage> {
        let own = self.by_pod.get(&pod).copied().unwrap_or(0);
        match self.capacity.saturating_sub(self.total) {
            0 => Err(Shortage::PoolEmpty),
            free if own / HELD_PER_FREE >= free => Err(Shortage::ShareUsed),
            _ => Ok(()),
        }
    }

    fn add(&mut self, pod: u32, amount: u64) {
        self.total += amount;
        self.peak = self.peak.max(self.total);
        *self.by_pod.entry(pod).or_default() += amount;
    }

    fn remove(&mut self, pod: u32, amount: u64) {
        self.total -= amount;
        match self.by_pod.get_mut(&pod) {
            Some(own) if *own > amount => *own -= amount,
            _ => drop(self.by_pod.remove(&pod)),
        }
    }

    fn lapse(&mut self, now: u64) {
        while let Some(first) = self.lapsing.first_entry().filter(|it| it.key().0 <= now) {
            let ((_, pod), amount) = first.remove_entry();
            self.remove(pod, amount);
        }
    }
}

impl Share {
    /// For what is in use already, so it always counts. Fails if it has grown past the pod's share.
    pub fn resize(&mut self, amount: u64) -> Result<(), Shortage> {
        let before = replace(&mut self.amount, amount);
        if amount > before {
            let mut held = lock(&self.pool.0);
            held.add(self.pod, amount - before);
            return held.check(self.pod);
        }
        if amount < before {
            lock(&self.pool.0).remove(self.pod, before - amount);
        }
        Ok(())
    }

    pub fn give_back_after(mut self, seconds: u64) {
        let key = (clock::now().as_secs() + 1 + seconds, self.pod);
        *lock(&self.pool.0).lapsing.entry(key).or_default() += replace(&mut self.amount, 0);
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let _ = self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn grab(pool: &Pool, pod: u32) -> Vec<Share> {
        std::iter::from_fn(|| pool.take_one(pod, || 1600).ok()).collect()
    }

    #[test]
    fn each_greedy_pod_leaves_a_quarter_and_all_comes_back() {
        let pool = Pool::default();
        let held = [1, 2, 3].map(|pod| grab(&pool, pod));
        assert_eq!(held.each_ref().map(Vec::len), [1200, 300, 75]);
        drop(held);
        assert_eq!(
            (pool.in_use(), pool.take_fall(), pool.take_fall()),
            (0, 1575, 0)
        );
        assert!(lock(&pool.0).by_pod.is_empty());
    }

    #[test]
    fn what_is_given_back_later_counts_until_then() {
        let pool = Pool::default();
        for share in grab(&pool, 1) {
            share.give_back_after(60);
        }
        lock(&pool.0).lapse(clock::now().as_secs() + 50);
        assert_eq!(pool.take_one(1, || 1600).err(), Some(Shortage::ShareUsed));
        lock(&pool.0).lapse(clock::now().as_secs() + 61);
        assert_eq!(grab(&pool, 1).len(), 1200);
    }
}

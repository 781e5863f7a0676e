//! A copy of one of the kernel's maps, and the changes that bring it to what is wanted.

use std::{cmp::Reverse, iter::from_fn};

/// Sorted by key, so that two are compared in one pass.
pub struct Mirror<K, V>(Vec<(K, V)>);

pub struct Changes<K, V> {
    set: Vec<(K, V)>,
    deleted: Vec<K>,
}

impl<K, V> Default for Mirror<K, V> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<K: Ord + Copy, V: PartialEq + Copy> Mirror<K, V> {
    /// `wanted` is sorted by key, and has each once.
    pub fn follow(&mut self, wanted: impl IntoIterator<Item = (K, V)>) -> Changes<K, V> {
        let before = std::mem::replace(&mut self.0, wanted.into_iter().collect());
        let mut before = before.into_iter().peekable();
        let (mut set, mut deleted) = (Vec::new(), Vec::new());
        for &(key, value) in &self.0 {
            deleted.extend(from_fn(|| before.next_if(|old| old.0 < key)).map(|old| old.0));
            if before.next_if(|old| old.0 == key) != Some((key, value)) {
                set.push((key, value));
            }
        }
        deleted.extend(before.map(|old| old.0));
        Changes { set, deleted }
    }
}

impl<K: Copy, V: Copy> Changes<K, V> {
    /// Longest first for setting and shortest first for deleting: then no address ever falls to a
    /// prefix that is neither its old nor its new match.
    pub fn in_prefix_order(mut self, bits: fn(&K) -> u32) -> Self {
        self.set.sort_by_key(|(key, _)| Reverse(bits(key)));
        self.deleted.sort_by_key(bits);
        self
    }

    pub fn set<W>(&self, write: fn(K, Option<V>) -> W) -> impl Iterator<Item = W> {
        self.set
            .iter()
            .map(move |(key, value)| write(*key, Some(*value)))
    }

    pub fn deleted<W>(&self, write: fn(K, Option<V>) -> W) -> impl Iterator<Item = W> {
        self.deleted.iter().map(move |key| write(*key, None))
    }
}

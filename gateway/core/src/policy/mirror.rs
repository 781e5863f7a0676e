//! A copy of one of the kernel's maps, and the changes that bring it to what is wanted.

use std::{cmp::Reverse, collections::BTreeMap, iter::from_fn, mem::take};

/// Sorted by key, so that two are compared in one pass.
pub struct Mirror<K, V> {
    all: Vec<(K, V)>,
    /// What has changed since `all` was last replaced.
    patched: BTreeMap<K, Option<V>>,
}

pub struct Changes<K, V> {
    set: Vec<(K, V)>,
    deleted: Vec<K>,
}

impl<K, V> Default for Mirror<K, V> {
    fn default() -> Self {
        Self {
            all: Vec::new(),
            patched: BTreeMap::new(),
        }
    }
}

impl<K: Ord + Copy, V: PartialEq + Copy> Mirror<K, V> {
    /// `wanted` is sorted by key, and has each once.
    pub fn follow(&mut self, wanted: impl IntoIterator<Item = (K, V)>) -> Changes<K, V> {
        let mut before = std::mem::replace(&mut self.all, wanted.into_iter().collect());
        if !self.patched.is_empty() {
            before.retain(|(key, _)| !self.patched.contains_key(key));
            before.extend(
                take(&mut self.patched)
                    .into_iter()
                    .filter_map(|(key, value)| Some((key, value?))),
            );
            before.sort_by_key(|(key, _)| *key);
        }
        let mut before = before.into_iter().peekable();
        let (mut set, mut deleted) = (Vec::new(), Vec::new());
        for &(key, value) in &self.all {
            deleted.extend(from_fn(|| before.next_if(|old| old.0 < key)).map(|old| old.0));
            if before.next_if(|old| old.0 == key) != Some((key, value)) {
                set.push((key, value));
            }
        }
        deleted.extend(before.map(|old| old.0));
        Changes { set, deleted }
    }

    /// Changes only these keys.
    pub fn patch(&mut self, wanted: impl IntoIterator<Item = (K, Option<V>)>) -> Changes<K, V> {
        let (mut set, mut deleted) = (Vec::new(), Vec::new());
        for (key, value) in wanted {
            let position = self.all.binary_search_by_key(&key, |it| it.0);
            let original = position.ok().map(|it| self.all[it].1);
            let before = self.patched.remove(&key).unwrap_or(original);
            self.patched
                .extend((value != original).then_some((key, value)));
            match value {
                _ if value == before => {}
                Some(value) => set.push((key, value)),
                None => deleted.push(key),
            }
        }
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

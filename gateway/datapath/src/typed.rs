//! aya's maps, with the shared types as their keys and values.

use anyhow::Result;
use aya::maps::{self, Map, MapData, MapError, lpm_trie::Key};
use bytemuck::Pod;

#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Plain<T>(pub T);

// SAFETY: `bytemuck::Pod` promises all that `aya::Pod` asks: no padding, and any bytes are valid.
unsafe impl<T: Pod> aya::Pod for Plain<T> {}

pub struct Hash<K, V>(maps::HashMap<MapData, Plain<K>, Plain<V>>);

impl<K: Pod, V: Pod> Hash<K, V> {
    pub fn new(map: Map) -> Result<Self> {
        Ok(Self(map.try_into()?))
    }

    pub fn write(&mut self, key: K, value: Option<V>) -> Result<()> {
        match value {
            Some(value) => self.0.insert(Plain(key), Plain(value), 0)?,
            None => self.0.remove(&Plain(key))?,
        }
        Ok(())
    }

    pub fn get(&self, key: K) -> Result<Option<V>> {
        found(self.0.get(&Plain(key), 0))
    }

    pub fn entries(&self) -> Result<Vec<(K, V)>> {
        collect(self.0.iter(), |key| key.0)
    }
}

/// `K` starts with the prefix length, and `DATA` is the size of the rest.
pub struct Trie<K, const DATA: usize, V>(
    maps::LpmTrie<MapData, Plain<[u8; DATA]>, Plain<V>>,
    std::marker::PhantomData<K>,
);

impl<K: Pod, const DATA: usize, V: Pod> Trie<K, DATA, V> {
    pub fn new(map: Map) -> Result<Self> {
        const { assert!(size_of::<K>() == 4 + DATA) };
        Ok(Self(map.try_into()?, std::marker::PhantomData))
    }

    fn key(key: K) -> Result<Key<Plain<[u8; DATA]>>> {
        let (bits, data) = bytemuck::bytes_of(&key).split_at(4);
        Ok(Key::new(
            bytemuck::pod_read_unaligned(bits),
            Plain(data.try_into()?),
        ))
    }

    /// The value of the longest prefix of `key`.
    pub fn get(&self, key: K) -> Result<Option<V>> {
        found(self.0.get(&Self::key(key)?, 0))
    }

    pub fn write(&mut self, key: K, value: Option<V>) -> Result<()> {
        let key = Self::key(key)?;
        match value {
            Some(value) => self.0.insert(&key, Plain(value), 0)?,
            None => self.0.remove(&key)?,
        }
        Ok(())
    }

    pub fn entries(&self) -> Result<Vec<(K, V)>> {
        let joined = |key: Key<Plain<[u8; DATA]>>| {
            let bytes = [&key.prefix_len().to_ne_bytes()[..], &key.data().0].concat();
            bytemuck::pod_read_unaligned(&bytes)
        };
        collect(self.0.iter(), joined)
    }
}

/// An entry may be deleted between reading its key and reading its value.
fn collect<Raw, K, V>(
    entries: impl Iterator<Item = Result<(Raw, Plain<V>), MapError>>,
    key_of: impl Fn(Raw) -> K,
) -> Result<Vec<(K, V)>> {
    let present = entries.filter(|entry| !matches!(entry, Err(MapError::KeyNotFound)));
    let entries = present.map(|entry| entry.map(|(key, value)| (key_of(key), value.0)));
    Ok(entries.collect::<Result<_, _>>()?)
}

fn found<V>(outcome: Result<Plain<V>, MapError>) -> Result<Option<V>> {
    match outcome {
        Err(MapError::KeyNotFound) => Ok(None),
        outcome => Ok(Some(outcome?.0)),
    }
}

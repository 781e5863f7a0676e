//! The bitmap by which most unrouted packets are spared the lookup of their destination.

use anyhow::Result;
use aya::maps::{Array, Map, MapData};
use byway_ebpf::routing::{Prefix, SIEVE_WORDS};

/// Bits are never cleared: a stale one only costs the lookup, until the next agent starts.
pub struct Sieve {
    map: Array<MapData, u64>,
    words: Vec<u64>,
}

impl Sieve {
    pub fn new(map: Map) -> Result<Self> {
        Ok(Self {
            map: map.try_into()?,
            words: vec![0; SIEVE_WORDS as usize],
        })
    }

    /// Call it before the prefix is written.
    pub fn admit(&mut self, prefix: &Prefix) -> Result<()> {
        for (index, bits) in prefix.sieve_bits() {
            let word = &mut self.words[index as usize];
            if *word & bits != bits {
                self.map.set(index, *word | bits, 0)?;
                *word |= bits;
            }
        }
        Ok(())
    }
}

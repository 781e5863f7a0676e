//! The agent's side of [`byway_ebpf::sieve`].

use std::{ops::Range, os::fd::AsFd};

use anyhow::Result;
use aya::maps::{Array, Map, MapData};
use bytemuck::Pod;
use byway_core::tables::Write;
use byway_ebpf::{
    address::Tuple,
    flow::side,
    routing::{Destination, Uplink},
    sieve,
};

use super::{flow_table::open_sized, pins::Pins, sys};

/// Bits are never cleared: a stale one only costs the full path, until the next agent starts.
pub struct Sieve {
    map: Array<MapData, u64>,
    words: Vec<u64>,
}

impl Sieve {
    pub fn new(map: Map) -> Result<Self> {
        Ok(Self {
            map: map.try_into()?,
            words: vec![0; sieve::WORDS as usize],
        })
    }

    /// Call it before the write is made.
    pub fn prepare_for(&mut self, write: &Write) -> Result<()> {
        match write {
            Write::Destination(prefix, Some(it)) if *it != Destination::default() => {
                self.set(sieve::blocks_of(prefix))
            }
            Write::Pattern(name, Some(it)) if it.group != 0 => self.set(sieve::labels_of(name)),
            Write::Uplink(ifindex, Some(it)) if *it != Uplink::PLAIN => {
                let bit = sieve::device(*ifindex);
                self.set(bit..bit + 1)
            }
            _ => Ok(()),
        }
    }

    /// An earlier agent's flows may have no route any more, and must not go direct for that.
    pub fn take_in_flows(&mut self, pins: &Pins) -> Result<()> {
        // In this order, since a flow moves from the first to the second.
        self.take_in_keys::<u32>(pins, "FLOW_INDEX")?;
        self.take_in_keys::<u64>(pins, "ENDED")
    }

    fn take_in_keys<V: Pod>(&mut self, pins: &Pins, name: &str) -> Result<()> {
        let (map, mut outcome) = (open_sized::<Tuple, V>(pins, name)?, Ok(()));
        let take_in = |key: &Tuple, _: &V| {
            if key.side != side::REPLY && outcome.is_ok() {
                let bit = sieve::block_of(key.family, key.destination);
                outcome = self.set(bit..bit + 1);
            }
        };
        // SAFETY: `open_sized` has checked the sizes of the key and the value.
        unsafe { sys::for_each_entry(map.fd().as_fd(), take_in) }?;
        outcome
    }

    /// `bits` are a power of two in number, and start at a multiple of that.
    fn set(&mut self, bits: Range<u32>) -> Result<()> {
        let mask = u64::MAX >> (64 - bits.len().min(64)) << (bits.start % 64);
        for index in bits.start / 64..bits.end.div_ceil(64) {
            let word = &mut self.words[index as usize];
            if *word & mask != mask {
                self.map.set(index, *word | mask, 0)?;
                *word |= mask;
            }
        }
        Ok(())
    }
}

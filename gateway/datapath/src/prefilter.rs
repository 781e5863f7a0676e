//! The agent's side of [`byway_ebpf::prefilter`].

use std::{collections::BTreeSet, ops::Range, os::fd::AsFd};

use anyhow::Result;
use aya::maps::{Array, Map, MapData};
use bytemuck::Pod;
use byway_core::policy::tables::Write;
use byway_ebpf::{
    address::{Address, Tuple},
    flow::side,
    prefilter::{self, Device, Listing},
    routing::{Prefix, Uplink},
};

use crate::{flow_table::open_sized, pins::Pins, sys};

/// Bits are not cleared: a stale one only costs the full path, until the next agent starts.
pub struct PrefilterBitmap {
    map: Array<MapData, [u64; prefilter::WORDS]>,
    words: Box<[u64; prefilter::WORDS]>,
    /// Set besides those while an earlier agent's programs may be making flows to servers that are not listed.
    provisional: Option<BTreeSet<u32>>,
    needs_writing: bool,
}

impl PrefilterBitmap {
    pub fn new(map: Map, has_predecessor: bool) -> Result<Self> {
        Ok(Self {
            map: map.try_into()?,
            words: Box::new([0; prefilter::WORDS]),
            provisional: has_predecessor.then(BTreeSet::new),
            needs_writing: false,
        })
    }

    /// Call it before the writes are made.
    pub fn prepare_for<'a>(&mut self, writes: impl IntoIterator<Item = &'a Write>) -> Result<()> {
        for write in writes {
            match write {
                Write::Destination(prefix, Some(it)) => {
                    if it.group != 0 {
                        self.list(Listing::Routed, prefix);
                    } else if it.identify != 0 {
                        self.list(Listing::Identified, prefix);
                    }
                    if !it.true_address.is_unset() {
                        self.list_host(prefix.family(), it.true_address);
                    }
                }
                Write::Pattern(name, Some(it)) if it.group != 0 => {
                    self.set(prefilter::labels_of(name))
                }
                Write::Uplink(ifindex, Some(it)) => self.describe(*ifindex, it),
                _ => {}
            }
        }
        self.write()
    }

    fn describe(&mut self, ifindex: u32, uplink: &Uplink) {
        let is_plain = Uplink {
            has_flows: 0,
            ..*uplink
        } == Uplink::PLAIN;
        let is_plain_exit = Uplink {
            has_flows: 0,
            is_exit: 0,
            ..*uplink
        } == Uplink::PLAIN;
        let device = |kind| prefilter::device(ifindex, kind);
        if let Some(bits) = self.provisional.as_mut().filter(|_| uplink.has_flows != 0) {
            self.needs_writing |= bits.insert(device(Device::NotPlain));
        }
        for (bit, applies) in [
            (device(Device::NotPlain), !is_plain),
            (device(Device::NotPlainExit), !is_plain_exit),
            (device(Device::Layer3), uplink.link_header_len == 0),
            (
                device(Device::Special),
                uplink.is_xfrm != 0 || uplink.gateway_exit != 0,
            ),
            (
                prefilter::HAS_VIRTUAL_IPS,
                is_plain && uplink.has_flows != 0,
            ),
        ] {
            if applies {
                self.set(bit..bit + 1);
            }
        }
    }

    fn list(&mut self, listing: Listing, prefix: &Prefix) {
        self.set(prefilter::blocks_of(prefix));
        for bit in prefilter::prefixes_of(listing, prefix) {
            self.set(bit..bit + 1);
        }
    }

    fn list_host(&mut self, family: u8, address: Address) {
        self.list(Listing::Routed, &Prefix::host(0, family, address));
    }

    fn list_pair(&mut self, key: &Tuple) {
        let bit = prefilter::earlier_pair(prefilter::hash_of_pair(key));
        self.set(bit..bit + 1);
    }

    /// For keys that the agent is about to put into `ENDED`.
    pub fn list_pairs(&mut self, keys: &[Tuple]) -> Result<()> {
        keys.iter().for_each(|key| self.list_pair(key));
        self.write()
    }

    /// An earlier agent's flows may have no route any more, and must not go direct for that.
    pub fn take_in_flows(&mut self, pins: &Pins) -> Result<()> {
        // In this order, since a flow moves from the first to the second.
        self.take_in_keys::<u32>(pins, "FLOW_INDEX")?;
        self.take_in_keys::<u64>(pins, "ENDED")?;
        self.write()
    }

    /// Whether no other agent's programs have made a flow that it does not list.
    pub fn knows_all_flows(&self) -> bool {
        self.provisional.is_none()
    }

    /// Call it once no other programs can make flows.
    pub fn take_in_last_flows(&mut self, pins: &Pins) -> Result<()> {
        if !self.knows_all_flows() {
            self.take_in_flows(pins)?;
            (self.provisional, self.needs_writing) = (None, true);
        }
        self.write()
    }

    fn take_in_keys<V: Pod>(&mut self, pins: &Pins, name: &str) -> Result<()> {
        let map = open_sized::<Tuple, V>(pins, name)?;
        let take_in = |key: &Tuple, _: &V| {
            self.list_pair(key);
            match key.side {
                side::POD | side::STACK => self.list_host(key.family, key.destination),
                side::REPLY => self.list_host(key.family, key.source),
                _ => {}
            }
        };
        // SAFETY: `open_sized` has checked the sizes of the key and the value.
        Ok(unsafe { sys::for_each_entry(map.fd().as_fd(), take_in) }?)
    }

    /// `bits` are a power of two in number, and start at a multiple of that.
    fn set(&mut self, bits: Range<u32>) {
        let mask = u64::MAX >> (64 - bits.len().min(64)) << (bits.start % 64);
        for word in &mut self.words[bits.start as usize / 64..bits.end.div_ceil(64) as usize] {
            self.needs_writing |= *word & mask != mask;
            *word |= mask;
        }
    }

    /// The kernel copies over the old value, so no packet misses a bit that was set before.
    fn write(&mut self) -> Result<()> {
        if self.needs_writing {
            let mut words = *self.words;
            for bit in self.provisional.iter().flatten() {
                words[*bit as usize / 64] |= 1 << (bit % 64);
            }
            self.map.set(0, words, 0)?;
            self.needs_writing = false;
        }
        Ok(())
    }
}

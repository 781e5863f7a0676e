//! `PREFILTER_BITMAP`: a bitmap by which a hook tells, with no lookup, that a packet is none of its business.
//!
//! A set bit only means "perhaps". It has parts for addresses, names, devices and earlier flows. An address
//! is looked up by its /16, and only if that bit is set, in a Bloom filter of longer prefixes.

use core::ops::Range;

use crate::{
    address::{Address, Tuple, family},
    dns::NameKey,
    routing::Prefix,
};

const FIRST_LABEL: u32 = 2 << 16;
const LABELS: u32 = 4096;
const FIRST_DEVICE: u32 = FIRST_LABEL + LABELS;
const DEVICES: u32 = 4096;
/// Set once virtual IPs may go direct, so that an uplink's TCP may belong to a flow.
pub const HAS_VIRTUAL_IPS: u32 = FIRST_DEVICE + 4 * DEVICES;
const FIRST_PAIR: u32 = 3 << 16;
const PAIRS: u32 = 1 << 16;
const PREFIXES: u32 = 1 << 18;
pub const WORDS: usize = 2 * PREFIXES as usize / 64;

/// Why the hooks must look at an address.
#[derive(Clone, Copy)]
pub enum Listing {
    /// A route covers it, or a flow may lead to it.
    Routed,
    /// The pod's hook gives first packets a ticket, since the node may lead them to a routed address.
    Identified,
}

/// The lengths of the prefixes in the Bloom filter, by family.
pub const LENGTHS_V4: [u8; 3] = [16, 24, 32];
pub const LENGTHS_V6: [u8; 5] = [16, 32, 48, 64, 128];

/// The Bloom filter's bit for the first `len` bits of an address, whose halves are given as numbers.
#[inline(always)]
pub fn prefix(listing: Listing, [high, low]: [u64; 2], len: u8) -> u32 {
    let bits = match len {
        128 => high ^ low.rotate_left(29),
        _ => high >> (64 - len),
    };
    let salt = u64::from(len) << 56 | (listing as u64) << 55;
    PREFIXES + ((bits ^ salt).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - PREFIXES.ilog2())) as u32
}

/// At most 256 bits that cover all of `net` that is longer than a /16, or one for each of its blocks.
pub fn prefixes_of(listing: Listing, net: &Prefix) -> impl Iterator<Item = u32> + use<> {
    let (lengths, most): (&[u8], u8) = match net.family() {
        family::V4 => (&LENGTHS_V4, 32),
        _ => (&LENGTHS_V6, 128),
    };
    let own = net.prefix_len().min(most);
    let fitting = lengths.iter().copied().rfind(|len| *len < own + 8);
    let len = fitting.unwrap_or(lengths[0]);
    let spare = len.saturating_sub(own);
    let address = u128::from_be_bytes(bytemuck::must_cast(net.address));
    let first = address >> (128 - len) >> spare << spare;
    (first..=first + ((1 << spare) - 1)).map(move |bits| {
        let address = bits << (128 - len);
        prefix(listing, [(address >> 64) as u64, address as u64], len)
    })
}

/// Of a key's two addresses and its side.
#[inline(always)]
pub fn hash_of_pair(key: &Tuple) -> u32 {
    let mix = |word: u64| word.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let fold = |address: Address| address.0 ^ address.1.rotate_left(29);
    let source = mix(fold(key.source) ^ u64::from(key.side) << 40);
    (mix(source.rotate_left(32) ^ fold(key.destination)) >> 44) as u32
}

/// Set for a pair of addresses that had a flow before these programs ran.
#[inline(always)]
pub fn earlier_pair(hash: u32) -> u32 {
    FIRST_PAIR + hash % PAIRS
}

/// Set for a /16 that has a prefix in `DESTINATIONS`, or an address of a flow's server, open or ended.
#[inline(always)]
pub fn block(family: u8, first_two_bytes: u16) -> u32 {
    u32::from(family) << 16 | u32::from(first_two_bytes)
}

#[inline(always)]
pub fn block_of(family: u8, address: Address) -> u32 {
    block(family, (u32::from_be(address.v4()) >> 16) as u16)
}

pub fn blocks_of(prefix: &Prefix) -> Range<u32> {
    let count: u32 = 1 << 16u8.saturating_sub(prefix.prefix_len());
    let first = block_of(prefix.family(), prefix.address) & !(count - 1);
    first..first + count
}

/// Set for the first label of each routed name, which every query that it matches must hold.
/// The arguments are the label's length and the two bytes that follow that on the wire.
#[inline(always)]
pub fn label(len: u8, first: u8, second: u8) -> u32 {
    // Zero for a label of one byte, with no branch.
    let second = second & (1u32.wrapping_sub(len.into()) >> 8) as u8;
    let any_case = u32::from_le_bytes([len, first | 0x20, second | 0x20, 0]);
    FIRST_LABEL + (any_case.wrapping_mul(0x9e37_79b1) >> (32 - LABELS.ilog2()))
}

pub fn labels_of(pattern: &NameKey) -> Range<u32> {
    let bytes = pattern.bytes().skip_while(|byte| *byte == b'.');
    let mut bytes = bytes.take_while(|byte| *byte != b'.');
    let Some(first) = bytes.next() else {
        return FIRST_LABEL..FIRST_DEVICE;
    };
    let bit = match bytes.next() {
        Some(second) => label(2 + bytes.count() as u8, first, second),
        None => label(1, first, 0),
    };
    bit..bit + 1
}

#[derive(Clone, Copy)]
pub enum Device {
    /// It is more than an Ethernet device by which virtual IPs may go direct.
    NotPlain,
    Layer3,
    /// Its replies need the full path: an xfrm interface, or a gateway exit's own device.
    Special,
    /// It is more than an Ethernet device by which flows may leave, as they do by an exit.
    NotPlainExit,
}

#[inline(always)]
pub fn device(ifindex: u32, kind: Device) -> u32 {
    FIRST_DEVICE + kind as u32 * DEVICES + ifindex % DEVICES
}

#[cfg(test)]
mod tests {
    use core::net::IpAddr;

    use super::*;

    #[test]
    fn a_prefix_has_the_bits_of_just_the_blocks_that_it_touches() {
        for (address, family) in [("100.77.3.4", 0), ("fd7a:115c::7", 1)] {
            let address: IpAddr = address.parse().unwrap();
            let own = block_of(family, address.into());
            assert_eq!(own, [0x644d, 0x1_fd7a][usize::from(family)]);
            for len in 0..=32 {
                let bits = blocks_of(&Prefix::new(0, address, len));
                for block in 0..WORDS as u32 * 64 {
                    let is_inside = (block ^ own) >> 16u8.saturating_sub(len) == 0;
                    assert_eq!(bits.contains(&block), is_inside, "{address}/{len}");
                }
            }
        }
    }

    #[test]
    fn every_address_of_a_prefix_is_in_the_bloom_filter_and_a_hosts_neighbour_is_not() {
        for (address, lengths) in [
            ("100.77.3.4", &LENGTHS_V4[..]),
            ("fd7a:115c:a1e0:9::7", &LENGTHS_V6),
        ] {
            let address: IpAddr = address.parse().unwrap();
            let (number, most) = (
                u128::from_be_bytes(bytemuck::must_cast(Address::from(address))),
                lengths[lengths.len() - 1],
            );
            let is_listed = |len, other: u128| {
                let mut bits = lengths
                    .iter()
                    .map(|it| prefix(Listing::Routed, [(other >> 64) as u64, other as u64], *it));

                bits.any(|bit| {
                    prefixes_of(Listing::Routed, &Prefix::new(0, address, len)).any(|it| it == bit)
                })
            };
            for len in 0..=most {
                let rest =
                    u128::MAX.checked_shr(len.into()).unwrap_or(0) >> (128 - most) << (128 - most);
                for other in [number, number | rest, number & !rest] {
                    assert!(is_listed(len, other), "{address}/{len}: {other:x}");
                }
            }
            assert!(!is_listed(most, number ^ 1 << (128 - most)));
        }
    }

    #[test]
    fn a_pattern_has_the_bit_of_its_first_label_in_any_case() {
        for (pattern, [len, first, second]) in [
            (NameKey::exact("git.example.com"), *b"\x03GI"),
            (NameKey::below("corp.example.com"), *b"\x04cO"),
            (NameKey::exact("x.example.com"), *b"\x01X\x07"),
            (NameKey::exact("_a"), *b"\x02_a"),
        ] {
            let bit = label(len, first, second);
            assert_eq!(labels_of(&pattern), bit..bit + 1);
        }
        assert_eq!(labels_of(&NameKey::below("")).len(), LABELS as usize);
    }
}

//! `PREFILTER_BITMAP`: a bitmap by which a hook tells, with no lookup, that a packet is none of its business.
//!
//! A set bit only means "perhaps". It has three parts, for addresses, names and devices.

use core::ops::Range;

use crate::{address::Address, dns::NameKey, routing::Prefix};

const FIRST_LABEL: u32 = 2 << 16;
const LABELS: u32 = 4096;
const FIRST_DEVICE: u32 = FIRST_LABEL + LABELS;
const DEVICES: u32 = 4096;
pub const WORDS: usize = (FIRST_DEVICE + DEVICES).next_power_of_two() as usize / 64;

/// Set for a /16 that has a prefix in `DESTINATIONS`, or the destination of a flow, open or ended.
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
    let first = block_of((prefix.scope & 1) as u8, prefix.address) & !(count - 1);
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

/// Set for an uplink that is not [`PLAIN`](crate::routing::Uplink::PLAIN).
#[inline(always)]
pub fn device(ifindex: u32) -> u32 {
    FIRST_DEVICE + ifindex % DEVICES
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

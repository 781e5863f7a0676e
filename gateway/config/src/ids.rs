//! The numbers that stand for routes and exits in the kernel.

/// FNV-1a of a route's id or an exit's name; never zero.
///
/// Flows store it, so it is part of the stored format.
pub fn id_of(name: &str) -> u64 {
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x0000_0100_0000_01b3);
    name.bytes().fold(0xcbf2_9ce4_8422_2325, step).max(1)
}

#[cfg(test)]
mod tests {
    #[test]
    fn ids_are_the_published_fnv_1a_values() {
        assert_eq!(super::id_of("a"), 0xaf63_dc4c_8601_ec8c);
        assert_eq!(super::id_of("foobar"), 0x8594_4171_f739_67e8);
    }
}

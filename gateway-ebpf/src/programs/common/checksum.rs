//! The Internet checksum. Words are summed as they lie in memory, so byte order does not matter.

use byway_ebpf::address::{Address, Tuple};

#[derive(Clone, Copy, Default)]
pub struct Sum(u64);

impl Sum {
    #[inline(always)]
    pub fn plus(self, word: u32) -> Self {
        Self(self.0 + u64::from(word))
    }

    #[inline(always)]
    pub fn minus(self, word: u32) -> Self {
        self.plus(!word)
    }

    #[inline(always)]
    pub fn plus_address(self, address: Address) -> Self {
        let low = self.plus(address.0 as u32).plus((address.0 >> 32) as u32);
        low.plus(address.1 as u32).plus((address.1 >> 32) as u32)
    }

    #[inline(always)]
    pub fn minus_address(self, address: Address) -> Self {
        self.plus_address(Address(!address.0, !address.1))
    }

    #[inline(always)]
    pub fn plus_pseudo_header(self, tuple: &Tuple, len: u32) -> Self {
        let addresses = self
            .plus_address(tuple.source)
            .plus_address(tuple.destination);
        addresses
            .plus(len.to_be())
            .plus(u32::from(tuple.protocol).to_be())
    }

    /// Folded into 16 bits. For a sum below 2^48, this product has the sum modulo 0xffff in its top bits.
    #[inline(always)]
    pub fn word(self) -> u32 {
        (self.0.wrapping_mul(0x0001_0001_0001_0001) >> 48) as u32
    }

    /// Modulo 0xffff, so that it is exact for an odd sum too.
    #[inline(always)]
    pub fn half(self) -> u32 {
        self.word() << 15
    }

    /// The value of a checksum field over what was summed.
    #[inline(always)]
    pub fn field(self) -> u16 {
        !(self.word() as u16)
    }

    /// The field `old`, after its data has changed by this sum.
    #[inline(always)]
    pub fn applied_to(self, old: u16) -> u16 {
        self.plus((!old).into()).field()
    }

    #[inline(always)]
    pub fn of<const WORDS: usize>(words: &[u32; WORDS]) -> Self {
        let data = words.as_ptr().cast_mut();
        // SAFETY: the helper only reads `words`, whose size it is given.
        let sum = unsafe {
            aya_ebpf::helpers::bpf_csum_diff(core::ptr::null_mut(), 0, data, 4 * WORDS as u32, 0)
        };
        Self((sum as u32).into())
    }
}

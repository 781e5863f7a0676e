//! A plain segment or datagram: no IP option, no fragment, no DNS, and neither a first SYN nor a reset.
//!
//! Its headers are words in registers, and each shape gets code of its own, with no loop and few jumps.

use aya_ebpf::bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR};
use bytemuck::must_cast;
use byway_ebpf::{
    address::{Address, Tuple, family, protocol},
    dns,
    reason::Reason,
    tcp::{self, Segment},
};

use super::{
    checksum::Sum,
    likely::{at_most, equal, unequal},
    skb::{ETHERTYPE_V4, ETHERTYPE_V6, Skb, Window, tag},
};

/// The headers are `LEN` bytes, which tells both the family and the protocol.
#[derive(Clone, Copy)]
pub struct Plain<const LEN: usize> {
    headers: Window<LEN>,
    pub l3: u32,
}

/// What a hook does with a packet of any of the four shapes. It gives a verdict, or `None` for the full path.
pub trait Handler {
    /// The TCP flags that need the full path.
    const REFUSED_FLAGS: u8 = tcp::SYN | tcp::RST;

    fn handle<const LEN: usize>(skb: Skb, packet: Plain<LEN>) -> Option<i32>;
}

#[inline(always)]
pub fn dispatch<H: Handler>(skb: Skb, l3: u32) -> Option<i32> {
    let ethertype = skb.ethertype().into();
    if !at_most(skb.tag().into(), (tag::NONE | 0xff).into()) {
        return None;
    }
    if equal(ethertype, ETHERTYPE_V4.to_be().into()) {
        let headers = skb.window::<28>(l3)?;
        let [version, fragment] = [[0xff, 0, 0, 0], [0, 0, 0x3f, 0xff]].map(u32::from_ne_bytes);
        let oddities = (headers.word(0) & version ^ u32::from_ne_bytes([0x45, 0, 0, 0]))
            | headers.word(1) & fragment;
        if !equal(oddities.into(), 0) {
            return None;
        }
        by_protocol::<H, 28, 40>(skb, Plain { headers, l3 }, headers.byte::<9>())
    } else if equal(ethertype, ETHERTYPE_V6.to_be().into()) {
        let headers = skb.window::<48>(l3)?;
        by_protocol::<H, 48, 60>(skb, Plain { headers, l3 }, headers.byte::<6>())
    } else {
        None
    }
}

#[inline(always)]
fn by_protocol<H: Handler, const UDP: usize, const TCP: usize>(
    skb: Skb,
    start: Plain<UDP>,
    protocol: u8,
) -> Option<i32> {
    let ports = start.headers.word(Plain::<UDP>::PORTS);
    let dns = u64::from(dns::PORT.to_be());
    if !(unequal((ports & 0xffff).into(), dns)
        && unequal((ports >> 16).into(), dns)
        && at_most(2, start.ttl().into()))
    {
        None
    } else if equal(protocol.into(), protocol::TCP.into()) {
        let (headers, l3) = (skb.window::<TCP>(start.l3)?, start.l3);
        let segment = Plain { headers, l3 };
        let flags = segment.flags() & (H::REFUSED_FLAGS | tcp::ACK);
        equal(flags.into(), tcp::ACK.into()).then(|| H::handle(skb, segment))?
    } else {
        equal(protocol.into(), protocol::UDP.into()).then(|| H::handle(skb, start))?
    }
}

impl<const LEN: usize> Plain<LEN> {
    pub const IS_TCP: bool = LEN.is_multiple_of(20);
    const IS_V4: bool = LEN <= 40;
    const PROTOCOL: u8 = if Self::IS_TCP {
        protocol::TCP
    } else {
        protocol::UDP
    };
    /// The indexes of the words with the TTL, the ports and the transport checksum.
    const TTL: usize = if Self::IS_V4 { 2 } else { 1 };
    const PORTS: usize = if Self::IS_V4 { 5 } else { 10 };
    const CHECKSUM: usize = LEN / 4 - 1;
    /// One, at the TTL's place in its word.
    const HOP: u32 = u32::from_ne_bytes(if Self::IS_V4 {
        [1, 0, 0, 0]
    } else {
        [0, 0, 0, 1]
    });

    #[inline(always)]
    fn number(self, index: usize) -> u32 {
        u32::from_be(self.headers.word(index))
    }

    #[inline(always)]
    fn ttl(self) -> u8 {
        self.headers.word(Self::TTL).to_ne_bytes()[if Self::IS_V4 { 0 } else { 3 }]
    }

    #[inline(always)]
    pub fn flags(self) -> u8 {
        self.headers.word(Self::PORTS + 3).to_ne_bytes()[1]
    }

    #[inline(always)]
    pub fn has_flag(self, flag: u8) -> bool {
        Self::IS_TCP && self.flags() & flag != 0
    }

    /// The segment size that a SYN announces, if that is its first option, as it nearly always is.
    #[inline(always)]
    pub fn announced_mss(self, skb: Skb) -> Option<u32> {
        let option = u32::from_be(skb.window::<4>(self.l3 + LEN as u32)?.word(0));
        (self.headers_len() > LEN as u32 && option >> 16 == 0x0204).then_some(option & 0xffff)
    }

    /// Of the IP and the transport header together.
    #[inline(always)]
    pub fn headers_len(self) -> u32 {
        if Self::IS_TCP {
            4 * (Self::PORTS as u32 + (self.number(Self::PORTS + 3) >> 28))
        } else {
            LEN as u32
        }
    }

    #[inline(always)]
    pub fn tuple(self, side: u8) -> Tuple {
        let word = |index| self.headers.word(index);
        let (source, destination) = if Self::IS_V4 {
            (Address::from_v4(word(3)), Address::from_v4(word(4)))
        } else {
            (
                must_cast([word(2), word(3), word(4), word(5)]),
                must_cast([word(6), word(7), word(8), word(9)]),
            )
        };
        let ports = self.number(Self::PORTS);
        Tuple {
            source,
            destination,
            source_port: (ports >> 16) as u16,
            destination_port: ports as u16,
            protocol: Self::PROTOCOL,
            family: if Self::IS_V4 { family::V4 } else { family::V6 },
            side,
            is_for_lookups: 0,
        }
    }

    /// `len` counts from the IP header. Known `flags` let the compiler drop what depends on them.
    #[inline(always)]
    pub fn segment(self, len: u32, flags: u8) -> Segment {
        let sequence = self.number(Self::PORTS + 1);
        Segment {
            flags,
            sequence,
            end: sequence
                .wrapping_add(len)
                .wrapping_sub(self.headers_len())
                .wrapping_add(tcp::numbers_taken_by(flags)),
            ack: self.number(Self::PORTS + 2),
        }
    }

    /// Writes these addresses and ports, and takes one off the TTL.
    ///
    /// It calls a helper to store them. A program that writes to packets directly makes the kernel
    /// call one for every cloned packet that it sees, and so for all TCP that no route matches.
    #[inline(always)]
    pub fn rewrite(
        self,
        skb: Skb,
        addresses: [&Address; 2],
        ports: [u16; 2],
    ) -> Result<(), Reason> {
        let old = |index| self.headers.word(index);
        let new: [u32; 8] = must_cast([*addresses[0], *addresses[1]]);
        let replace = |sum: Sum, index, word| sum.minus(old(index)).plus(word);
        let change = if Self::IS_V4 {
            replace(replace(Sum::default(), 3, new[0]), 4, new[4])
        } else {
            (0..8).fold(Sum::default(), |sum, it| replace(sum, 2 + it, new[it]))
        };
        let mut ttl = old(Self::TTL) - Self::HOP;
        if Self::IS_V4 {
            let [rest, checksum]: [u16; 2] = must_cast(ttl);
            ttl = must_cast([rest, change.minus(Self::HOP).applied_to(checksum)]);
        }
        let ports = (u32::from(ports[0]) << 16 | u32::from(ports[1])).to_be();

        // A finished checksum must lose the changes of the addresses and the ports, and one that is left
        // to the network card must gain only the first. The helper subtracts from the one and adds to the
        // other. So half of the ports' change is taken off here, and the other half is given to it.
        let half = replace(Sum::default(), Self::PORTS, ports).half();
        let mut last: [u16; 2] = must_cast(old(Self::CHECKSUM));
        let field = &mut last[usize::from(!Self::IS_TCP)];
        // In UDP, zero means that there is none.
        if Self::IS_TCP || unequal((*field).into(), 0) {
            *field = Sum::default().minus(half).plus((*field).into()).word() as u16;
        }
        let last = must_cast(last);
        let store = |words: &[u32]| skb.store_words(self.l3 + 4 * Self::TTL as u32, words);
        let ([a, b, c, d, e, f, g, h], tcp) = (new, |index| old(Self::PORTS + index));
        match (Self::IS_V4, Self::IS_TCP) {
            (true, false) => store(&[ttl, a, e, ports, last]),
            (true, true) => store(&[ttl, a, e, ports, tcp(1), tcp(2), tcp(3), last]),
            (false, false) => store(&[ttl, a, b, c, d, e, f, g, h, ports, last]),
            #[rustfmt::skip]
            (false, true) => store(&[ttl, a, b, c, d, e, f, g, h, ports, tcp(1), tcp(2), tcp(3), last]),
        }?;
        let (at, flags) = if Self::IS_TCP {
            (LEN - 4, 0)
        } else {
            (LEN - 2, BPF_F_MARK_MANGLED_0)
        };
        skb.adjust_checksum(
            self.l3 + at as u32,
            change.plus(half).word(),
            flags | BPF_F_PSEUDO_HDR,
        )
    }
}

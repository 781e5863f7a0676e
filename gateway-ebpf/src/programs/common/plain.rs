//! A plain segment or datagram: no IP option, no fragment, no DNS, and neither a SYN nor a reset.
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
    packet::DONT_FRAGMENT,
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
    fn handle<const LEN: usize>(skb: Skb, packet: Plain<LEN>) -> Option<i32>;
}

#[inline(always)]
pub fn dispatch<H: Handler>(skb: Skb, l3: u32) -> Option<i32> {
    let ethertype = skb.ethertype().into();
    if !equal((skb.tag() & !0xff).into(), tag::NONE.into()) {
        return None;
    }
    if equal(ethertype, ETHERTYPE_V4.to_be().into()) {
        if equal(
            skb.window::<10>(l3)?.byte::<9>().into(),
            protocol::TCP.into(),
        ) {
            H::handle(skb, Plain::<40>::read(skb, l3)?)
        } else {
            H::handle(skb, Plain::<28>::read(skb, l3)?)
        }
    } else if !equal(ethertype, ETHERTYPE_V6.to_be().into()) {
        None
    } else if equal(
        skb.window::<7>(l3)?.byte::<6>().into(),
        protocol::TCP.into(),
    ) {
        H::handle(skb, Plain::<60>::read(skb, l3)?)
    } else {
        H::handle(skb, Plain::<48>::read(skb, l3)?)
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

    #[inline(always)]
    fn read(skb: Skb, l3: u32) -> Option<Self> {
        let it = Self {
            headers: skb.window(l3)?,
            l3,
        };
        let mut oddities = if Self::IS_V4 {
            let fragment = it.number(1) as u16 & (DONT_FRAGMENT - 1);
            u32::from(fragment)
                | it.number(0) >> 24 ^ 0x45
                | (it.number(2) >> 16 & 0xff) ^ u32::from(Self::PROTOCOL)
        } else {
            (it.number(1) >> 8 & 0xff) ^ u32::from(Self::PROTOCOL)
        };
        if Self::IS_TCP {
            oddities |= u32::from(it.flags() & (tcp::SYN | tcp::RST | tcp::ACK) ^ tcp::ACK);
        }
        let ports = u64::from(it.number(Self::PORTS));
        let is_plain = equal(oddities.into(), 0)
            && unequal(ports >> 16, dns::PORT.into())
            && unequal(ports & 0xffff, dns::PORT.into())
            && at_most(2, it.ttl().into());
        is_plain.then_some(it)
    }

    #[inline(always)]
    fn number(self, index: usize) -> u32 {
        u32::from_be(self.headers.word(index))
    }

    #[inline(always)]
    fn ttl(self) -> u8 {
        self.headers.word(Self::TTL).to_ne_bytes()[if Self::IS_V4 { 0 } else { 3 }]
    }

    #[inline(always)]
    fn flags(self) -> u8 {
        self.headers.word(Self::PORTS + 3).to_ne_bytes()[1]
    }

    #[inline(always)]
    pub fn is_fin(self) -> bool {
        Self::IS_TCP && self.flags() & tcp::FIN != 0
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

    /// `len` counts from the IP header. A known `fin` lets the compiler drop what depends on it.
    #[inline(always)]
    pub fn segment(self, len: u32, fin: bool) -> Segment {
        let sequence = self.number(Self::PORTS + 1);
        Segment {
            flags: tcp::ACK | (u8::from(fin) * tcp::FIN),
            sequence,
            end: sequence
                .wrapping_add(len)
                .wrapping_sub(self.headers_len())
                .wrapping_add(fin.into()),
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
        let mut words = [0u32; 15];
        let mut change = Sum::default();
        let mut put = |index: usize, word: u32| {
            change = change.minus(self.headers.word(index)).plus(word);
            words[index] = word;
        };
        if Self::IS_V4 {
            put(3, addresses[0].v4());
            put(4, addresses[1].v4());
        } else {
            let [[a, b, c, d], [e, f, g, h]]: [[u32; 4]; 2] =
                must_cast([*addresses[0], *addresses[1]]);
            put(2, a);
            put(3, b);
            put(4, c);
            put(5, d);
            put(6, e);
            put(7, f);
            put(8, g);
            put(9, h);
        }
        let mut ttl: [u8; 4] = self.headers.word(Self::TTL).to_ne_bytes();
        ttl[if Self::IS_V4 { 0 } else { 3 }] = self.ttl().wrapping_sub(1);
        let mut ttl: [u16; 2] = must_cast(ttl);
        if Self::IS_V4 {
            ttl[1] = change
                .minus(u16::from_ne_bytes([1, 0]).into())
                .applied_to(ttl[1]);
        }
        words[Self::TTL] = must_cast(ttl);
        words[Self::PORTS] = (u32::from(ports[0]) << 16 | u32::from(ports[1])).to_be();
        if Self::IS_TCP {
            words[Self::PORTS + 1] = self.headers.word(Self::PORTS + 1);
            words[Self::PORTS + 2] = self.headers.word(Self::PORTS + 2);
            words[Self::PORTS + 3] = self.headers.word(Self::PORTS + 3);
        }

        // A finished checksum must lose the changes of the addresses and the ports, and one that is left
        // to the network card must gain only the first. The helper subtracts from the one and adds to the
        // other. So half of the ports' change is taken off here, and the other half is given to it.
        let of_ports = Sum::default()
            .minus(self.headers.word(Self::PORTS))
            .plus(words[Self::PORTS]);
        let half = of_ports.word().rotate_right(1);
        let mut last: [u16; 2] = must_cast(self.headers.word(Self::CHECKSUM));
        let field = &mut last[usize::from(!Self::IS_TCP)];
        // In UDP, zero means that there is none.
        if Self::IS_TCP || *field != 0 {
            *field = !Sum::default().minus(half).plus((*field).into()).field();
        }
        words[Self::CHECKSUM] = must_cast(last);
        skb.store_words(
            self.l3 + 4 * Self::TTL as u32,
            &words[Self::TTL..=Self::CHECKSUM],
        )?;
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

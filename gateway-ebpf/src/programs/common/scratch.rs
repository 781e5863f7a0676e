//! One packet's scratch memory.
//!
//! It lives in a per-CPU map: the stack has only 512 bytes, and the verifier does not track a map's
//! contents, which keeps the number of states that it walks small.

use bytemuck::Pod;
use byway_ebpf::{
    address::Tuple,
    flow::Flow,
    routing::{Destination, Prefix, Uplink},
};

use super::{
    maps::{SCRATCH, entry},
    packet::{Kind, Packet},
    records::{Arrival, Buffer, Dns, FlowCache, PASSES, Pass, Ports, Query, Ticket, Wrapping},
    tick::Tick,
};

pub const NO_SLOT: u32 = u32::MAX;

#[repr(C)]
pub struct Scratch {
    pub packet: Packet,
    /// The packet that an ICMP error quotes.
    pub quoted: Packet,
    /// The key being looked up.
    pub key: Tuple,
    pub prefix: Prefix,
    /// What the packet is being rewritten to.
    pub target: Tuple,
    /// The flow being made. Its counters and TCP state are never written, so they stay zero.
    pub draft: Flow,
    /// The ticket being issued, or the one that the packet came with.
    pub ticket: Ticket,
    pub destination: Destination,
    pub device: Uplink,
    /// The route that a drop counts against, or zero.
    pub route: u64,
    /// The slot of the packet's flow, or [`NO_SLOT`].
    pub slot: u32,
    /// The packet had its NAT from the flow in `slot`.
    pub is_forwarded: bool,
    /// The packet was given its virtual IP's true address.
    pub is_readdressed: bool,
    /// `ticket` is the one that the packet came with.
    pub has_ticket: bool,
    /// The packet came in by an exit, and its refusal goes back the same way.
    pub may_answer: bool,
    /// For a too-big error.
    pub mtu: u32,
    /// The result of a sweep, so far.
    pub swept: u32,
    /// When the packet came.
    pub now: u64,
    pub arrival: Arrival,
    /// These four outlast the packet.
    pub tick: Tick,
    pub last_new_slot: u32,
    pub flow_cache: FlowCache,
    pub passes: [Pass; PASSES],
    pub buffer: Buffer,
    pub ports: Ports,
    pub wrapping: Wrapping,
    pub query: Query,
    pub dns: Dns,
}

impl Scratch {
    #[inline(always)]
    pub fn for_hook() -> Option<&'static mut Self> {
        let scratch = Self::of_last_hook()?;
        scratch.route = 0;
        scratch.now = scratch.tick.now();
        scratch.slot = NO_SLOT;
        (
            scratch.is_forwarded,
            scratch.is_readdressed,
            scratch.has_ticket,
            scratch.may_answer,
        ) = (false, false, false, false);
        scratch.packet.forget();
        Some(scratch)
    }

    /// As the last packet on this CPU left it.
    #[inline(always)]
    pub fn of_last_hook() -> Option<&'static mut Self> {
        entry(SCRATCH.get_ptr_mut(0))
    }

    /// Keeps the packet out of the pass cache, since each like it needs the full path.
    #[inline(always)]
    pub fn never_repeat(&mut self) {
        self.arrival.may_repeat = 0;
    }

    /// The protocol and port that the packet is for. An ICMP error is for those that its quote came from.
    #[inline(always)]
    pub fn servers_port(&self) -> (u8, u16) {
        let (own, quoted) = (&self.packet.tuple, &self.quoted.tuple);
        match self.packet.kind {
            Kind::IcmpError => (quoted.protocol, quoted.source_port),
            _ => (own.protocol, own.destination_port),
        }
    }

    /// Hooks can interrupt the control program, so it has memory of its own.
    #[inline(always)]
    pub fn for_control() -> Option<&'static mut Self> {
        entry(SCRATCH.get_ptr_mut(1))
    }
}

/// Defines a function that the verifier walks once, and not once for each state of each caller. Its
/// symbol is global, and its argument may then be null for all that the verifier knows.
macro_rules! verified_once {
    ($(#[$doc:meta])* $visibility:vis fn $name:ident($argument:ident: &mut $type:ty $(, $more:ident: u32)*) -> bool $body:block) => {
        $(#[$doc])*
        #[inline(always)]
        $visibility fn $name($argument: &mut $type $(, $more: u32)*) -> bool {
            #[unsafe(export_name = stringify!($name))]
            #[inline(never)]
            extern "C" fn $name($argument: *mut $type $(, $more: u32)*) -> u64 {
                #[inline(always)]
                fn body($argument: &mut $type $(, $more: u32)*) -> bool $body
                let mut pointer = $argument;
                // SAFETY: it leaves the register as it is, so that the compiler keeps the check for null.
                // The only caller passes a valid reference.
                let argument = unsafe {
                    core::arch::asm!("/* {0} */", inout(reg) pointer, options(nostack));
                    pointer.as_mut()
                };
                argument.is_some_and(|it| body(it $(, $more)*)).into()
            }
            $name($argument $(, $more)*) != 0
        }
    };
}
pub(crate) use verified_once;

/// Copies by words. An assignment between two maps would become a `memmove`, which goes by bytes.
#[inline(always)]
pub fn copy<T: Pod>(from: &T, to: &mut T) {
    let from: &[u64] = bytemuck::must_cast_slice(core::slice::from_ref(from));
    let to: &mut [u64] = bytemuck::must_cast_slice_mut(core::slice::from_mut(to));
    for (from, to) in from.iter().zip(to) {
        // SAFETY: `to` is a valid reference.
        unsafe { core::ptr::write_volatile(to, *from) };
    }
}

/// Zeroes by words, for the same reason.
#[inline(always)]
pub fn clear<T: Pod>(value: &mut T) {
    for word in bytemuck::must_cast_slice_mut::<T, u64>(core::slice::from_mut(value)) {
        // SAFETY: `word` is a valid reference.
        unsafe { core::ptr::write_volatile(word, 0) };
    }
}

/// An index into 256 bytes.
#[inline(always)]
pub fn byte_index(value: u32) -> usize {
    index_below::<256>(value)
}

/// The low bits of `value`. The compiler would drop a plain mask where it knows more than the verifier.
#[inline(always)]
pub fn index_below<const LEN: usize>(value: u32) -> usize {
    const { assert!(LEN.is_power_of_two()) };
    let mut index = value as usize;
    // SAFETY: it only masks one register, after which the assertion holds.
    unsafe {
        core::arch::asm!("{0} &= {1}", inout(reg) index, const LEN - 1, options(nomem, nostack, pure));
        core::hint::assert_unchecked(index < LEN);
    }
    index
}

/// Reads a value back from the map, so that the verifier forgets by which path it was written.
#[inline(always)]
pub fn fresh(value: &u32) -> u32 {
    // SAFETY: `value` is a valid reference.
    unsafe { core::ptr::read_volatile(value) }
}

/// One load, where the compiler would go by bytes.
///
/// # Safety
/// The eight bytes at `from` must be readable.
#[inline(always)]
pub unsafe fn read_unaligned(from: *const u8) -> u64 {
    let word;
    // SAFETY: it reads only those bytes.
    unsafe {
        core::arch::asm!(
                    "{word} = *(u64 *)({from} + 0)",
        word = lateout(reg) word,
        from = in(reg) from,
                    options(readonly, nostack),
                );
    }
    word
}

/// One store, where the compiler would go by bytes.
///
/// # Safety
/// The eight bytes at `to` must be writable.
#[inline(always)]
pub unsafe fn write_unaligned(to: *mut u8, word: u64) {
    // SAFETY: it writes only those bytes.
    unsafe {
        core::arch::asm!("*(u64 *)({to} + 0) = {word}", to = in(reg) to, word = in(reg) word, options(nostack));
    }
}

//! The floor: one hash lookup, one address rewrite and a redirect. It has no policy, ports, expiry or counters.
#![no_std]
#![no_main]

use aya_ebpf::{
    bindings::{BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, TC_ACT_UNSPEC},
    helpers::{bpf_l4_csum_replace, bpf_redirect_neigh, bpf_redirect_peer},
    macros::{classifier, map},
    maps::HashMap,
    programs::TcContext,
};
use byway_floor::Target;

#[map]
static V4: HashMap<[u32; 1], Target> = HashMap::with_max_entries(8, 0);
#[map]
static V6: HashMap<[u32; 4], Target> = HashMap::with_max_entries(8, 0);

const ETHERNET_LEN: usize = 14;

/// Replaces the source, and sends the packet to the exit's neighbour.
#[classifier]
fn floor_out(context: TcContext) -> i32 {
    rewrite(&context, 0).map_or(TC_ACT_UNSPEC, |target| {
        let mut neighbour = target.neighbour;
        // SAFETY: `neighbour` has the layout and the 20 bytes of `struct bpf_redir_neigh`.
        unsafe { bpf_redirect_neigh(target.ifindex, neighbour.as_mut_ptr().cast(), 20, 0) as i32 }
    })
}

/// Replaces the destination, and hands the packet to the pod.
#[classifier]
fn floor_back(context: TcContext) -> i32 {
    // SAFETY: the helper takes only numbers.
    rewrite(&context, 1).map_or(TC_ACT_UNSPEC, |target| unsafe {
        bpf_redirect_peer(target.ifindex, 0) as i32
    })
}

#[inline(always)]
fn rewrite(context: &TcContext, end: usize) -> Option<&'static Target> {
    match u16::from_be(context.skb.protocol() as u16) {
        0x0800 => rewrite_address(context, &V4, [9, 12 + 4 * end, 20]),
        0x86dd => rewrite_address(context, &V6, [6, 8 + 16 * end, 40]),
        _ => None,
    }
}

/// The offsets are those of the protocol, the address and the header's end.
#[inline(always)]
fn rewrite_address<const WORDS: usize>(
    context: &TcContext,
    targets: &'static HashMap<[u32; WORDS], Target>,
    [protocol, address, len]: [usize; 3],
) -> Option<&'static Target> {
    let ip = context.data() + ETHERNET_LEN;
    if ip + len > context.data_end() {
        return None;
    }
    // SAFETY: the header lies in the packet, which Linux lets a program read and write at any
    // alignment. The map's value stays valid while the program runs.
    unsafe {
        let (checksum, flags) = match *((ip + protocol) as *const u8) {
            6 => (16, 0),
            17 => (6, BPF_F_MARK_MANGLED_0),
            _ => return None,
        };
        let place = (ip + address) as *mut u32;
        let old: [u32; WORDS] = core::array::from_fn(|index| place.add(index).read_volatile());
        let target = targets.get(old)?;
        let mut change = 0;
        for (index, (old, new)) in old.into_iter().zip(target.address).enumerate() {
            place.add(index).write_volatile(new);
            change += u64::from(!old) + u64::from(new);
        }
        let change = fold(change);
        if WORDS == 1 {
            let field = (ip + 10) as *mut u16;
            *field = !(fold(change + u64::from(!*field)) as u16);
        }
        let at = (ETHERNET_LEN + len + checksum) as u32;
        bpf_l4_csum_replace(
            context.skb.skb,
            at,
            0,
            change,
            (flags | BPF_F_PSEUDO_HDR).into(),
        );
        Some(target)
    }
}

#[inline(always)]
fn fold(sum: u64) -> u64 {
    let once = |sum: u64| (sum & 0xffff) + (sum >> 16);
    once(once(once(sum)))
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can get here.
    loop {}
}

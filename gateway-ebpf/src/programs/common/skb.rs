//! The kernel's packet buffer, behind helpers that check their own bounds.

use core::{ffi::c_long, mem::offset_of, ptr};

use aya_ebpf::{
    bindings::{
        self, __sk_buff,
        bpf_adj_room_mode::{BPF_ADJ_ROOM_MAC, BPF_ADJ_ROOM_NET},
        bpf_hdr_start_off::BPF_HDR_START_NET,
    },
    helpers,
    programs::TcContext,
};
use bytemuck::Pod;
use byway_ebpf::{
    address::{Address, Tuple, family},
    flow::Origin,
    reason::Reason,
};

use super::{likely, records::Buffer, scratch};

pub const ETHERNET_LEN: u32 = 14;
pub const ETHERTYPE_V4: u16 = 0x0800;
pub const ETHERTYPE_V6: u16 = 0x86dd;
const AF_INET: u32 = 2;
const AF_INET6: u32 = 10;

/// As on the wire.
#[inline(always)]
pub fn ethertype_of(family: u8) -> u16 {
    (if family == family::V4 {
        ETHERTYPE_V4
    } else {
        ETHERTYPE_V6
    })
    .to_be()
}

/// Tags for our own later hooks, kept in `tc_index`. They avoid its low byte, which Cilium uses.
pub mod tag {
    pub const NONE: u32 = 0;
    /// Forwarded, or sent direct on purpose: no hook is to look at it again.
    pub const JUDGED: u32 = 0xb700;
    /// Forwarded, and to be fragmented at the exit.
    pub const OVERSIZE: u32 = 0xb800;
    /// A copy of an oversize packet, to become the fragment that the low byte numbers.
    pub const PIECE: u32 = 0xb900;
    /// A [probe](crate::policy::hook_probe) of an uplink's hook.
    pub const PROBE: u32 = 0xba00;
    /// byway's own answer, for the pod behind the interface at which it arrives.
    pub const FOR_POD: u32 = 0xbb00;
    /// byway's own DNS message, which no hook is to check.
    pub const OWN_DNS: u32 = 0xbc00;
    /// From another node, for the program on a gateway exit's device.
    pub const WRAPPED: u32 = 0xbd00;
    /// Taken off [`JUDGED`] or [`OVERSIZE`] for the length of a [`hairpin`](crate::nat::hairpin).
    pub const HAIRPIN: u32 = 0x200;
}

#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Skb(*mut __sk_buff);

impl From<&TcContext> for Skb {
    #[inline(always)]
    fn from(context: &TcContext) -> Self {
        Self(context.skb.skb)
    }
}

/// Bytes of the packet that the verifier knows to be there.
#[derive(Clone, Copy)]
pub struct Window<const LEN: usize>(*const u8);

impl<const LEN: usize> Window<LEN> {
    #[inline(always)]
    pub fn byte<const AT: usize>(self) -> u8 {
        const { assert!(AT < LEN) };
        // SAFETY: the assertion keeps it inside the window.
        unsafe { self.0.add(AT).read_volatile() }
    }

    /// The four bytes at four times `index`, as they lie. Zero beyond the window.
    #[inline(always)]
    pub fn word(self, index: usize) -> u32 {
        let mut word = 0u64;
        macro_rules! load {
            ($($index:literal)*) => {
                match index {
                    $($index if 4 * index + 4 <= LEN => {
                        // SAFETY: the guard keeps it inside the window, and the load may be unaligned.
                        unsafe {
                            core::arch::asm!(
                                "{word} = *(u32 *)({start} + {at})",
                                word = lateout(reg) word,
                                start = in(reg) self.0,
                                at = const 4 * $index,
                                options(readonly, nostack),
                            );
                        }
                    })*
                    _ => {}
                }
            };
        }
        load!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14);
        // SAFETY: a load clears the rest of its register.
        unsafe { core::hint::assert_unchecked(word <= u32::MAX.into()) };
        word as u32
    }

    /// Two bytes in network order.
    #[inline(always)]
    pub fn number<const AT: usize>(self) -> u16 {
        const { assert!(AT + 2 <= LEN) };
        let wire: u64;
        // SAFETY: the assertion keeps it inside the window, and the load may be unaligned.
        unsafe {
            core::arch::asm!(
                "{wire} = *(u16 *)({start} + {at})",
                wire = lateout(reg) wire,
                start = in(reg) self.0,
                at = const AT,
                options(readonly, nostack),
            );
        }
        u16::from_be(wire as u16)
    }
}

macro_rules! fields {
    ($($name:ident: $field:ident,)*) => {$(
        #[inline(always)]
        pub fn $name(self) -> u32 {
            // SAFETY: the context is valid while the program runs.
            unsafe { ptr::read_volatile(&raw const (*self.0).$field) }
        }
    )*};
}

/// Calls a helper whose arguments, after the packet, are plain numbers.
macro_rules! call {
    ($helper:ident($skb:expr $(, $argument:expr)*)) => {{
        let (skb, helper) = ($skb.0, helpers::$helper);
        // SAFETY: the context is valid while the program runs, and the kernel checks the numbers.
        unsafe { helper(skb.cast() $(, $argument)*) }
    }};
}

#[inline(always)]
fn changed(status: c_long) -> Result<(), Reason> {
    if status < 0 {
        Err(Reason::KernelRefused)
    } else {
        Ok(())
    }
}

/// `len` if it lies in `1..=MAX`, in a form from which every verifier learns those bounds.
#[inline(always)]
fn within<const MAX: usize>(len: u32) -> Option<u64> {
    let mut len = u64::from(len);
    // SAFETY: it only compares and sets one register.
    unsafe {
        core::arch::asm!(
            "if {len} < 1 goto +1",
            "if {len} <= {max} goto +1",
            "{len} = 0",
            len = inout(reg) len,
            max = const MAX,
            options(nomem, nostack),
        );
    }
    (len != 0).then_some(len)
}

impl Skb {
    fields! {
        len: len,
        ifindex: ifindex,
        ingress_ifindex: ingress_ifindex,
        hash: hash,
        mark: mark,
        packet_type: pkt_type,
        gso_size: gso_size,
        tag: tc_index,
        ethertype: protocol,
        vlan_present: vlan_present,
    }

    #[inline(always)]
    pub fn raw(self) -> *mut __sk_buff {
        self.0
    }

    #[inline(always)]
    pub fn is_ip(self) -> bool {
        matches!(
            u16::from_be(self.ethertype() as u16),
            ETHERTYPE_V4 | ETHERTYPE_V6
        )
    }

    #[inline(always)]
    pub fn family(self) -> u8 {
        if self.ethertype() as u16 == ETHERTYPE_V4.to_be() {
            family::V4
        } else {
            family::V6
        }
    }

    #[inline(always)]
    fn address_family(self) -> u32 {
        if self.family() == family::V4 {
            AF_INET
        } else {
            AF_INET6
        }
    }

    #[inline(always)]
    pub fn set_tag(self, tag: u32) {
        // SAFETY: the context is valid while the program runs, and tc programs may write this field.
        unsafe { ptr::write_volatile(&raw mut (*self.0).tc_index, tag) }
    }

    /// A word that stays with the packet from one of our hooks to the next.
    #[inline(always)]
    pub fn note<const AT: usize>(self) -> u32 {
        // SAFETY: the context is valid while the program runs.
        unsafe { ptr::read_volatile(&raw const (*self.0).cb[AT]) }
    }

    #[inline(always)]
    pub fn set_notes(self, [a, b, c]: [u32; 3]) {
        // SAFETY: the context is valid while the program runs, and tc programs may write this field.
        unsafe {
            ptr::write_volatile(&raw mut (*self.0).cb[0], a);
            ptr::write_volatile(&raw mut (*self.0).cb[1], b);
            ptr::write_volatile(&raw mut (*self.0).cb[2], c);
        }
    }

    /// A tag from another network namespace says nothing about this one.
    #[inline(always)]
    pub fn clear_foreign_tag(self) {
        if (tag::JUDGED - tag::HAIRPIN..=tag::FOR_POD).contains(&self.tag()) {
            self.set_tag(tag::NONE);
        }
    }

    #[inline(always)]
    pub fn load<T: Pod>(self, offset: u32, into: &mut T) -> Result<(), Reason> {
        let (into, len) = (ptr::from_mut(into).cast(), size_of::<T>() as u32);
        // SAFETY: the helper writes `len` bytes, and any bytes are a valid `T`.
        match unsafe { helpers::bpf_skb_load_bytes(self.0.cast(), offset, into, len) } {
            0 => Ok(()),
            _ => Err(Reason::Malformed),
        }
    }

    /// For a device that passes on the link header of the packet that it has unwrapped, if that had one.
    #[inline(always)]
    pub fn starts_at_ip_header(self) -> bool {
        let (mut first, mut ip) = (0u64, 0u64);
        let into = (&raw mut ip).cast();
        // SAFETY: the helper writes the eight bytes of `ip`.
        unsafe {
            helpers::bpf_skb_load_bytes_relative(self.0.cast(), 0, into, 8, BPF_HDR_START_NET)
        };
        self.load(0, &mut first).is_ok() && first == ip
    }

    /// The `LEN` bytes at `offset`, if they lie in the packet's linear part and start among its first 256.
    /// It serves until the packet is changed.
    #[inline(always)]
    pub fn window<const LEN: usize>(self, offset: u32) -> Option<Window<LEN>> {
        if offset > 255 {
            return None;
        }
        let offset = scratch::byte_index(offset);
        let (start, limit, end): (*const u8, u64, u64);
        // SAFETY: it only reads the context, which is valid while the program runs. The compiler
        // would reshape this check into one from which the verifier learns nothing.
        unsafe {
            core::arch::asm!(
                "{start} = *(u32 *)({skb} + {data})",
                "{start} += {offset}",
                "{limit} = {start}",
                "{limit} += {len}",
                "{end} = *(u32 *)({skb} + {data_end})",
                offset = in(reg) offset,
                start = out(reg) start,
                limit = out(reg) limit,
                end = out(reg) end,
                skb = in(reg) self.0,
                data = const offset_of!(__sk_buff, data),
                data_end = const offset_of!(__sk_buff, data_end),
                len = const LEN,
                options(readonly, nostack),
            );
        }
        likely::at_most(limit, end).then_some(Window(start))
    }

    /// As [`load`](Self::load), with no helper call if the bytes lie in the packet's linear part.
    #[inline(always)]
    pub fn load_header<const LEN: usize, T: Pod>(
        self,
        offset: u32,
        into: &mut T,
    ) -> Result<(), Reason> {
        const { assert!(size_of::<T>() == LEN) };
        let Some(window) = self.window::<LEN>(offset) else {
            return self.load(offset, into);
        };
        let words: &mut [u32] = bytemuck::must_cast_slice_mut(core::slice::from_mut(into));
        for (index, word) in words.iter_mut().enumerate() {
            *word = window.word(index);
        }
        Ok(())
    }

    /// Fills the first `len` bytes of `into`.
    #[inline(always)]
    pub fn load_some<const MAX: usize>(
        self,
        offset: u32,
        into: &mut [u8; MAX],
        len: u32,
    ) -> Result<(), Reason> {
        let len = within::<MAX>(len).ok_or(Reason::Malformed)?;
        let into = into.as_mut_ptr().cast();
        // SAFETY: `len` is at most the size of `into`.
        match unsafe { helpers::bpf_skb_load_bytes(self.0.cast(), offset, into, len as u32) } {
            0 => Ok(()),
            _ => Err(Reason::Malformed),
        }
    }

    /// For a change that a checksum field in the packet cancels out.
    #[inline(always)]
    pub fn store<T: Pod>(self, offset: u32, value: &T) -> Result<(), Reason> {
        self.store_with(offset, bytemuck::bytes_of(value), 0)
    }

    /// Also updates the sum that the network card may have taken of the whole packet.
    #[inline(always)]
    pub fn store_summed<T: Pod>(self, offset: u32, value: &T) -> Result<(), Reason> {
        self.store_with(
            offset,
            bytemuck::bytes_of(value),
            bindings::BPF_F_RECOMPUTE_CSUM,
        )
    }

    /// As [`store_summed`](Self::store_summed).
    #[inline(always)]
    pub fn store_words(self, offset: u32, words: &[u32]) -> Result<(), Reason> {
        self.store_with(
            offset,
            bytemuck::must_cast_slice(words),
            bindings::BPF_F_RECOMPUTE_CSUM,
        )
    }

    /// Writes the first `len` bytes of `bytes`.
    #[inline(always)]
    pub fn store_some<const MAX: usize>(
        self,
        offset: u32,
        bytes: &[u8; MAX],
        len: u32,
    ) -> Result<(), Reason> {
        let len = within::<MAX>(len).ok_or(Reason::Malformed)?;
        let bytes = bytes.get(..len as usize).ok_or(Reason::Malformed)?;
        self.store_with(offset, bytes, bindings::BPF_F_RECOMPUTE_CSUM)
    }

    #[inline(always)]
    fn store_with(self, offset: u32, bytes: &[u8], flags: u32) -> Result<(), Reason> {
        let (from, len) = (bytes.as_ptr().cast(), bytes.len() as u32);
        // SAFETY: the helper reads `len` bytes of `bytes`.
        changed(unsafe { helpers::bpf_skb_store_bytes(self.0, offset, from, len, flags.into()) })
    }

    /// Adds `change` to a transport checksum, whether or not that is left to the network card.
    #[inline(always)]
    pub fn adjust_checksum(self, offset: u32, change: u32, flags: u32) -> Result<(), Reason> {
        changed(call!(bpf_l4_csum_replace(
            self,
            offset,
            0,
            change.into(),
            flags.into()
        )))
    }

    #[inline(always)]
    pub fn resize(self, len: u32) -> Result<(), Reason> {
        changed(call!(bpf_skb_change_tail(self, len, 0)))
    }

    /// Takes out up to 4095 bytes after the fixed IP header.
    #[inline(always)]
    pub fn cut_after_ip_header(self, len: u32) -> Result<(), Reason> {
        changed(call!(bpf_skb_adjust_room(
            self,
            -(len as i32),
            BPF_ADJ_ROOM_NET,
            0
        )))
    }

    /// Makes or takes room in front of the IP header. Segments keep their size.
    #[inline(always)]
    pub fn adjust_front(self, len: i32, flags: u32) -> Result<(), Reason> {
        let flags = flags | bindings::BPF_F_ADJ_ROOM_FIXED_GSO;
        changed(call!(bpf_skb_adjust_room(
            self,
            len,
            BPF_ADJ_ROOM_MAC,
            flags.into()
        )))
    }

    /// Resizes the IP header to that of the other family.
    #[inline(always)]
    pub fn change_family(self, to: u8) -> Result<(), Reason> {
        changed(call!(bpf_skb_change_proto(self, ethertype_of(to), 0)))
    }

    /// Writes an Ethernet header, first making room if the packet has none.
    #[inline(always)]
    pub fn set_ethernet_header(self, present_len: u32, macs: &[u32; 3]) -> Result<(), Reason> {
        if present_len != 0 {
            return self.store(0, macs);
        }
        changed(call!(bpf_skb_change_head(self, ETHERNET_LEN, 0)))?;
        let ethertype = bytemuck::must_cast([self.ethertype() as u16, 0]);
        let header = [macs[0], macs[1], macs[2], ethertype];
        self.store_with(0, &bytemuck::bytes_of(&header)[..ETHERNET_LEN as usize], 0)
    }

    /// The Ethernet addresses for a packet that goes the other way.
    #[inline(always)]
    pub fn reversed_macs(self, into: &mut [u32; 3]) -> Result<(), Reason> {
        let [destination, source] = bytemuck::cast_mut::<_, [[u8; 6]; 2]>(into);
        self.load(6, destination)?;
        self.load(0, source)
    }

    /// The way back to the packet's sender, from this hook.
    #[inline(always)]
    pub fn describe_origin(self, origin: &mut Origin, generation: u32, link_header_len: u32) {
        (origin.ifindex, origin.generation, origin.link_header_len) =
            (self.ifindex(), generation, link_header_len);
        // On a layer-3 device these are not Ethernet addresses, and are never used as such.
        let _ = self.reversed_macs(&mut origin.macs);
    }

    #[inline(always)]
    pub fn set_hash(self, hash: u32) {
        call!(bpf_set_hash(self, hash));
    }

    #[inline(always)]
    pub fn clear_hash(self) {
        call!(bpf_set_hash_invalid(self));
    }

    /// Zero if no socket of this node sent the packet.
    #[inline(always)]
    pub fn socket_cookie(self) -> u64 {
        call!(bpf_get_socket_cookie(self))
    }

    /// The mark of the sending socket, which only a privileged process can set. The packet's own
    /// mark would not do: firewall rules change it.
    #[inline(always)]
    pub fn socket_mark(self) -> u32 {
        // SAFETY: the pointer is not null, and the socket outlives the packet.
        self.socket().map_or(0, |socket| unsafe { (*socket).mark })
    }

    /// The source address of the sending socket, if that is bound to this hook's device.
    #[inline(always)]
    pub fn bound_source(self) -> Option<Address> {
        // SAFETY: the context is valid, and the socket pointer is checked before it is used.
        unsafe {
            let socket = self.socket()?;
            let word = |field: *const u32| field.read_volatile();
            if word(&raw const (*socket).bound_dev_if) != self.ifindex() {
                return None;
            }
            Some(if self.family() == family::V4 {
                Address::from_v4(word(&raw const (*socket).src_ip4))
            } else {
                bytemuck::must_cast([
                    word(&raw const (*socket).src_ip6[0]),
                    word(&raw const (*socket).src_ip6[1]),
                    word(&raw const (*socket).src_ip6[2]),
                    word(&raw const (*socket).src_ip6[3]),
                ])
            })
        }
    }

    #[inline(always)]
    fn socket(self) -> Option<*mut bindings::bpf_sock> {
        // SAFETY: the context is valid, and the first pointer is checked before it is used.
        let socket = unsafe {
            let socket = (*self.0).__bindgen_anon_2.sk;
            if socket.is_null() {
                return None;
            }
            helpers::bpf_sk_fullsock(socket)
        };
        (!socket.is_null()).then_some(socket)
    }

    /// Whether the node would forward a packet for `address`, which is then not its own.
    #[inline(always)]
    pub fn forwards_to(self, address: Address, buffer: &mut Buffer) -> bool {
        !(bindings::BPF_FIB_LKUP_RET_BLACKHOLE..=bindings::BPF_FIB_LKUP_RET_FWD_DISABLED)
            .contains(&self.look_up_route(&Address::default(), &address, buffer))
    }

    /// The device by which the node would forward such a packet, or zero.
    #[inline(always)]
    pub fn way_out(self, tuple: &Tuple, buffer: &mut Buffer) -> u32 {
        match self.look_up_route(&tuple.source, &tuple.destination, buffer) {
            bindings::BPF_FIB_LKUP_RET_SUCCESS
            | bindings::BPF_FIB_LKUP_RET_NO_NEIGH
            | bindings::BPF_FIB_LKUP_RET_FRAG_NEEDED => buffer.words[2],
            _ => 0,
        }
    }

    #[inline(always)]
    fn look_up_route(self, source: &Address, destination: &Address, buffer: &mut Buffer) -> u32 {
        const LEN: usize = size_of::<bindings::bpf_fib_lookup>();
        buffer.clear();
        let lookup = &mut buffer.words;
        assert!(LEN <= size_of_val(lookup));
        // The family is the first byte, the device the third word, and the addresses start at the fifth.
        lookup[0] = u32::from_ne_bytes([self.address_family() as u8, 0, 0, 0]);
        lookup[2] = self.ifindex();
        [lookup[4], lookup[5], lookup[6], lookup[7]] = bytemuck::must_cast(*source);
        [lookup[8], lookup[9], lookup[10], lookup[11]] = bytemuck::must_cast(*destination);
        // SAFETY: the helper reads and writes `LEN` bytes of the buffer.
        let status = unsafe {
            helpers::bpf_fib_lookup(self.0.cast(), lookup.as_mut_ptr().cast(), LEN as i32, 0)
        };
        status as u32
    }

    /// `None` if the device is gone, which the kernel knows even when the agent is dead.
    #[inline(always)]
    pub fn mtu_of(self, ifindex: u32) -> Option<u32> {
        // On the way in, this is the length to check: one byte always fits.
        let mut mtu: u32 = 1;
        // SAFETY: the helper reads and writes one word at `mtu`.
        let status = unsafe { helpers::bpf_check_mtu(self.0.cast(), ifindex, &raw mut mtu, 0, 0) };
        (status as i32 >= 0).then_some(mtu)
    }

    #[inline(always)]
    pub fn send_copy(self, ifindex: u32, flags: u32) -> Result<(), Reason> {
        changed(call!(bpf_clone_redirect(self, ifindex, flags.into())))
    }

    /// Hands the packet to the stack at the other end of a veth. Only ingress hooks may.
    #[inline(always)]
    pub fn redirect_to_peer(self, ifindex: u32) {
        // On a bridge port the packet is typed as for another host, and the pod would drop it.
        if self.packet_type() != 0 {
            call!(bpf_skb_change_type(self, 0));
        }
        // SAFETY: the helper takes only numbers.
        unsafe { helpers::bpf_redirect_peer(ifindex, 0) };
    }

    #[inline(always)]
    pub fn redirect(self, ifindex: u32, flags: u32) {
        // SAFETY: the helper takes only numbers.
        unsafe { helpers::bpf_redirect(ifindex, flags.into()) };
    }

    /// Redirects, and leaves finding the next hop's Ethernet address, or an unset next hop, to the kernel.
    #[inline(always)]
    pub fn redirect_to_neighbour(self, ifindex: u32, next_hop: Address) {
        if next_hop.is_unset() {
            // SAFETY: with no length, the helper reads nothing.
            unsafe { helpers::bpf_redirect_neigh(ifindex, ptr::null_mut(), 0, 0) };
            return;
        }
        let [a, b, c, d] = bytemuck::cast::<Address, [u32; 4]>(next_hop);
        let mut neighbour = [self.address_family(), a, b, c, d];
        // SAFETY: `neighbour` has the layout and the 20 bytes of `struct bpf_redir_neigh`.
        unsafe { helpers::bpf_redirect_neigh(ifindex, neighbour.as_mut_ptr().cast(), 20, 0) };
    }
}

/// Runs `step` with 0, 1, 2 and so on, until it returns non-zero or has run `times` times.
///
/// The verifier walks such a loop's body once or twice, not `times` times.
#[inline(always)]
pub fn repeat<T>(times: u32, state: &mut T, step: extern "C" fn(u64, &mut T) -> u64) {
    // SAFETY: the kernel calls `step` with the index and `state`, and only before this returns.
    unsafe { helpers::bpf_loop(times, step as *mut _, ptr::from_mut(state).cast(), 0) };
}

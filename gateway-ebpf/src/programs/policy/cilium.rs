//! What Cilium's marks and its conntrack say of a packet. byway reads them, and never writes one.

use aya_ebpf::{
    btf_maps::{ArrayOfMaps, LruHashMap},
    macros::btf_map,
};
use byway_ebpf::{
    address::{Address, Tuple, family, protocol},
    routing::Prefix,
};

use crate::common::{
    maps::{MASQUERADE_ADDRESSES, entry},
    records::Buffer,
    scratch::Scratch,
    skb::Skb,
};

/// Cilium's tables for all but TCP, once the agent has found them.
#[btf_map]
static CILIUM_CT4: ArrayOfMaps<LruHashMap<[u8; 14], [u8; 56], 1>, 1> = ArrayOfMaps::new();
#[btf_map]
static CILIUM_CT6: ArrayOfMaps<LruHashMap<[u8; 38], [u8; 56], 1>, 1> = ArrayOfMaps::new();
/// In a key of those tables: the connection came in to the pod.
const INBOUND: u8 = 1;

const KIND: u32 = 0xff00;
/// Its L7 proxy's sockets, with the pod's security identity in the other bits.
const FROM_PROXY: u32 = 0x0b00;
/// The same for its L7 load balancer, with the pod's endpoint number.
const FROM_LOAD_BALANCER: u32 = 0x0900;
/// A NodePort's reply, which Cilium has given the node's address again.
const TRANSLATED_REPLY: u32 = 0x0300;

#[inline(always)]
pub fn is_from_proxy(skb: Skb) -> bool {
    is_proxys_mark(skb.socket_mark())
}

#[inline(always)]
pub fn is_proxys_mark(mark: u32) -> bool {
    matches!(mark & KIND, FROM_PROXY | FROM_LOAD_BALANCER)
}

/// The security identity of the pod for which the proxy sends the packet, or zero.
#[inline(always)]
pub fn proxied_identity(skb: Skb) -> u32 {
    let mark = skb.socket_mark();
    // A pod can mark its own socket, but its packet loses the mark on leaving the pod.
    if mark & KIND != FROM_PROXY || skb.mark() >> 16 != mark >> 16 {
        return 0;
    }
    (mark & 0xff) << 16 | mark >> 16
}

#[inline(always)]
pub fn is_node_port_reply(skb: Skb) -> bool {
    skb.mark() & KIND == TRANSLATED_REPLY
}

/// The source that Cilium may give the packet after this uplink's hook.
#[inline(always)]
pub fn masquerade_address(skb: Skb, scratch: &mut Scratch) -> Option<&'static mut Address> {
    scratch.prefix = Prefix::host(
        skb.ifindex(),
        scratch.packet.tuple.family,
        Address::default(),
    );
    entry(MASQUERADE_ADDRESSES.get_ptr_mut(&scratch.prefix))
}

/// Whether Cilium has delivered a datagram to which a pod's, with this tuple, is the reply.
#[inline(never)]
pub fn has_delivered(tuple: &Tuple, buffer: &mut Buffer) -> bool {
    let [remote, pod]: [[u32; 4]; 2] = bytemuck::must_cast([tuple.destination, tuple.source]);
    let ports = bytemuck::must_cast([tuple.source_port, tuple.destination_port].map(u16::to_be));
    let tail = u32::from_ne_bytes([protocol::UDP, INBOUND, 0, 0]);
    let key = &mut buffer.words;
    if tuple.family == family::V4 {
        [key[0], key[1], key[2], key[3]] = [tuple.destination.v4(), tuple.source.v4(), ports, tail];
        let key = buffer.bytes().first_chunk();
        key.is_some_and(|key| CILIUM_CT4.get_value_ptr_mut(0, key).is_some())
    } else {
        [key[0], key[1], key[2], key[3]] = remote;
        [key[4], key[5], key[6], key[7]] = pod;
        [key[8], key[9]] = [ports, tail];
        let key = buffer.bytes().first_chunk();
        key.is_some_and(|key| CILIUM_CT6.get_value_ptr_mut(0, key).is_some())
    }
}

//! What Cilium's marks say of a packet. byway reads them, and never writes one.

use crate::common::skb::Skb;

const KIND: u32 = 0xff00;
/// Its L7 proxy's sockets, with the pod's security identity in the other bits.
const FROM_PROXY: u32 = 0x0b00;
/// The same for its L7 load balancer, with the pod's endpoint number.
const FROM_LOAD_BALANCER: u32 = 0x0900;
/// A NodePort's reply, which Cilium has given the node's address again.
const TRANSLATED_REPLY: u32 = 0x0300;

#[inline(always)]
pub fn is_from_proxy(skb: Skb) -> bool {
    matches!(skb.socket_mark() & KIND, FROM_PROXY | FROM_LOAD_BALANCER)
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

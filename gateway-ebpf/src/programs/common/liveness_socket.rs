//! Telling whether an agent is running.

use aya_ebpf::{bindings::BPF_F_CURRENT_NETNS, helpers};
use byway_ebpf::dns::LIVENESS_SOCKET;

use super::{
    maps::{HEARTBEAT, SECOND, entry, now, setting},
    skb::Skb,
};

/// The agent's socket goes the moment that it dies, and its heartbeat stops if it hangs.
#[inline(never)]
pub fn is_agent_alive(skb: Skb, duty: u32, patience_seconds: u64) -> bool {
    let is_recent = |beat: &mut u64| *beat != 0 && now() <= *beat + patience_seconds * SECOND;
    entry(HEARTBEAT.get_ptr_mut(duty)).is_some_and(is_recent) && is_lit(skb)
}

#[inline(always)]
fn is_lit(skb: Skb) -> bool {
    let liveness_socket = u32::from_ne_bytes(LIVENESS_SOCKET);
    let mut lookup = [
        liveness_socket,
        liveness_socket,
        bytemuck::must_cast([1, setting!(agent_port).to_be()]),
    ];
    // SAFETY: `lookup` is the IPv4 form of `struct bpf_sock_tuple`, and a socket that is found is
    // read before it is released, once.
    unsafe {
        let socket = helpers::bpf_sk_lookup_udp(
            skb.raw().cast(),
            lookup.as_mut_ptr().cast(),
            12,
            BPF_F_CURRENT_NETNS as u64,
            0,
        );
        if socket.is_null() {
            return false;
        }
        let is_liveness_socket = (*socket).src_ip4 == liveness_socket;
        helpers::bpf_sk_release(socket.cast());
        is_liveness_socket
    }
}

//! What the floor's programs and the benchmark share.
#![no_std]

/// An address as on the wire. IPv4 has only the first word.
pub type Words = [u32; 4];

/// The value of the maps `V4` and `V6`, whose key is the address that is replaced.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Target {
    pub address: Words,
    pub ifindex: u32,
    /// On the way out, a `struct bpf_redir_neigh`: the family, and the next hop.
    pub neighbour: [u32; 5],
}

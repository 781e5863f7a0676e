//! The link between the programs and the agent's relay, and the pods' SYN records at the explicit proxy.
//!
//! To the programs a proxy is an exit like any other, whose device is one end of a veth pair. The
//! relay listens on the other end.

use bytemuck::{Pod, Zeroable};

use crate::address::{Address, family};

/// Of both ends, so that neither needs to ask for the other's.
pub const MAC: [u8; 6] = [0x02, 0x62, 0x79, 0x77, 0x61, 0x79];
/// The port of the chart's Service, which pods may dial whatever the explicit proxy's own is.
pub const DOOR_SERVICE_PORT: u16 = 1055;

/// The last byte of each address on the link.
pub mod host {
    pub const RELAY: u8 = 1;
    /// Reverse-path filtering refuses everything at a device that has no address.
    pub const EXIT: u8 = 2;
    /// Flows come from this one and the next 63, since one address has too few ports.
    pub const FIRST_SOURCE: u8 = 128;
}

/// Of the link's subnet, in which only the last byte varies.
pub fn prefix_len(family: u8) -> u8 {
    if family == family::V4 { 24 } else { 120 }
}

/// In 169.254.183.0/24 or fe80::b7:0/120.
#[inline(always)]
pub fn address(family: u8, host: u8) -> Address {
    if family == family::V4 {
        Address::from_v4(u32::from_ne_bytes([169, 254, 183, host]))
    } else {
        Address(
            u64::from_ne_bytes([0xfe, 0x80, 0, 0, 0, 0, 0, 0]),
            u64::from_ne_bytes([0, 0, 0, 0, 0, 0xb7, 0, host]),
        )
    }
}

/// A SYN to the explicit proxy, from an address that is its interface's own.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct SynRecord {
    pub source: Address,
    pub sequence: u32,
    pub port: u16,
    pub family: u16,
}

//! The agent's commands to the flow table.
//!
//! They run as a program, since an update from user space would race with packets.

use bytemuck::{Pod, Zeroable};

use crate::address::Address;

pub mod operation {
    /// Frees the expired flows among `count` slots. The result is twice the number of slots that were
    /// in use, plus one if a flow is left that needs a reset.
    pub const SWEEP: u32 = 0;
    /// Ends one flow, and resets both of its ends.
    pub const END: u32 = 1;
    /// Gives one flow a new next hop, and the device in `count`.
    pub const REPOINT: u32 = 2;
    /// Makes the packet that the command follows arrive at the interface in `slot`.
    pub const RECEIVE: u32 = 3;
    /// Sends that packet, a DNS response, by that interface and the [way](crate::dns::way) in `count`.
    pub const RESPOND: u32 = 4;
    /// As [`END`], if the flow has expired.
    pub const EXPIRE: u32 = 5;
    /// As [`END`], and frees it without asking whether its sender is gone.
    pub const FORGET: u32 = 6;
    /// Has that packet make the flow at its gateway, by way of the device in `count`.
    pub const BIND: u32 = 7;
}

/// It is the end of the packet that the program is run on.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Command {
    pub operation: u32,
    pub slot: u32,
    pub count: u64,
    /// Tells the flow that is meant from a later one in its slot.
    pub opened: u64,
    pub next_hop: Address,
}

//! The flow table. This is a stored format: a new agent takes it over from an old one.
//!
//! `FLOWS` is an array of [`Flow`] slots. `FLOW_INDEX` leads to a slot from both of its tuples.

use bytemuck::{Pod, Zeroable};

use crate::address::{Address, Tuple, protocol};

/// Raise it, and write a migration, when a field here changes its place or meaning.
pub const FORMAT: u32 = 1;

/// Where a tuple is seen.
pub mod side {
    /// At a pod's interface. Both directions of such a flow go round the node's stack.
    pub const POD: u8 = 0;
    /// At an uplink, after the node's own NAT. Replies return through the stack.
    pub const STACK: u8 = 1;
    /// At an exit, coming back.
    pub const REPLY: u8 = 2;
    /// Coming back from a gateway.
    pub const FROM_GATEWAY: u8 = 3;
    /// At a gateway, from another node.
    pub const REMOTE: u8 = 4;

    #[inline(always)]
    pub fn is_reply(side: u8) -> bool {
        side & REPLY != 0
    }
}

pub mod slot {
    pub const FREE: u64 = 0;
    /// One CPU is filling or emptying it.
    pub const BUSY: u64 = 1;
    pub const LIVE: u64 = 2;
}

/// How a packet enters its exit.
pub mod delivery {
    pub const LAYER3: u8 = 0;
    pub const ETHERNET: u8 = 1;
    /// Given NAT, and left on its way: to a virtual IP's true address, or off a port that a flow holds.
    pub const IN_PLACE: u8 = 2;
    /// To the agent's relay. The flow's `next_hop` is the address that it was meant for.
    pub const RELAY: u8 = 3;
    /// Wrapped, to a gateway. The flow's `next_hop` is a [`Binding`](crate::gateway::Binding).
    pub const GATEWAY: u8 = 4;
}

/// What one direction of a flow has shown.
pub mod seen {
    pub const PACKET: u8 = 1;
    pub const ACK: u8 = 2;
    pub const FIN: u8 = 4;
    pub const RESET: u8 = 8;
    /// It acknowledged the other direction's FIN.
    pub const FIN_ACK: u8 = 16;
}

pub mod flag {
    /// The flow events need no word of its end.
    pub const END_IS_TOLD: u8 = 1;
    /// Its route had another exit, or `onFailure: direct`, when it opened.
    pub const HAS_BACKUP: u8 = 2;
}

/// The exit of a flow that has ended, and is kept until its sender's socket is known to be gone.
pub const NO_EXIT: u32 = u32::MAX;

/// Generations below [`FIRST_POD`](generation::FIRST_POD) name senders that are not one pod.
pub mod generation {
    pub const UNIDENTIFIED: u32 = 0;
    pub const HOST: u32 = 1;
    pub const FIRST_POD: u32 = 16;
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Traffic {
    pub packets: u64,
    pub bytes: u64,
}

/// Whom a flow belongs to, and the way back.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Origin {
    /// The pod's interface, or the uplink at which the flow was taken from the stack.
    pub ifindex: u32,
    /// One pod's hold on one address.
    pub generation: u32,
    /// Destination and source of the Ethernet header on the way back.
    pub macs: [u32; 3],
    /// Zero where the way back is a layer-3 device.
    pub link_header_len: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Flow {
    /// One of [`slot`].
    pub state: u64,
    /// Nanoseconds of the monotonic clock, like `opened`.
    pub expires: u64,
    pub exit_ifindex: u32,
    pub delivery: u8,
    /// Bits of [`seen`]. Each direction has its own byte, since two CPUs write them.
    pub sent: u8,
    pub received: u8,
    /// Bits of [`flag`].
    pub flags: u8,
    pub out: Traffic,
    pub back: Traffic,
    /// The sender's latest acknowledgement: the sequence number at which it accepts a reset.
    pub last_ack: u32,
    /// The sequence number after all that the sender has sent, its FIN included.
    pub sent_end: u32,
    /// As the sender wrote it.
    pub original: Tuple,
    /// As it enters the exit.
    pub translated: Tuple,
    /// Unset: the kernel's routes choose it.
    pub next_hop: Address,
    pub origin: Origin,
    /// Hashes of the route's id and the exit's name, so that they outlast edits and restarts.
    pub route: u64,
    pub exit: u64,
    pub opened: u64,
    pub first_sequence: u32,
    /// Its place in `FLOW_COUNTS`. Zero in a flow from before that map, which counts for nobody.
    pub holder: u32,
    /// The server's counterparts of `last_ack` and `sent_end`. In all four, zero means "not known".
    pub server_ack: u32,
    pub server_end: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    Opening,
    Open,
    Closing,
    Closed,
}

impl Flow {
    #[inline(always)]
    pub fn is_tcp(&self) -> bool {
        self.original.protocol == protocol::TCP
    }

    /// Whether no exit takes it: it only gets NAT, or leads from a virtual IP out of an uplink.
    #[inline(always)]
    pub fn is_direct(&self) -> bool {
        self.exit == 0
    }

    #[inline(always)]
    pub fn phase(&self) -> Phase {
        let either = self.sent | self.received;
        if either & seen::RESET != 0 || self.closed_in_order() {
            Phase::Closed
        } else if self.received == 0 || (self.is_tcp() && self.sent & seen::ACK == 0) {
            Phase::Opening
        } else if either & seen::FIN != 0 {
            Phase::Closing
        } else {
            Phase::Open
        }
    }

    #[inline(always)]
    fn closed_in_order(&self) -> bool {
        self.received & (seen::FIN | seen::FIN_ACK) == seen::FIN | seen::FIN_ACK
    }

    /// Whether the sender may still hold an established TCP socket.
    #[inline(always)]
    pub fn sender_may_continue(&self) -> bool {
        // The sender's socket is established as soon as the server's answer reaches it.
        let was_accepted = self.received & (seen::ACK | seen::RESET) == seen::ACK;
        let was_established = self.sent & seen::ACK != 0 || was_accepted;
        was_established && self.sent & seen::RESET == 0 && !self.closed_in_order()
    }

    /// Such a flow is not freed when it expires, since only the agent can reset its two ends.
    #[inline(always)]
    pub fn needs_reset(&self) -> bool {
        self.sender_may_continue() && self.received & seen::RESET == 0
    }

    #[inline(always)]
    pub fn has_ended(&self) -> bool {
        self.exit_ifindex == NO_EXIT
    }

    /// Whether it is worth keeping through an outage of its exit.
    #[inline(always)]
    pub fn is_established(&self) -> bool {
        match self.original.protocol {
            protocol::TCP => self.needs_reset(),
            protocol::UDP => self.received != 0,
            _ => false,
        }
    }
}

/// The one entry of `FLOW_TABLE`.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct FlowTable {
    /// [`FORMAT`]. It stays the first field in every format.
    pub format: u32,
    pub max_flows: u32,
    /// Slots in use, the expired ones included.
    pub taken: u64,
}

impl FlowTable {
    /// Whether a sender with `held` flows may have another: it gets three quarters of what the others leave.
    #[inline(always)]
    pub fn has_share_for(&self, held: u64) -> bool {
        let free = u64::from(self.max_flows).saturating_sub(self.taken);
        // A count is below zero if its map is younger than the flows.
        (held as i64) < 3 * free as i64
    }
}

/// The size of `FLOW_COUNTS`. Interfaces are numbered in sequence, so two pods seldom share a place.
pub const HOLDERS: u32 = 8192;

/// A sender is the interface that its packets come by, which it cannot forge. The node's own have zero.
#[inline(always)]
pub fn holder(arrived_by: u32) -> u32 {
    1 + arrived_by % (HOLDERS - 1)
}

/// Spare slots let a few random probes find a free one even when the table is at its limit.
pub const fn slots_for(max_flows: u32) -> u32 {
    max_flows + max_flows / 4 + 1
}

#[cfg(test)]
mod tests {
    use core::mem::offset_of;

    use super::*;

    #[test]
    fn a_sender_may_continue_once_it_was_accepted_and_until_it_has_finished() {
        let may_continue = |sent, received| {
            Flow {
                sent,
                received,
                ..Flow::zeroed()
            }
            .sender_may_continue()
        };
        assert!(!may_continue(seen::PACKET, 0));
        assert!(!may_continue(seen::PACKET, seen::ACK | seen::RESET));
        assert!(may_continue(seen::PACKET, seen::ACK));
        assert!(may_continue(seen::ACK | seen::FIN, seen::ACK | seen::FIN));
        assert!(!may_continue(
            seen::ACK | seen::FIN,
            seen::ACK | seen::FIN | seen::FIN_ACK
        ));
    }

    #[test]
    fn the_layout_is_that_of_format_1() {
        macro_rules! offsets {
            ($type:ty: $($field:ident)*) => { [$(offset_of!($type, $field),)* size_of::<$type>()] };
        }
        assert_eq!(FORMAT, 1);
        assert_eq!(
            offsets!(Flow: state expires exit_ifindex delivery sent received out back last_ack sent_end
                original translated next_hop origin route exit opened first_sequence holder
                server_ack server_end),
            [
                0, 8, 16, 20, 21, 22, 24, 40, 56, 60, 64, 104, 144, 160, 184, 192, 200, 208, 212,
                216, 220, 224
            ]
        );
        assert_eq!(
            offsets!(Tuple: source destination source_port destination_port protocol family side),
            [0, 16, 32, 34, 36, 37, 38, 40]
        );
        assert_eq!(
            offsets!(Origin: ifindex generation macs link_header_len),
            [0, 4, 8, 20, 24]
        );
        assert_eq!(offsets!(FlowTable: format max_flows taken), [0, 4, 8, 16]);
    }
}

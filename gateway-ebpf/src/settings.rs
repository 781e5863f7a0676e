//! What the agent fixes when it loads the programs.

use bytemuck::{Pod, Zeroable};

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Settings {
    /// Keys the tickets, so that no sender can work out another's.
    pub secret: u64,
    pub tcp_idle_seconds: u32,
    pub udp_idle_seconds: u32,
    pub slots: u32,
    /// Source ports are 1024 and up, less these, which the node hands to its own sockets.
    pub skipped_ports_first: u16,
    pub skipped_ports_len: u16,
    /// Of the agent's liveness socket.
    pub agent_port: u16,
    /// Of `--proxy-listen`, or zero.
    pub door_port: u16,
    /// Zero while debugging, so that the full path can be tried alone.
    pub has_short_path: u16,
    pub padding: u16,
}

pub const FIRST_PORT: u32 = 1024;
pub const ALL_PORTS: u32 = 65536 - FIRST_PORT;

/// After this long with no heartbeat, an agent counts as frozen.
pub const FROZEN_AFTER_SECONDS: u64 = 10;

/// The keys of `HEARTBEAT`. An agent that hands over goes on relaying after its loop has stopped.
pub mod duty {
    pub const LOOP: u32 = 0;
    pub const RELAY: u32 = 1;
    /// It owns the node, and its programs know of every flow, since no others make any.
    pub const SOLE_OWNER: u32 = 2;
}

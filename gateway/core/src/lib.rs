//! byway's decisions. Nothing here reads a file, a clock, the network or the kernel.

pub mod access;
pub mod cluster;
pub mod codes;
pub mod endpoints;
pub mod exits;
pub mod flow_events;
pub mod names;
pub mod policy;
pub mod reconcile;

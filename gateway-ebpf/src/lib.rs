//! The types in byway's eBPF maps, defined once for the programs and the agent.
//!
//! [`flow`] is a stored format. Everything else is derived, and may change in any release.
#![no_std]

pub mod address;
pub mod control;
pub mod dns;
pub mod flow;
pub mod flow_events;
pub mod gateway;
pub mod prefilter;
pub mod reason;
pub mod relay;
pub mod routing;
pub mod settings;
pub mod tcp;

/// Raise it when the key or value of a map that agents hand on changes, and they start afresh.
pub const KEPT_LAYOUT: u32 = 1;

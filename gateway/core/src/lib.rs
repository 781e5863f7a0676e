//! byway's decisions. Nothing here reads a file, a clock, the network or the kernel.

pub mod access;
pub mod cilium;
pub mod config;
pub mod devices;
pub mod door;
pub mod exits;
pub mod explain;
pub mod flow_events;
pub mod identity;
pub mod ids;
pub mod keys;
mod marks;
pub mod matching;
mod mirror;
pub mod names;
pub mod network;
pub mod overlay;
pub mod plan;
pub mod pods;
pub mod problem;
pub mod relay;
pub mod review;
pub mod rules;
pub mod source_verification;
pub mod tables;
mod virtual_ips;
pub mod wireguard;

//! byway's decisions. Nothing here reads a file, a clock, the network or the kernel.

pub mod access;
pub mod cilium;
pub mod config;
pub mod door;
pub mod exits;
pub mod explain;
pub mod identity;
pub mod ids;
pub mod journal;
pub mod keys;
pub mod layout;
mod marks;
pub mod matching;
mod mirror;
pub mod names;
pub mod network;
pub mod overlay;
pub mod ownership;
pub mod plan;
pub mod pods;
pub mod problem;
pub mod relay;
pub mod review;
pub mod rules;
mod stand_ins;
pub mod tables;
pub mod wireguard;

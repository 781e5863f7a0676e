//! byway's decisions. Nothing here reads a file, a clock, the network or the kernel.

pub mod config;
pub mod matching;
pub mod problem;

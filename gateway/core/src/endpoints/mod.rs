//! The node's interfaces, and which pod is behind each.

pub mod cilium;
pub mod devices;
pub mod identity;
pub mod network;
pub mod overlay;
pub mod pods;
pub mod source_verification;

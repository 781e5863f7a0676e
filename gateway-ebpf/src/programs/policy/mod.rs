//! Who sent a packet, which route takes it, and whether the firewall has let it out.

pub mod cilium;
pub mod door;
pub mod hook_probe;
pub mod observe;
pub mod route;
pub mod sender;
pub mod ticket;

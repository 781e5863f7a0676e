//! Which route and exit a connection gets: compiled into the kernel's tables, and evaluated in user space.

pub mod door;
pub mod evaluate;
mod flatten;
pub mod labels;
mod mirror;
mod overlap;
pub mod patterns;
pub mod plan;
pub mod relay;
pub mod revalidate;
pub mod rules;
pub mod tables;
mod virtual_ips;

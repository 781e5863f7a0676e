//! Exits that leave from another node. [`byway_ebpf::gateway`] says how.

pub mod arrivals;
pub mod health;
pub mod neighbours;
pub mod remote;
pub mod wrapping;

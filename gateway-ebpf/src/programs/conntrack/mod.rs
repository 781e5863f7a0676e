//! Connection tracking: the flow table, and what is remembered of connections that are not flows.

pub mod address_pairs;
pub mod flow_cache;
pub mod flows;
pub mod inbound;
pub mod late_replies;
pub mod other_ports;
pub mod pass_cache;
pub mod ports;
pub mod stale_entries;
pub mod stamp;

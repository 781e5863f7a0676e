//! What byway stores, and what it shows to users and programs.

pub mod basis;
pub mod doctor;
pub mod events;
pub mod explain;
pub mod flow_log;
pub mod relay;
pub mod report;
pub mod stored;
pub mod text;
pub mod views;

/// Of the status page and the JSON views.
pub const DEFAULT_PORT: u16 = 9943;

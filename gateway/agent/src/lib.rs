//! The agent: the loop's I/O, and all that reads or serves a node's state.

pub mod admin;
pub mod bugreport;
pub mod doctor;
mod exits;
mod flow_log;
pub mod nri;
pub mod resolver;
pub mod run;
pub mod sources;
pub mod views;

//! The programs, one file for each hook, and what they share on the way in and out.

pub mod conclude;
pub mod control;
pub mod from_net;
pub mod from_pod;
pub mod prefilter;
pub mod short_path;
pub mod to_gateway;
pub mod to_net;
pub mod to_pod;

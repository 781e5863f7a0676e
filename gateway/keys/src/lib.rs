//! The Tailscale key controller.

pub mod cluster;
pub mod controller;
pub mod decisions;
pub mod tailscale_api;

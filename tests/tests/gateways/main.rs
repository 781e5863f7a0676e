//! `gateway:` exits, on three nodes with a real API server.

mod addresses;
mod carrying;
mod failover;
mod faults;
mod scene;
mod strangers;
mod tunnels;
mod views;

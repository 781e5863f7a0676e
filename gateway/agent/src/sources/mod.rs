//! Where the agent's inputs come from, other than the API server and netlink.

pub mod cloud;
pub mod cni;
pub mod file_watch;
pub mod files;
pub mod sandboxes;
pub mod secrets;
mod watch;

//! Where the agent's inputs come from, other than the API server and netlink.

pub(crate) mod cloud;
pub(crate) mod cni;
pub(crate) mod file_watch;
pub mod files;
pub(crate) mod sandboxes;
pub(crate) mod secrets;
mod watch;

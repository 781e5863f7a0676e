//! Temporary files that cannot outlive the program.

use std::path::Path;

use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

/// Not `/tmp`, which may hold the checkout, nor `/run`, which each lab replaces.
const FOLDER: &str = "/dev/shm";

/// Moves temporary files to a file system that only this process and its children see, so that
/// they vanish however it ends. Call it before any thread starts.
pub fn keep_in_memory() {
    let none = None::<&str>;
    unshare(CloneFlags::CLONE_NEWNS).expect("the lab needs root");
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).expect("private mounts");
    mount(Some("tmpfs"), FOLDER, Some("tmpfs"), MsFlags::empty(), none).expect("a tmpfs");
    tempfile::env::override_temp_dir(Path::new(FOLDER)).expect("no earlier override");
}

//! The async runtime. Each thread that needs one has its own.

use std::io;

use tokio::runtime::{Builder, Runtime};

pub fn for_one_thread() -> io::Result<Runtime> {
    Builder::new_current_thread().enable_all().build()
}

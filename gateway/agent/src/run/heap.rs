//! The allocator.

/// Gives freed memory back to the kernel. glibc would keep what a start or a large edit took.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes a plain number, and locks each arena itself.
    unsafe {
        libc::malloc_trim(0);
    }
}

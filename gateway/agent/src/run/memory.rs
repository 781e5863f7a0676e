//! Giving memory back to the kernel.

use std::{fs, ops::Range};

/// For the heap. glibc would keep what a start or a large edit took.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes a plain number, and locks each arena itself.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// Takes the program's code out of the process's working set, since most of it serves only the start.
/// It stays in the page cache until memory is short, and what is run again comes back at once.
pub fn release_code() {
    let Some(code) = own_code() else {
        return;
    };
    for advice in [libc::MADV_COLD, libc::MADV_DONTNEED] {
        // SAFETY: the range is a mapping of the program's file that is never written, so no content changes.
        unsafe { libc::madvise(code.start as *mut _, code.len(), advice) };
    }
}

fn own_code() -> Option<Range<usize>> {
    let here = (own_code as *const ()).addr();
    let range = |line: &str| {
        let (start, end) = line.split_once(" r-xp ")?.0.split_once('-')?;
        Some(usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?)
    };
    let maps = fs::read_to_string("/proc/self/maps").ok()?;
    maps.lines().filter_map(range).find(|it| it.contains(&here))
}

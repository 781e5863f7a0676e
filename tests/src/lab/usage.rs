//! What a process takes of the machine.

use std::{fs, time::Duration};

/// Resident memory that no file backs.
pub fn private_kib(process: u32) -> u64 {
    memory_kib(process, "Anonymous:")
}

/// With the program's own pages.
pub fn resident_kib(process: u32) -> u64 {
    memory_kib(process, "Rss:")
}

fn memory_kib(process: u32, kind: &str) -> u64 {
    let sums = fs::read_to_string(format!("/proc/{process}/smaps_rollup")).expect("a process");
    let line = sums.lines().find_map(|it| it.strip_prefix(kind));
    let kib = line.and_then(|it| it.split_whitespace().next()?.parse().ok());
    kib.expect(kind)
}

/// How many are sockets, and how many are not.
pub fn descriptors(process: u32) -> [usize; 2] {
    let open = fs::read_dir(format!("/proc/{process}/fd")).expect("a process");
    let targets = open.filter_map(|it| fs::read_link(it.ok()?.path()).ok());
    let (sockets, others): (Vec<_>, Vec<_>) =
        targets.partition(|it| it.to_string_lossy().starts_with("socket:"));
    [sockets.len(), others.len()]
}

/// Of the threads that it has now, with their time in the kernel.
pub fn processor_time(process: u32) -> Duration {
    let threads = fs::read_dir(format!("/proc/{process}/task")).expect("a process");
    let times = threads.filter_map(|thread| {
        let text = fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
        text.split(' ').next()?.parse::<u64>().ok()
    });
    Duration::from_nanos(times.sum())
}

//! What an idle connection costs a relay, in its process and in the kernel.

use std::collections::BTreeSet;
use std::fs;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;
use std::time::Duration;

use byway_tests::lab::usage::private_kib;
use byway_tests::proxies::Puppet;

use crate::paths::SERVER;
use crate::relays::Contender;

/// Each way before it idles, so that the buffers that a relay keeps have been touched.
const EXCHANGED: usize = 32 * 1024;
/// The agent gives back what its start has freed within five seconds, which would pass for a saving.
const UNTIL_TRIMMED: Duration = Duration::from_secs(7);
/// The kernel's objects for a socket that is being polled, by the names of their caches.
const SOCKET: [&str; 6] = [
    "TCPv6",
    "sock_inode_cache",
    "dentry",
    "filp",
    "eventpoll_epi",
    "eventpoll_pwq",
];
/// The same for an empty pipe. The last two hold its state and its 16 slots.
const PIPE: [&str; 6] = [
    "inode_cache",
    "dentry",
    "filp",
    "filp",
    "kmalloc-192",
    "kmalloc-1k",
];

pub fn measure(contenders: &[&Contender], port: u16, count: u16) -> String {
    let mut text = format!(
        "| Proxy | Relay, for each of {count} idle connections | Sockets | Pipes | Process, KiB | Kernel, KiB | Total, KiB |\n\
         |---|---|--:|--:|--:|--:|--:|\n"
    );
    thread::sleep(UNTIL_TRIMMED);
    for contender in contenders {
        let label = contender.label();
        let server = Puppet::listen(&contender.path.server, SocketAddr::new(SERVER, port));
        let path = &contender.path;
        let open = |count| {
            let open_one = |_| exchange([path.connect(port)?, server.accept()]);
            let opened = path
                .client
                .enter(|| (0..count).map(open_one).collect::<io::Result<Vec<_>>>());
            opened.unwrap_or_else(|error| panic!("{label}: {error}"))
        };
        // What a relay sets up once is not a connection's cost.
        let _first = open(1);
        let before = holdings(contender);
        let _idle = open(count);
        let after = holdings(contender);
        let [sockets, pipes, process, queued] =
            [0, 1, 2, 3].map(|it| (after[it] - before[it]) / f64::from(count));
        let kernel = sockets * kib_of(&SOCKET) + pipes * kib_of(&PIPE) + queued;
        text += &format!(
            "| {label} | {sockets:.1} | {pipes:.1} | {process:.1} | {kernel:.1} | {:.1} |\n",
            process + kernel
        );
    }
    text
}

fn exchange(ends: [TcpStream; 2]) -> io::Result<[TcpStream; 2]> {
    let mut bytes = [0; EXCHANGED];
    ends[1].set_nodelay(true)?;
    for (mut from, mut to) in [(&ends[0], &ends[1]), (&ends[1], &ends[0])] {
        from.write_all(&bytes)?;
        to.read_exact(&mut bytes)?;
    }
    Ok(ends)
}

/// Its sockets, its pipes, KiB in its process, and KiB that its sockets hold or have reserved.
fn holdings(contender: &Contender) -> [f64; 4] {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", contender.process));
    let files: BTreeSet<_> = (descriptors.expect("the relay's descriptors"))
        .filter_map(|it| Some(fs::read_link(it.ok()?.path()).ok()?.display().to_string()))
        .collect();
    let count = |kind| files.iter().filter(|it| it.starts_with(kind)).count() as f64;
    // As in `skmem:(r0,rb131072,t0,tb87040,f4096,w0,…)`. Only the relay has connections on the node.
    let sockets = contender.node.run("ss -Htnm state established");
    let queued = (sockets.split(['(', ',']))
        .filter_map(|field| field.strip_prefix(['r', 'f', 'w'])?.parse::<u32>().ok());
    [
        count("socket:"),
        count("pipe:"),
        private_kib(contender.process) as f64,
        queued.map(f64::from).sum::<f64>() / 1024.0,
    ]
}

fn kib_of(caches: &[&str]) -> f64 {
    let size = |cache: &&str| {
        let path = format!("/sys/kernel/slab/{cache}/slab_size");
        let text = fs::read_to_string(&path).unwrap_or_else(|error| panic!("{path}: {error}"));
        text.trim().parse::<f64>().expect("a size")
    };
    caches.iter().map(size).sum::<f64>() / 1024.0
}

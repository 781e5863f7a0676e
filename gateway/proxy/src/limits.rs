//! How many connections, buffered bytes and ports the relay has, and which pod a task spends them for.

use std::{fs, net::SocketAddr};

use byway_api::relay::{Cause, Failure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::shares::{Pool, Share, Shortage};

/// Bounds memory where the descriptor limit does not.
const MAX_SLOTS: u64 = 32_768;
/// For the rest of the agent: its lookups can take 600, and each pod's hooks two.
const KEPT_DESCRIPTORS: u64 = 1024;
/// For HTTP heads, and for what was read and cannot be sent yet.
const MAX_BUFFERED_BYTES: u64 = 32 << 20;
pub const TIME_WAIT_SECONDS: u64 = 60;

tokio::task_local! {
    /// The pod's generation, and the relay's memory.
    static ACCOUNT: (u32, Pool);
}

pub struct Limits {
    pub slots: Pool,
    memory: Pool,
}

impl Limits {
    pub fn new() -> Self {
        let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
        let current = maximum;
        let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
        let (slots, memory) = <(Pool, Pool)>::default();
        memory.resize(MAX_BUFFERED_BYTES);
        Self { slots, memory }
    }

    /// Room for two sockets.
    pub fn slot(&self, pod: u32) -> Result<Share, Failure> {
        let why = match self.slots.take_one(pod, most_slots) {
            Ok(slot) => return Ok(slot),
            Err(Shortage::ShareUsed) => "the pod has used up its share of the relay",
            Err(Shortage::PoolEmpty) if most_slots() == MAX_SLOTS => "the relay is full",
            Err(Shortage::PoolEmpty) => "the relay is full; raise the agent's limit on open files",
        };
        Err(Failure::new(Cause::NoSlot, why))
    }

    /// Runs `work` as a task whose buffers and ports count against `pod`.
    pub fn spawn_for(&self, pod: u32, work: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(ACCOUNT.scope((pod, self.memory.clone()), work));
    }

    /// Whether much has been freed since the last call, which the allocator would keep.
    pub fn has_freed_memory(&self) -> bool {
        const BYTES_PER_SLOT: u64 = 8 << 10;
        self.memory.take_fall() + self.slots.take_fall() * BYTES_PER_SLOT > 2 << 20
    }
}

pub fn most_slots() -> u64 {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    MAX_SLOTS.min((limit - KEPT_DESCRIPTORS.min(limit / 2)) / 2)
}

/// `None` in a task that serves no pod.
pub fn memory_share() -> Option<Share> {
    ACCOUNT
        .try_with(|(pod, memory)| memory.empty_share(*pod))
        .ok()
}

pub fn is_memory_scarce() -> bool {
    ACCOUNT.try_with(|(_, memory)| memory.in_use() > MAX_BUFFERED_BYTES / 4) == Ok(true)
}

/// One of the node's ports towards a proxy, if the task serves a pod.
pub fn port(ports: &Pool, proxy: &[SocketAddr]) -> Result<Option<Share>, Failure> {
    let taken = ACCOUNT.try_with(|(pod, _)| ports.take_one(*pod, || most_ports(proxy)));
    taken.ok().transpose().map_err(|_| {
        Failure::new(
            Cause::NoSlot,
            "the pod has used up its share of the node's ports towards the proxy",
        )
        .with_fix(Some(
            "reuse connections, or set net.ipv4.tcp_tw_reuse=1 on the node",
        ))
    })
}

/// Unlimited where TIME_WAIT does not hold them up, since the slots then bound their use.
fn most_ports(proxy: &[SocketAddr]) -> u64 {
    let sysctl = |name| -> Vec<u64> {
        let text = fs::read_to_string(format!("/proc/sys/net/ipv4/{name}")).unwrap_or_default();
        text.split_whitespace().flat_map(str::parse).collect()
    };
    let [first, last] = sysctl("ip_local_port_range")[..] else {
        return u64::MAX;
    };
    let ports = (last + 1).saturating_sub(first) * proxy.len() as u64;
    let are_reused = match sysctl("tcp_tw_reuse")[..] {
        [1] => true,
        [2] => proxy.iter().all(|it| it.ip().is_loopback()),
        _ => false,
    };
    let is_capped = sysctl("tcp_max_tw_buckets")
        .iter()
        .any(|most| *most < ports);
    if are_reused || is_capped {
        u64::MAX
    } else {
        ports
    }
}

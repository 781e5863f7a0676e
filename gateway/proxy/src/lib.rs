//! The relay: it carries pods' connections through proxy exits, on a thread of its own.
//!
//! To serve a connection: take a [`Slot`], [`Relay::open`] a stream and [`pump`] the two, or pass
//! plain HTTP through a [`Hop`]. [`Relay::record`] a failure before the client's stream is dropped.

mod accept;
mod connect;
mod credentials;
mod dialler;
pub mod door;
mod endpoint;
mod failure;
#[cfg(test)]
mod fuzz;
mod http;
mod input_check;
mod node;
mod pump;
mod slots;
mod socket;
mod socks;
mod splice;
mod stream;
mod transparent;
pub mod upstream;

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use anyhow::Result;
use byway_api::{
    relay::{Attempt, Cause, Failure, Stats},
    text::plain,
};
use byway_config::{Config, OnFailure, Proxy, Route};
use byway_io::{clock, runtime::Thread};
use tokio::{
    runtime::Handle,
    sync::{Notify, watch},
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};

pub use self::{
    accept::Acceptor,
    credentials::Credentials,
    endpoint::Endpoint,
    failure::{End, Fault},
    http::{Hop, Next, Request},
    input_check::{Input, InputCheck},
    node::Node,
    pump::pump,
    slots::Slot,
    stream::{Parsed, Stream, tune},
    transparent::admit,
};
use self::{slots::Slots, upstream::Upstream};

/// The kernel can learn of a new exit just before the relay does.
const REGISTRATION_TIME: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Relay(Arc<Shared>);

struct Shared {
    runtime: Handle,
    node: Arc<dyn Node>,
    upstreams: watch::Sender<BTreeMap<String, Arc<Upstream>>>,
    surroundings: watch::Sender<Surroundings>,
    input: watch::Sender<Input>,
    is_stopping: watch::Sender<bool>,
    slots: Slots,
    capacity: AtomicU64,
    stats: Mutex<Stats>,
    stats_due: Notify,
}

#[derive(Default, PartialEq)]
pub struct Surroundings {
    pub resolvers: Vec<SocketAddr>,
    /// For each exit, whether some route would go another way if it were down.
    fallbacks: BTreeMap<String, bool>,
}

impl Surroundings {
    pub fn has_fallback(&self, exit: &str) -> bool {
        self.fallbacks.get(exit) == Some(&true)
    }
}

/// Keeps an exit known to the relay.
pub struct Registration {
    relay: Relay,
    pub upstream: Arc<Upstream>,
}

impl Relay {
    pub fn start(node: Arc<dyn Node>) -> Result<Self> {
        slots::raise_descriptor_limit();
        Ok(Self(Arc::new(Shared {
            node,
            runtime: Thread::Relay.handle()?,
            upstreams: watch::Sender::default(),
            surroundings: watch::Sender::default(),
            input: watch::Sender::default(),
            is_stopping: watch::Sender::default(),
            slots: Slots::default(),
            capacity: AtomicU64::new(slots::capacity()),
            stats: Mutex::default(),
            stats_due: Notify::new(),
        })))
    }

    /// Runs `work` on the relay's thread.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) -> JoinHandle<()> {
        self.0.runtime.spawn(work)
    }

    /// `routes` are those in force on this node, and `resolvers` the agent's own.
    pub fn follow(&self, config: &Config, routes: &[Route], resolvers: Vec<SocketAddr>) {
        let has_choice =
            |route: &&Route| route.exits().len() > 1 || route.on_failure == OnFailure::Direct;
        let mut fallbacks: BTreeMap<_, _> =
            config.exits.keys().map(|it| (it.clone(), false)).collect();
        let with_choice = routes.iter().filter(has_choice).flat_map(Route::exits);
        fallbacks.extend(with_choice.map(|exit| (exit.clone(), true)));
        lock(&self.0.stats)
            .failures
            .retain(|exit, _| fallbacks.contains_key(exit));
        let new = Surroundings {
            resolvers,
            fallbacks,
        };
        (self.0.surroundings).send_if_modified(|old| std::mem::replace(old, new) != *old);
    }

    /// Says what the node's firewall lets in, which is part of every proxy exit's health.
    pub fn set_input(&self, new: Input) {
        (self.0.input).send_if_modified(|old| std::mem::replace(old, new) != *old);
    }

    /// `pod` is its generation.
    pub fn slot(&self, pod: u32) -> Result<Slot, Failure> {
        let slots = &self.0.slots;
        let known = self.0.capacity.load(Ordering::Relaxed);
        (slots.take(pod, known)).or_else(|_| slots.take(pod, self.read_capacity()))
    }

    /// The limit can be changed from outside, so each stats and each refusal reads it anew.
    fn read_capacity(&self) -> u64 {
        let capacity = slots::capacity();
        self.0.capacity.store(capacity, Ordering::Relaxed);
        capacity
    }

    /// A stream to `to`, through the proxy exit of this name.
    pub async fn open(&self, exit: &str, to: &Endpoint) -> Result<Stream, Failure> {
        Box::pin(self.upstream(exit).await?.open(to)).await
    }

    /// The same for plain HTTP, which needs no CONNECT.
    pub async fn hop(&self, exit: &str, to: Endpoint) -> Result<Hop, Failure> {
        Box::pin(self.upstream(exit).await?.hop(to)).await
    }

    /// Counts a failure, keeps it for `flows`, and now and then logs one.
    pub fn record(&self, attempt: Attempt, failure: Failure) {
        // An open connection can be the first to find a proxy dead.
        if failure.cause == Cause::ProxyUnreachable
            && let Some(upstream) = self.0.upstreams.borrow().get(&attempt.exit)
        {
            upstream.doubt.notify_one();
        }
        let line = lock(&self.0.stats).record(attempt, failure, clock::unix_seconds());
        if let Some(line) = line {
            tracing::warn!("{}", plain(&line));
        }
        self.ask_for_stats();
    }

    /// Counts on from what the last agent stored.
    pub fn resume(&self, stats: Stats) {
        *lock(&self.0.stats) = stats;
    }

    pub fn stats(&self) -> Stats {
        Stats {
            open: self.0.slots.in_use(),
            slots: self.read_capacity(),
            ..lock(&self.0.stats).clone()
        }
    }

    pub fn ask_for_stats(&self) {
        self.0.stats_due.notify_one();
    }

    /// Waits until the stats has a new failure, or is asked for.
    pub async fn stats_is_due(&self) {
        self.0.stats_due.notified().await;
    }

    /// Ready once the agent is stopping. Listeners should close then, and idle connections may.
    pub async fn stopping(&self) {
        let _ = self.0.is_stopping.subscribe().wait_for(|it| *it).await;
    }

    /// Waits for the slots to be given back. Connections that outlast the process are reset.
    pub async fn drain(&self, most: Duration) {
        self.0.is_stopping.send_replace(true);
        let (deadline, open) = (Instant::now() + most, || self.0.slots.in_use());
        if open() > 0 {
            tracing::info!(
                "giving {} proxied connections up to {} s to end",
                open(),
                most.as_secs()
            );
        }
        while open() > 0 && Instant::now() < deadline {
            sleep(Duration::from_millis(20)).await;
        }
        if open() > 0 {
            tracing::warn!(
                "resetting {} proxied connections; --drain gives them longer",
                open()
            );
        }
    }

    pub fn input(&self) -> watch::Receiver<Input> {
        self.0.input.subscribe()
    }

    pub fn surroundings(&self) -> watch::Receiver<Surroundings> {
        self.0.surroundings.subscribe()
    }

    async fn upstream(&self, exit: &str) -> Result<Arc<Upstream>, Failure> {
        let find = || self.0.upstreams.borrow().get(exit).cloned();
        if find().is_none() {
            let mut upstreams = self.0.upstreams.subscribe();
            let _ = timeout(
                REGISTRATION_TIME,
                upstreams.wait_for(|it| it.contains_key(exit)),
            )
            .await;
        }
        find().ok_or_else(|| Failure::unreachable("the exit is no proxy any more"))
    }

    pub fn register(&self, exit: &str, proxy: Proxy) -> Registration {
        let upstream = Arc::new(Upstream::new(proxy, self.0.node.clone()));
        (self.0.upstreams).send_modify(|all| drop(all.insert(exit.to_owned(), upstream.clone())));
        Registration {
            relay: self.clone(),
            upstream,
        }
    }
}

impl Drop for Registration {
    /// The exit's next definition may have taken its place already.
    fn drop(&mut self) {
        let upstreams = &self.relay.0.upstreams;
        upstreams.send_modify(|all| all.retain(|_, it| !Arc::ptr_eq(it, &self.upstream)));
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

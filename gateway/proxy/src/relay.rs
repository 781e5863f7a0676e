//! What all proxied connections share: the exits, the slots and the stats.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::Result;
use byway_api::{
    relay::{Attempt, Cause, Failure, Stats},
    text::plain,
};
use byway_config::{Config, OnFailure, Proxy, Route};
use byway_core::reconcile::update;
use byway_io::{clock, runtime::Thread};
use tokio::{
    net::UnixStream,
    runtime::Handle,
    sync::{self, Notify, SetOnce, watch},
    task::JoinHandle,
    time::{sleep, timeout},
};

use crate::{
    Endpoint, Input, Node, Stream,
    limits::{self, Limits},
    lock,
    upstream::Upstream,
};

/// The kernel can learn of a new exit just before the relay does.
const REGISTRATION_TIME: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct Relay(Arc<Shared>);

struct Shared {
    runtime: Handle,
    node: Arc<dyn Node>,
    upstreams: watch::Sender<BTreeMap<String, Arc<Upstream>>>,
    environment: watch::Sender<Environment>,
    input: watch::Sender<Input>,
    is_stopping: watch::Sender<bool>,
    successor: SetOnce<sync::Mutex<UnixStream>>,
    limits: Limits,
    stats: Mutex<Stats>,
    stats_due: Notify,
}

#[derive(Default, PartialEq)]
pub struct Environment {
    pub resolvers: Vec<SocketAddr>,
    /// For each exit, whether some route would go another way if it were down.
    fallbacks: BTreeMap<String, bool>,
}

impl Environment {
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
        Ok(Self(Arc::new(Shared {
            node,
            runtime: Thread::Relay.handle()?,
            upstreams: watch::Sender::default(),
            environment: watch::Sender::default(),
            input: watch::Sender::default(),
            is_stopping: watch::Sender::default(),
            successor: SetOnce::new(),
            limits: Limits::new(),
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
        let new = Environment {
            resolvers,
            fallbacks,
        };
        (self.0.environment).send_if_modified(|old| update(old, new));
    }

    /// Says what the node's firewall lets in, which is part of every proxy exit's health.
    pub fn set_input(&self, new: Input) {
        (self.0.input).send_if_modified(|old| update(old, new));
    }

    pub(crate) fn limits(&self) -> &Limits {
        &self.0.limits
    }

    pub fn has_freed_memory(&self) -> bool {
        self.0.limits.has_freed_memory()
    }

    pub(crate) fn node(&self) -> &dyn Node {
        &*self.0.node
    }

    /// A stream to `to`, through the proxy exit of this name.
    pub async fn open(&self, exit: &str, to: &Endpoint) -> Result<Stream, Failure> {
        Box::pin(self.upstream(exit).await?.open(to)).await
    }

    /// Counts a failure, keeps it for `flows`, and now and then logs one.
    pub(crate) fn record(&self, attempt: Attempt, failure: Failure) {
        // An open connection can be the first to find a proxy dead.
        if failure.cause == Cause::ProxyUnreachable
            && let Some(upstream) = self.0.upstreams.borrow().get(&attempt.exit)
        {
            upstream.recheck.notify_one();
        }
        let line = lock(&self.0.stats).record(attempt, failure, clock::unix_seconds());
        if let Some(line) = line {
            tracing::warn!("{}", plain(&line));
        }
        self.ask_for_stats();
    }

    /// Counts a refusal by the explicit proxy, and returns how many have had this reason.
    pub(crate) fn count_refusal(&self, reason: &str) -> u64 {
        let mut stats = lock(&self.0.stats);
        let count = stats.door_refusals.entry(reason.into()).or_default();
        *count += 1;
        *count
    }

    /// Counts on from what the last agent stored.
    pub fn resume(&self, stats: Stats) {
        *lock(&self.0.stats) = stats;
    }

    pub fn stats(&self) -> Stats {
        Stats {
            open: self.0.limits.slots.in_use(),
            slots: self.0.limits.slots.resize(limits::most_slots()),
            ..lock(&self.0.stats).clone()
        }
    }

    pub fn ask_for_stats(&self) {
        self.0.stats_due.notify_one();
    }

    /// Waits until the stats have a new failure, or are asked for.
    pub async fn stats_is_due(&self) {
        self.0.stats_due.notified().await;
    }

    /// Ready once the agent is stopping. Listeners should close then, and idle connections may.
    pub(crate) async fn stopping(&self) {
        let _ = self.0.is_stopping.subscribe().wait_for(|it| *it).await;
    }

    /// From now on, tunnels go to the agent at the other end.
    pub fn pass_on_to(&self, successor: UnixStream) {
        let _ = self.0.successor.set(successor.into());
    }

    /// Waits until there is one, and then for the caller's turn.
    pub(crate) async fn successor(&self) -> sync::MutexGuard<'_, UnixStream> {
        self.0.successor.wait().await.lock().await
    }

    /// Waits for the slots to be given back. Connections that outlast the process are reset.
    pub async fn drain(&self, most: Duration) {
        if let open @ 1.. = self.0.limits.slots.in_use() {
            let seconds = most.as_secs();
            tracing::info!("giving {open} proxied connections up to {seconds} s to end");
        }
        if timeout(most, self.drained()).await.is_err() {
            let open = self.0.limits.slots.in_use();
            tracing::warn!("resetting {open} proxied connections; --drain gives them longer");
        }
    }

    /// Stops taking connections, and waits for as long as any is open.
    pub async fn drained(&self) {
        self.0.is_stopping.send_replace(true);
        while self.0.limits.slots.in_use() > 0 {
            sleep(Duration::from_millis(50)).await;
        }
    }

    pub fn input(&self) -> watch::Receiver<Input> {
        self.0.input.subscribe()
    }

    pub fn environment(&self) -> watch::Receiver<Environment> {
        self.0.environment.subscribe()
    }

    pub(crate) async fn upstream(&self, exit: &str) -> Result<Arc<Upstream>, Failure> {
        let find = || self.0.upstreams.borrow().get(exit).cloned();
        if find().is_none() {
            let mut upstreams = self.0.upstreams.subscribe();
            let registered = upstreams.wait_for(|it| it.contains_key(exit));
            let _ = timeout(REGISTRATION_TIME, registered).await;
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
        // After a handover, connections that were accepted before it may have yet to dial.
        if self.relay.0.successor.initialized() {
            return;
        }
        let upstreams = &self.relay.0.upstreams;
        upstreams.send_modify(|all| all.retain(|_, it| !Arc::ptr_eq(it, &self.upstream)));
    }
}

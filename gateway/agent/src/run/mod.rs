//! The agent's loop. [`Reconciler`] decides; this gathers its events and performs its effects.

mod cleanup;
mod conntrack;
mod effects;
mod heap;
mod lookups;
mod queries;
mod relay;
mod store;

use std::{
    cell::OnceCell,
    iter,
    net::SocketAddr,
    path::{Path, PathBuf},
    pin::pin,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use byway_core::{
    endpoints::devices::Attach,
    reconcile::{Event, Now, Reconciler, Settings},
};
use byway_datapath::{Datapath, PinLock, Pins, net, recover_pins};
use byway_io::{clock, state::StateDir};
use byway_proxy::Relay;
use ipnet::IpNet;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    time::sleep,
};

pub use self::cleanup::cleanup;
use self::effects::Effects;
use crate::{
    admin::{self, Admin, Health},
    sources::{cni, file_watch},
    views::Node,
};

pub enum Input {
    Files(PathBuf),
    Cluster(byway_kube::Settings),
}

pub struct Options {
    pub input: Input,
    pub resolver: Option<SocketAddr>,
    pub cluster_domain: String,
    pub cni_results: PathBuf,
    pub admin: admin::Settings,
    pub search_domains: Vec<String>,
    pub virtual_pools: Vec<IpNet>,
    pub name_grace: Duration,
    pub drain: Duration,
    pub proxy_listen: Option<admin::Listen>,
    pub attach: Attach,
    pub uplinks: Vec<String>,
    pub tailscale_sockets: Vec<PathBuf>,
    pub datapath: byway_datapath::Options,
}

type Events = mpsc::UnboundedSender<Event>;

/// Returns on SIGTERM or SIGINT, once proxied connections have drained, and leaves the datapath running.
pub async fn run(options: Options, state: StateDir, pins: Pins) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let (relay, drain) = (OnceCell::new(), options.drain);
    tokio::select! {
        outcome = serve(options, state, pins, &relay) => return outcome,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    tracing::info!("stopping; the routes stay in force until `byway cleanup`");
    let Some(relay) = relay.get() else {
        return Ok(());
    };
    // The state directory is free by now, so the next agent need not wait for this.
    tokio::select! {
        () = relay.drain(drain) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    Ok(())
}

async fn serve(
    options: Options,
    state: StateDir,
    pins: Pins,
    relay: &OnceCell<Relay>,
) -> Result<()> {
    let health = Health::default();
    let node = Node::new(state.clone(), pins.clone());
    let mut admin = Admin::spawn(&options.admin, node, health.clone())?;
    let _ownership = wait_for(state.path(), &health, || state.try_own()).await?;
    let mut pin_lock = PinLock::new(&pins);
    wait_for(pins.root(), &health, || {
        Ok(pin_lock.try_take()?.then_some(()))
    })
    .await?;
    recover_pins(&pins).context("cannot pin what an earlier agent left")?;
    let network = net::Watcher::subscribe().context("cannot follow the node's network")?;
    let (events, mut inbox) = mpsc::unbounded_channel();
    follow_files(&options, events.clone())?;
    let mut inherited = store::begin(&options, &state, &pins)?;
    let _running = state.announce_running()?;
    let cluster = match &options.input {
        Input::Files(_) => None,
        Input::Cluster(settings) => {
            let (known, announced) = (inherited.view.clone(), state.read_or_set_aside());
            let events = events.clone();
            let deliver = move |update| drop(events.send(Event::Cluster(update)));
            Some(byway_kube::Cluster::follow(settings.clone(), known, announced, deliver).await?)
        }
    };
    let namespace = cluster.as_ref().map(|it| it.home.namespace.clone());
    admin.take_namespace(namespace.clone())?;
    let datapath = Datapath::load(&pins, pin_lock, &options.datapath)?;
    inherited.owners = datapath.inherited_owners()?;
    let max_flows = [options.datapath.max_flows, datapath.max_flows];
    let known = &inherited.health;
    let mut effects = Effects::start(&options, &state, datapath, network, cluster, known, events)?;
    let relay = relay.get_or_init(|| effects.proxies.relay.clone());
    let mut stats = pin!(relay::store_stats(relay.clone(), state.clone()));
    let settings = Settings {
        namespace,
        resolver: options.resolver,
        cluster_domain: options.cluster_domain,
        search_domains: options.search_domains,
        virtual_pools: options.virtual_pools,
        name_grace: options.name_grace,
        uplinks: options.uplinks,
        has_door: options.proxy_listen.is_some(),
        attach: effects.hooks.attach,
        max_flows,
    };
    let mut reconciler = Reconciler::new(settings, inherited, now());
    loop {
        let timeout = reconciler.poll_timeout().saturating_sub(clock::now());
        let arrived = tokio::select! {
            arrived = effects.next_events() => arrived?,
            Some(event) = inbox.recv() => vec![event],
            problems = admin.problems() => vec![Event::Serving(problems)],
            () = &mut stats => Vec::new(),
            () = sleep(timeout) => Vec::new(),
        };
        let queued = iter::from_fn(|| inbox.try_recv().ok());
        for event in arrived.into_iter().chain(queued) {
            reconciler.handle(event, now());
        }
        ensure!(
            state.is_intact(),
            "{} was removed; start the agent again",
            state.path().display()
        );
        reconciler.handle_time(now());
        while let Some(effect) = reconciler.poll_effect(now()) {
            let result = effects.perform(effect).await;
            reconciler.complete(result.map_err(|error| format!("{error:#}")), now());
        }
        health.beat(&reconciler.report().blockers);
        admin.set_api_servers(reconciler.api_servers());
    }
}

fn now() -> Now {
    Now {
        monotonic: clock::now(),
        unix_seconds: clock::unix_seconds(),
    }
}

/// During a rollout the old agent may still be running.
async fn wait_for<T>(
    directory: &Path,
    health: &Health,
    mut try_lock: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    let blocker = [format!(
        "waiting for the other agent that uses {} to stop",
        directory.display()
    )];
    let mut has_said_so = false;
    loop {
        if let Some(lock) = try_lock()? {
            return Ok(lock);
        }
        if !std::mem::replace(&mut has_said_so, true) {
            tracing::info!("{}", blocker[0]);
        }
        health.beat(&blocker);
        sleep(Duration::from_millis(50)).await;
    }
}

fn follow_files(options: &Options, events: Events) -> Result<()> {
    match &options.input {
        Input::Files(path) => file_watch::spawn(path.clone(), move |files| {
            events
                .send(Event::Files(files.sources, files.unreadable))
                .is_ok()
        }),
        Input::Cluster(_) => cni::spawn(options.cni_results.clone(), move |attachments| {
            events.send(Event::Attachments(attachments)).is_ok()
        }),
    }
}

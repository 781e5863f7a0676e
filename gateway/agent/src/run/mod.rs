//! The agent's loop. [`Reconciler`] decides; this gathers its events and performs its effects.

mod cleanup;
mod conntrack;
mod effects;
mod handover;
mod lookups;
mod memory;
mod persistence;
mod queries;
mod relay;
mod stopping;
mod store;

use std::{cell::OnceCell, iter, net::SocketAddr, path::PathBuf, pin::pin, time::Duration};

use anyhow::{Context, Result, ensure};
use byway_api::stored::Standby;
use byway_core::{
    endpoints::devices::Attach,
    reconcile::{Event, Now, Reconciler, Settings},
};
use byway_datapath::{Datapath, FlowTable, PinLock, Pins, net, recover_pins, try_loading};
use byway_io::{
    clock,
    data::DataDir,
    runtime::Thread,
    state::{Lock, StateDir},
};
use byway_kube::removal::Installation;
use byway_proxy::Relay;
use ipnet::IpNet;
use tokio::{
    sync::mpsc,
    time::{sleep, timeout},
};

pub use self::{cleanup::cleanup, handover::STANDBY_GENERATION};
use self::{
    effects::{Effects, Relaying},
    handover::{Predecessor, Successor},
    persistence::Persistence,
    relay::Proxies,
    stopping::Signals,
};
use crate::{
    admin::{self, Admin, Health},
    flow_log,
    sources::{cni, file_watch, sandboxes},
    views::Node,
};

pub enum Input {
    Files(PathBuf),
    Cluster(byway_kube::Settings),
}

impl Input {
    /// Empty with no cluster.
    fn node_name(&self) -> String {
        match self {
            Self::Cluster(settings) => settings.node_name.clone(),
            Self::Files(_) => String::new(),
        }
    }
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
    pub handover_drain: Duration,
    /// It takes over from a running agent whose own is lower.
    pub generation: u64,
    pub is_standby: bool,
    pub data: DataDir,
    pub nri_dir: Option<PathBuf>,
    pub daemonset: Option<String>,
    pub flow_log: Option<PathBuf>,
    pub proxy_listen: Option<admin::Listen>,
    pub attach: Attach,
    pub uplinks: Vec<String>,
    pub tailscale_sockets: Vec<PathBuf>,
    pub datapath: byway_datapath::Options,
}

type Events = mpsc::UnboundedSender<Event>;

/// What outlasts the loop.
#[derive(Default)]
struct Remains {
    relay: OnceCell<Relay>,
    installation: OnceCell<Installation>,
}

/// Returns on SIGTERM or SIGINT, once proxied connections have drained, and leaves the datapath running.
pub async fn run(options: Options, state: StateDir, pins: Pins) -> Result<()> {
    let (mut signals, remains) = (Signals::catch()?, Remains::default());
    let handover = tokio::select! {
        handover = serve(&options, &state, &pins, &remains) => Some(handover?),
        () = signals.next() => None,
    };
    let Some(relay) = remains.relay.get() else {
        return Ok(());
    };
    if let Some((successor, relaying)) = handover {
        stopping::retire(successor, relaying, relay, &options, &state, signals).await;
        return Ok(());
    }
    tracing::info!("stopping; the routes stay in force until `byway cleanup`");
    // The state directory is free by now, so the next agent need not wait for this.
    tokio::select! {
        () = relay.drain(options.drain) => {}
        () = signals.next() => return Ok(()),
    }
    if let Some(installation) = remains.installation.get()
        && installation.is_removed().await
    {
        tracing::info!("the DaemonSet has been deleted, so this node is cleaned");
        Thread::Sources.stop();
        cleanup(
            &StateDir::new(state.path()),
            &pins,
            &options.data,
            options.nri_dir.as_deref(),
        )
        .await?;
    }
    Ok(())
}

/// Returns when a newer agent takes over.
async fn serve(
    options: &Options,
    state: &StateDir,
    pins: &Pins,
    remains: &Remains,
) -> Result<(Successor, Relaying)> {
    // A standby runs outside the agent's container, so its events wait in the kernel for the next agent.
    let mut unstarted_log = (!options.is_standby).then(|| options.flow_log.clone());
    unstarted_log
        .iter()
        .flatten()
        .try_for_each(|path| flow_log::check(path))?;
    let mut _flow_log = None;
    let health = Health::default();
    let node = Node::new(state.clone(), pins.clone());
    let mut admin = Admin::spawn(&options.admin, node, health.clone())?;
    let (_ownership, pin_lock, mut predecessors) =
        take_ownership(options, state, pins, &health).await?;
    let mut successors = handover::successors(state, options.generation);
    recover_pins(pins).context("cannot pin what an earlier agent left")?;
    let network = net::Watcher::subscribe().context("cannot follow the node's network")?;
    let (events, mut inbox) = mpsc::unbounded_channel();
    follow_files(options, events.clone())?;
    let mut inherited = store::begin(options, state, pins)?;
    let _running = state.announce_running()?;
    let cluster = match &options.input {
        Input::Files(_) => None,
        Input::Cluster(_) if options.is_standby => {
            let events = events.clone();
            let deliver = move |update| events.send(Event::Cluster(update)).is_ok();
            sandboxes::spawn(state, &inherited.view, deliver)?;
            None
        }
        Input::Cluster(settings) => {
            let (known, announced) = (inherited.view.clone(), state.read_or_set_aside());
            let events = events.clone();
            let deliver = move |update| drop(events.send(Event::Cluster(update)));
            Some(byway_kube::Cluster::follow(settings.clone(), known, announced, deliver).await?)
        }
    };
    let namespace = match options.is_standby {
        true => options.data.read::<Standby>()?.namespace,
        false => cluster.as_ref().map(|it| it.home.namespace.clone()),
    };
    if let Some((cluster, name)) = cluster.as_ref().zip(options.daemonset.clone()) {
        remains
            .installation
            .get_or_init(|| Installation::follow(cluster.home.namespace.clone(), name));
    }
    admin.take_namespace(namespace.clone())?;
    let datapath = Datapath::load(pins, pin_lock, &options.datapath)?;
    // Linking the programs takes four times the memory that the agent runs in.
    memory::trim();
    inherited.owners = datapath.inherited_owners()?;
    let max_flows = [options.datapath.max_flows, datapath.max_flows];
    let known = &inherited.health;
    let door_listener = predecessors
        .iter_mut()
        .find_map(|it| it.door_listener.take());
    let proxies = Proxies::start(options.proxy_listen, door_listener, &datapath)?;
    let persistence = Persistence::start(options, state, namespace.clone(), events.clone());
    let mut effects = Effects::start(
        options,
        state,
        (datapath, proxies),
        network,
        cluster,
        known,
        events,
    )?;
    let relay = remains.relay.get_or_init(|| effects.proxies.relay.clone());
    let mut stats = pin!(relay::store_stats(relay.clone(), state.clone()));
    let settings = Settings {
        namespace,
        resolver: options.resolver,
        cluster_domain: options.cluster_domain.clone(),
        search_domains: options.search_domains.clone(),
        virtual_pools: options.virtual_pools.clone(),
        name_grace: options.name_grace,
        uplinks: options.uplinks.clone(),
        is_standby: options.is_standby,
        has_door: options.proxy_listen.is_some(),
        attach: effects.hooks.attach,
        max_flows,
    };
    let mut reconciler = Reconciler::new(settings, inherited, now());
    loop {
        let wait = reconciler.poll_timeout().saturating_sub(clock::now());
        let arrived = tokio::select! {
            arrived = effects.next_events() => arrived?,
            Some(event) = inbox.recv() => vec![event],
            problems = admin.problems() => vec![Event::Serving(problems)],
            Some(successor) = successors.recv() => {
                if successor.agree(effects.proxies.door_listener.as_ref()).await.is_ok() {
                    return Ok((successor, effects.step_down()?));
                }
                Vec::new()
            }
            () = &mut stats => Vec::new(),
            () = sleep(wait) => Vec::new(),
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
            persistence.follow(&effect);
            let result = effects.perform(effect).await;
            reconciler.complete(result.map_err(|error| format!("{error:#}")), now());
        }
        if let Some(path) = unstarted_log.take_if(|_| effects.datapath.is_published) {
            let node = Node::new(state.clone(), pins.clone());
            _flow_log = flow_log::start(path, node, options.admin.node_name.clone())?;
        }
        for predecessor in predecessors.extract_if(.., |_| effects.datapath.is_published) {
            predecessor.relieve(relay).await;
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

/// During a rollout the old agent is still running.
async fn take_ownership(
    options: &Options,
    state: &StateDir,
    pins: &Pins,
    health: &Health,
) -> Result<(Lock, PinLock, Vec<Predecessor>)> {
    let (mut pin_lock, mut predecessors) = (PinLock::new(pins), Vec::new());
    let (mut awaited, mut turn) = (None, 0u64);
    loop {
        let held = match state.try_own()? {
            Some(lock) if pin_lock.try_take()? => return Ok((lock, pin_lock, predecessors)),
            Some(_) => pins.root(),
            None => state.path(),
        };
        ensure!(!options.is_standby, "an agent is running");
        let blocker = [format!(
            "waiting for the other agent that uses {} to stop",
            held.display()
        )];
        if awaited.replace(held) != Some(held) {
            tracing::info!("{}", blocker[0]);
        }
        health.beat(&blocker);
        if turn == 0 {
            // An agent that cannot run here must not take the node from one that can.
            try_loading()?;
            pins.are_in_use()?
                .then(|| FlowTable::open(pins))
                .transpose()?;
        }
        if turn.is_multiple_of(20) {
            predecessors.extend(handover::request(state, options.generation).await);
        }
        turn += 1;
        sleep(Duration::from_millis(50)).await;
    }
}

/// For a DaemonSet's pod that has done its job, and must stay ready to count as done.
pub async fn report_ready(listen: admin::Listen, node: Node) -> Result<()> {
    let (health, mut signals) = (Health::default(), Signals::catch()?);
    let settings = admin::Settings {
        health_listen: Some(listen),
        ..admin::Settings::default()
    };
    let _admin = Admin::spawn(&settings, node, health.clone())?;
    loop {
        health.beat(&[]);
        if timeout(Duration::from_secs(10), signals.next())
            .await
            .is_ok()
        {
            return Ok(());
        }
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

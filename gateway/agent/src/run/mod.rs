//! The agent: one loop that takes in what changed, and brings the kernel in line.

mod cleanup;
mod cluster;
mod configuration;
mod conntrack;
mod consequences;
mod exit_health;
mod health;
mod heap;
mod identities;
mod kernel;
mod lookups;
mod naming;
mod proxying;
mod queries;
mod reconcile;
mod sharing;
mod topology;

use std::{cell::OnceCell, future, net::SocketAddr, path::PathBuf, pin::pin, time::Duration};

use anyhow::{Context, Result, ensure};
use byway_config::problem::Problem;
use byway_core::{
    endpoints::{devices::Attach, identity::Attachment},
    names::Resolution,
};
use byway_datapath::{Pins, net};
use byway_io::{
    clock,
    state::{Lock, StateDir},
};
use byway_proxy::Relay;
use ipnet::IpNet;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    time::{Instant, MissedTickBehavior, interval, sleep, sleep_until},
};

pub use self::cleanup::cleanup;
use self::{cluster::Cluster, queries::Query, reconcile::Agent};
use crate::{
    admin,
    admin::{Admin, Health},
    exits::CheckReport,
    resolver::Response,
    sources::{cni, file_watch, files::Files},
    views::Node,
};

const TICK: Duration = Duration::from_secs(1);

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

enum Event {
    Files(Files),
    Cluster(byway_core::cluster::Update),
    Resolved(String, Resolution),
    Asked(Vec<Query>),
    /// With the upstream's response, if it gave one.
    Forwarded(Box<(Query, Option<Response>)>),
    Attachments(Vec<Attachment>),
    Checked(Box<CheckReport>),
    /// What is wrong with the HTTP server.
    Serving(Vec<Problem>),
    NetworkChanged,
    /// Time to look at what sends no event: tcx hooks, expiries, and anything that failed.
    Tick,
}

type Events = mpsc::UnboundedSender<Event>;

/// Returns on SIGTERM or SIGINT, once proxied connections have drained, and leaves the datapath running.
pub async fn run(options: Options, state: StateDir, pins: Pins) -> Result<()> {
    let (mut terminate, mut interrupt) = (
        signal(SignalKind::terminate())?,
        signal(SignalKind::interrupt())?,
    );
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
    started: &OnceCell<Relay>,
) -> Result<()> {
    let health = Health::default();
    let node = Node::new(state.clone(), pins.clone());
    let mut admin = Admin::spawn(&options.admin, node, health.clone())?;
    let _ownership = take_ownership(&state, &health).await?;
    let network_changes = net::Changes::subscribe().context("cannot follow the node's network")?;
    let (events, mut inbox) = mpsc::unbounded_channel();
    follow_files(&options, events.clone())?;
    let cluster = Cluster::follow(&options.input, &state, events.clone()).await?;
    let mut agent = Agent::start(options, state.clone(), pins, cluster, events)?;
    let relay = started.get_or_init(|| agent.proxying.relay.clone());
    let mut stats = pin!(proxying::store_stats(relay.clone(), state));
    admin.take_namespace(agent.cluster.namespace())?;
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        let next_alarm = agent.next_alarm();
        let event = tokio::select! {
            misses = agent.datapath.misses.next() => Some(Event::Asked(misses?.iter().filter_map(Query::of_miss).collect())),
            Some(event) = inbox.recv() => Some(event),
            changed = network_changes.next() => Some(changed.map(|()| Event::NetworkChanged)?),
            problems = admin.problems() => Some(Event::Serving(problems)),
            () = &mut stats => None,
            _ = ticks.tick() => Some(Event::Tick),
            () = alarm(next_alarm) => None,
        };
        for event in event
            .into_iter()
            .chain(std::iter::from_fn(|| inbox.try_recv().ok()))
        {
            agent.take_in(event);
        }
        ensure!(
            agent.state.is_intact(),
            "{} was removed; start the agent again",
            agent.state.path().display()
        );
        agent.reconcile().await;
        health.beat(&agent.report.blockers);
        admin.set_api_servers(&agent.cluster.view.api_endpoints);
        agent.cluster.set_ready(agent.report.blockers.is_empty());
    }
}

/// During a rollout the old agent may still be running.
async fn take_ownership(state: &StateDir, health: &Health) -> Result<Lock> {
    let blocker = [format!(
        "waiting for the other agent that uses {} to stop",
        state.path().display()
    )];
    let mut has_said_so = false;
    loop {
        if let Some(lock) = state.try_own()? {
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
            events.send(Event::Files(files)).is_ok()
        }),
        Input::Cluster(_) => cni::spawn(options.cni_results.clone(), move |attachments| {
            events.send(Event::Attachments(attachments)).is_ok()
        }),
    }
}

async fn alarm(at: Option<Duration>) {
    match at {
        Some(at) => sleep_until(Instant::now() + at.saturating_sub(clock::now())).await,
        None => future::pending().await,
    }
}

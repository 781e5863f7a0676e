//! One pass from what is known to what the kernel holds.

use std::{collections::BTreeSet, mem::take, time::Duration};

use anyhow::Result;
use byway_api::{
    report::{Report, Setup},
    stored::NodeChanges,
};
use byway_config::{ids::id_of, problem::Problem};
use byway_core::{
    exits::Exits,
    policy::{plan::Plan, tables::Tables},
};
use byway_datapath::{Datapath, Hooks, Pins, net::Netlink};
use byway_io::{
    clock,
    state::{Lock, StateDir},
};
use byway_proxy::Relay;
use ipnet::IpNet;

use super::{
    Event, Events, Options,
    cluster::{Change, Cluster},
    configuration::Configuration,
    conntrack::StaleEntries,
    exit_health::ExitHealth,
    heap,
    identities::PodIdentities,
    lookups::Lookups,
    naming::Naming,
    proxying::Proxying,
    queries::Queries,
    sharing::Sharing,
    topology::Topology,
};
use crate::sources::secrets::Secrets;

const TICKS_PER_SWEEP: u64 = 5;
const TICKS_PER_LEASE_REVIEW: u64 = 600;

/// The steps that are due. One that fails stays due, and is tried again.
#[derive(Default)]
pub(super) struct Due {
    pub network: bool,
    devices: bool,
    pub plan: bool,
    counters: bool,
    pub tables: bool,
    pub hooks: bool,
    pub routing: bool,
    pub review: bool,
    /// A packet that was in flight during a review may have made a flow by the old tables.
    pub second_revalidation: bool,
    chores: bool,
    trim: bool,
    pub report: bool,
}

pub struct Agent {
    pub(super) options: Options,
    pub(super) state: StateDir,
    pub(super) configuration: Configuration,
    pub(super) cluster: Cluster,
    pub(super) naming: Naming,
    pub(super) proxying: Proxying,
    pub(super) sharing: Sharing,
    pub(super) queries: Queries,
    /// Of the last plan.
    pub(super) never_captured: BTreeSet<IpNet>,
    pub(super) topology: Topology,
    pub(super) stale_entries: StaleEntries,
    pub(super) identities: PodIdentities,
    pub(super) plan: Plan,
    pub(super) exits: Exits,
    pub(super) exit_health: ExitHealth,
    pub(super) datapath: Datapath,
    pub(super) hooks: Hooks,
    pub(super) report: Report,
    /// Ahead of `report` while that cannot be written, so that no line is logged at each try.
    pub(super) logged: Report,
    pub(super) serving_problems: Vec<Problem>,
    /// Those that take a pass over every destination. Kept while only time passes.
    pub(super) destination_problems: Option<Vec<Problem>>,
    /// Whether this agent's programs have taken the place of any that were there.
    pub(super) is_in_force: bool,
    pub(super) failure: Option<String>,
    pub(super) revision: u64,
    has_new_text: bool,
    pins: Pins,
    pub(super) netlink: Netlink,
    pub(super) lookups: Lookups,
    pub(super) tables: Tables,
    pub(super) due: Due,
    ticks: u64,
    _running: Option<Lock>,
}

impl Agent {
    pub(super) fn start(
        options: Options,
        state: StateDir,
        pins: Pins,
        cluster: Cluster,
        events: Events,
    ) -> Result<Self> {
        let revision = state.read_or_set_aside::<Report>().revision;
        let report = Report {
            blockers: vec!["the agent is starting".to_owned()],
            revision,
            last_sync_at: cluster.last_sync(),
            ..Report::default()
        };
        state.write(&report)?;
        state.write(&Setup {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            uplinks: options.uplinks.clone(),
            virtual_pools: options.virtual_pools.clone(),
        })?;
        let running = state.announce_running()?;
        let datapath = Datapath::load(&pins, &options.datapath)?;
        let relay = Relay::start(std::sync::Arc::new(crate::exits::proxy::Sockets(
            datapath.own_sockets.clone(),
        )))?;
        state.read_or_set_aside::<NodeChanges>();
        state.update(|changes: &mut NodeChanges| changes.pin_dir = Some(pins.root().to_owned()))?;
        let mut lookups = Lookups::new(
            options.resolver,
            datapath.own_sockets.clone(),
            events.clone(),
        );
        lookups.cluster_dns = cluster.view.cluster_dns;
        let topology = Topology::resume(&pins, &datapath.flows)?;
        Ok(Self {
            configuration: Configuration::resume(&state, &cluster.view),
            naming: Naming::resume(&options, &state),
            exit_health: ExitHealth::start(
                &options,
                &state,
                cluster.home(),
                datapath.own_sockets.clone(),
                Secrets::spawn(cluster.namespace())?,
                relay.clone(),
                events.clone(),
            )?,
            queries: Queries::new(datapath.agent_port, events),
            sharing: Sharing::start(options.proxy_listen, &relay, &datapath)?,
            proxying: Proxying::new(&pins, relay)?,
            never_captured: BTreeSet::new(),
            stale_entries: StaleEntries::resume(&topology.owners),
            topology,
            identities: PodIdentities::resume(&state),
            plan: Plan::default(),
            exits: Exits::default(),
            hooks: Hooks::new(&pins, options.attach)?,
            lookups,
            cluster,
            netlink: Netlink::connect()?,
            tables: Tables::default(),
            due: Due {
                network: true,
                report: true,
                ..Due::default()
            },
            serving_problems: Vec::new(),
            destination_problems: None,
            is_in_force: false,
            failure: None,
            has_new_text: false,
            ticks: 0,
            _running: running,
            options,
            state,
            pins,
            datapath,
            logged: report.clone(),
            report,
            revision,
        })
    }

    pub(super) fn take_in(&mut self, event: Event) {
        if !matches!(event, Event::Tick) {
            self.destination_problems = None;
        }
        self.due.report |= !matches!(
            event,
            Event::Tick
                | Event::Resolved(..)
                | Event::Asked(_)
                | Event::Forwarded(_)
                | Event::Checked(_)
        );
        match event {
            Event::Files(files) => self.configuration.take_files(files),
            Event::Cluster(update) => match self.cluster.take(update) {
                Change::ConfigMaps => self.configuration.take_configmaps(&self.cluster.view),
                Change::Services => self.configuration.take_services(&self.cluster.view),
                Change::Node | Change::Addresses => {
                    self.lookups.cluster_dns = self.cluster.view.cluster_dns;
                    self.due.plan = true;
                }
                Change::Pods => self.due.tables = true,
                Change::OnlyTheReport => {}
            },
            Event::Resolved(key, resolution) => {
                self.take_resolution(&key, resolution, clock::now())
            }
            Event::Asked(queries) => queries
                .into_iter()
                .for_each(|query| self.queries.take_in(query, &self.topology)),
            Event::Forwarded(forwarded) => self.take_forwarded(forwarded.0, forwarded.1),
            Event::Attachments(attachments) => {
                self.identities.attachments = attachments;
                self.topology.poll_now();
                self.due.hooks = true;
                self.due.tables = true;
            }
            Event::Checked(statement) => {
                self.due.tables |= self.exit_health.hear(*statement);
                self.due.plan |= self.exit_health.known.hosts() != self.naming.scope.exit_hosts;
            }
            Event::Serving(problems) => self.serving_problems = problems,
            Event::NetworkChanged => self.due.network = true,
            Event::Tick => {
                self.ticks += 1;
                self.identities.tick();
                self.due.tables |= self.read_security_identities();
                self.proxying.relay.ask_for_stats();
                self.due.chores = true;
                self.due.routing |= self.ticks.is_multiple_of(TICKS_PER_SWEEP)
                    && self.shares_range_with_tailscale();
                self.due.tables |= self.exit_health.known.lapse(clock::now());
                self.due.review |= take(&mut self.due.second_revalidation);
                self.due.hooks |= self.hooks.tick(&self.datapath.programs);
            }
        }
    }

    pub(super) fn next_alarm(&self) -> Option<Duration> {
        let is_working = self.configuration.is_loaded() && self.failure.is_none();
        self.naming
            .names
            .next_due()
            .into_iter()
            .chain(self.topology.next_poll())
            .min()
            .filter(|_| is_working)
    }

    pub(super) async fn reconcile(&mut self) {
        let failure = self
            .converge()
            .await
            .err()
            .map(|error| format!("{error:#}"));
        if self.configuration.is_loaded() {
            self.configuration.lint();
            self.cluster.announce(&self.configuration);
        }
        if failure.is_some() || self.failure.is_some() {
            self.destination_problems = None;
        }
        self.due.report |= failure != self.failure;
        self.failure = failure;
        if self.due.report {
            self.due.report = self.publish_report().is_err();
        }
    }

    async fn converge(&mut self) -> Result<()> {
        let now = clock::now();
        self.follow_configuration(now);
        if !self.configuration.is_loaded() {
            return Ok(());
        }
        self.follow_network(now).await?;
        // An earlier agent's tables may know routes, addresses and pods that this one has yet to learn.
        let has_more_to_learn = || {
            self.unsettled_name().is_some()
                || self.cluster.is_unknown()
                || self.configuration.has_lost_every_route()
        };
        if !self.is_in_force && has_more_to_learn() && self.pins.are_in_use()? {
            self.start_due_lookups(now);
            return Ok(());
        }
        self.admit_queries(now);
        if self.due.plan {
            self.compile(now);
            self.due.trim = true;
        }
        if self.due.counters {
            let routes = self
                .configuration
                .routes
                .iter()
                .map(|route| id_of(&route.id));
            self.datapath.count_routes(&routes.collect())?;
            self.due.counters = false;
        }
        if self.due.tables {
            let (owners, flows) = (&self.topology.owners, &self.datapath.flows);
            self.stale_entries.delete(owners, &self.plan, flows).await;
        }
        self.write_tables(now)?;
        if !self.is_in_force {
            self.write_answers()?;
            self.datapath.beat(now)?;
            self.datapath.take_over_flows()?;
        }
        self.ensure_hooks(now).await?;
        // Not while hooks go on: a DNS pod that got our query before its hook would have its own
        // answered by us, and cache that.
        self.start_due_lookups(now);
        self.revalidate_flows()?;
        self.adjust_routing().await?;
        self.do_chores(now)?;
        self.store()?;
        // A pod must not hear of an address that the node cannot route yet.
        if !self.due.routing {
            self.answer(now)?;
            // Only here: while a step fails, the kernel does better by its own answers.
            self.datapath.beat(now)?;
        }
        if self.has_new_text && self.unsettled_name().is_none() {
            (self.has_new_text, self.due.report) = (false, true);
            self.revision += 1;
        }
        Ok(())
    }

    pub(super) fn unsettled_name(&self) -> Option<String> {
        self.naming.names.unsettled(&self.configuration.routes)
    }

    fn follow_configuration(&mut self, now: Duration) {
        let has_changed = self.configuration.load(self.cluster.view.node.as_ref());
        if !self.configuration.is_loaded() {
            return;
        }
        if has_changed {
            let Configuration {
                routes, outgoing, ..
            } = &self.configuration;
            self.naming.names.track(routes.iter().chain(outgoing), now);
            self.naming.outdate_all();
            self.exit_health.follow(&self.configuration.config.exits);
            self.has_new_text = true;
            (self.due.devices, self.due.counters, self.due.plan) = (true, true, true);
        }
        if self.has_new_text && self.unsettled_name().is_none() {
            self.configuration.outgoing.clear();
            self.naming.names.track(&self.configuration.routes, now);
            self.naming.outdate_all();
            (self.due.plan, self.naming.needs_storing) = (true, true);
        }
    }

    async fn follow_network(&mut self, now: Duration) -> Result<()> {
        if self.due.network {
            self.topology.network = self.netlink.network().await?;
            (self.due.network, self.due.devices) = (false, true);
        }
        if self.due.devices {
            self.provide_relay().await?;
        }
        let has_new_roles = take(&mut self.due.devices);
        if has_new_roles {
            let protected = take(&mut self.topology.devices.protected);
            self.topology
                .assign_roles(&self.configuration.config, &self.options.uplinks);
            (self.lookups).follow_node(&self.topology.network, &self.configuration.routes);
            self.due.plan |= protected != self.topology.devices.protected;
            (self.due.tables, self.due.hooks, self.due.routing) = (true, true, true);
        }
        if has_new_roles || self.topology.next_poll().is_some_and(|at| at <= now) {
            let attachments = &self.identities.attachments;
            self.due.tables |= (self.topology)
                .verify_addresses(&self.netlink, attachments, now)
                .await;
        }
        Ok(())
    }

    fn do_chores(&mut self, now: Duration) -> Result<()> {
        if !take(&mut self.due.chores) {
            return Ok(());
        }
        self.datapath.write(self.tables.tidy(now))?;
        self.check_relay_input();
        if self.ticks.is_multiple_of(TICKS_PER_SWEEP) {
            self.datapath.flows.sweep(&self.datapath.control)?;
            if take(&mut self.due.trim) {
                heap::trim();
            }
            // Some problems are such only once they have lasted.
            self.due.report = true;
        }
        self.expire_names(now, self.ticks.is_multiple_of(TICKS_PER_LEASE_REVIEW))
    }

    fn store(&mut self) -> Result<()> {
        self.configuration.store(&self.state)?;
        self.identities.store(&self.state)?;
        self.cluster.store(&self.state)?;
        self.exit_health.store(&self.state)?;
        self.sharing.store(&self.state)?;
        self.naming.store(&self.state)
    }
}

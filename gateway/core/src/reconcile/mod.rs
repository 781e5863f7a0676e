//! The agent's loop, as a state machine with no I/O.
//!
//! [`Reconciler::handle`] takes in an event, and marks the steps that it makes due. The agent then
//! calls [`Reconciler::poll_effect`] until that gives nothing, performs each effect, and hands its
//! result to [`Reconciler::complete`]. `schedule.rs` has the steps.

mod cluster;
pub mod codes;
mod configuration;
mod degradation;
mod effect;
mod endpoints;
mod gateways;
mod name_status;
mod naming;
mod planning;
mod queries;
mod resolvers;
mod routing;
mod schedule;
mod status;
mod tables;

use std::{
    mem::{replace, take},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use byway_config::{LastGood, ids::id_of};
use ipnet::IpNet;

use self::{
    cluster::Cluster,
    configuration::Configuration,
    endpoints::Endpoints,
    naming::Naming,
    planning::Planning,
    routing::Routing,
    schedule::{
        Schedule,
        Step::{self, *},
    },
    status::Status,
};
pub use self::{
    effect::{
        Document, Effect, Event, FallbackPrefixes, Heard, Lane, Lookup, Now, Output, Query, Usage,
        View,
    },
    status::{Bounds, Interface, Report},
};
use crate::{
    cluster::{ClusterView, Contact},
    endpoints::{
        devices::{Attach, HookState},
        identity::Identities,
        source_verification::Owners,
    },
    exits::{Exits, Health},
    names::{NameStore, Remains},
    policy::{revalidate::Revalidation, tables::Tables},
};

/// How often the loop looks at what sends no event: tcx hooks, expiries, and steps that failed.
const TICK: Duration = Duration::from_secs(1);
const TICKS_PER_SWEEP: u64 = 5;

const AFTER_NEW_OWNERS: &[Step] = &[ReadCilium, DeleteConntrack, Judge];

#[derive(Clone, Default)]
pub struct Settings {
    /// The agent's, if it runs in a cluster.
    pub namespace: Option<String>,
    pub resolver: Option<SocketAddr>,
    pub cluster_domain: String,
    pub search_domains: Vec<String>,
    pub virtual_pools: Vec<IpNet>,
    pub name_grace: Duration,
    pub uplinks: Vec<String>,
    pub has_door: bool,
    /// It stands in for an agent that is not running, and has no API server.
    pub is_standby: bool,
    pub attach: Attach,
    /// As asked for, and as the flow table has it.
    pub max_flows: [u32; 2],
}

/// What an earlier agent left, in the state directory and in the kernel.
#[derive(Default)]
pub struct Inherited {
    pub has_datapath: bool,
    /// The routes are from before a boot, so no connection is older than they are.
    pub has_rebooted: bool,
    pub owners: Owners,
    pub last_good: LastGood,
    pub view: ClusterView,
    pub contact: Contact,
    pub names: NameStore,
    pub remains: Remains,
    pub identities: Identities,
    pub health: Health,
    pub revision: u64,
}

pub struct Reconciler {
    settings: Settings,
    schedule: Schedule,
    /// The step whose effect is being performed.
    running: Option<Step>,
    next_tick: Duration,
    ticks: u64,
    configuration: Configuration,
    cluster: Cluster,
    endpoints: Endpoints,
    naming: Naming,
    health: Health,
    exits: Exits,
    routing: Routing,
    planning: Planning,
    kernel: Kernel,
    status: Status,
}

/// What the kernel holds, or is about to.
#[derive(Default)]
struct Kernel {
    has_earlier_datapath: bool,
    /// Until the agent is ready, it may not know every pod and address that is routed.
    may_have_early_connections: bool,
    tables: Tables,
    /// `None` until this agent's programs are attached.
    hooks: Option<HookState>,
    /// A packet that was in flight during a revalidation may have made a flow by the old tables.
    needs_second_revalidation: bool,
}

impl Reconciler {
    pub fn new(settings: Settings, inherited: Inherited, now: Now) -> Self {
        let mut schedule = Schedule::default();
        schedule.mark(&[
            Load,
            ReadResolvers,
            ReadNetwork,
            AssignRoles,
            CatchUp,
            TakeOver,
            Hook,
            Publish,
            Revalidate,
            Heartbeat,
            StoreBounds,
            Report,
        ]);
        schedule.mark_if(inherited.has_rebooted, &[EndEarlyConnections]);
        Self {
            schedule,
            running: None,
            next_tick: Duration::ZERO,
            ticks: 0,
            configuration: Configuration::resume(inherited.last_good, &inherited.view),
            cluster: Cluster::resume(
                inherited.view,
                inherited.contact,
                settings.namespace.is_some(),
            ),
            endpoints: Endpoints::resume(inherited.owners, inherited.identities),
            naming: Naming::resume(&settings, inherited.names, inherited.remains, now.monotonic),
            health: inherited.health.resume(now.monotonic),
            exits: Exits::default(),
            routing: Routing::default(),
            planning: Planning::default(),
            kernel: Kernel {
                has_earlier_datapath: inherited.has_datapath,
                may_have_early_connections: inherited.has_rebooted,
                ..Kernel::default()
            },
            status: Status::resume(inherited.revision),
            settings,
        }
    }

    pub fn handle(&mut self, event: Event, now: Now) {
        let schedule = &mut self.schedule;
        let is_frequent = matches!(
            event,
            Event::Asked(_) | Event::Resolved(..) | Event::Checked(_)
        );
        if !is_frequent {
            self.status.destination_problems = None;
            schedule.mark(&[Report]);
        }
        match event {
            Event::Files(sources, unreadable) => {
                self.configuration.take_files(sources, unreadable);
                schedule.mark(&[Load]);
            }
            Event::Cluster(update) => {
                schedule.mark(self.cluster.take(update, &mut self.configuration, now))
            }
            Event::Attachments(attachments) => {
                self.endpoints.take_attachments(attachments);
                schedule.mark(&[ReadAddresses, Judge, Hook]);
            }
            Event::Asked(query) => {
                self.naming.arrived.push(query);
                schedule.mark(&[AdmitQueries]);
            }
            Event::Resolved(key, resolution) => {
                let has_changed = self.naming.take_resolution(&key, resolution, now.monotonic);
                schedule.mark_if(has_changed && self.naming.names.is_target(&key), &[Compile]);
                schedule.mark_if(has_changed, &[UpdateNames]);
                schedule.mark(&[AdmitQueries]);
                self.naming.has_new_deadlines = true;
            }
            Event::Checked(report) => {
                let has_changed =
                    self.health
                        .hear(&report.exit, &report.about, report.check, report.result);
                schedule.mark_if(has_changed, &[Judge]);
                schedule.mark_if(
                    has_changed && report.about.gateway().is_some(),
                    &[ProvideGateways, AssignRoles],
                );
                let has_other_hosts = self.health.hosts() != self.naming.scope.exit_hosts;
                schedule.mark_if(has_other_hosts, &[Compile]);
                schedule.mark(&[StoreHealth]);
            }
            Event::Serving(problems) => self.status.serving_problems = problems,
            Event::Persistence(problems) => self.status.persistence_problems = problems,
            Event::NetworkChanged => schedule.mark(&[ReadNetwork]),
        }
    }

    /// When to call [`poll_effect`](Self::poll_effect) again, if no event comes first.
    pub fn poll_timeout(&self) -> Duration {
        let timers = self.timers().into_iter();
        let waiting = timers.filter_map(|(step, at)| at.filter(|_| !self.schedule.is_due(step)));
        waiting.fold(self.next_tick, Duration::min)
    }

    fn timers(&self) -> [(Step, Option<Duration>); 2] {
        [
            (StartLookups, self.naming.names.next_due()),
            (ReadAddresses, self.endpoints.next_poll()),
        ]
    }

    /// Call it before each pass, after the events.
    pub fn handle_time(&mut self, now: Now) {
        for (step, at) in self.timers() {
            let is_overdue = at.is_some_and(|at| at <= now.monotonic);
            self.schedule
                .mark_if(is_overdue && !self.schedule.is_due(step), &[step]);
        }
        if now.monotonic < self.next_tick {
            return;
        }
        let schedule = &mut self.schedule;
        (self.next_tick, self.ticks) = (now.monotonic + TICK, self.ticks + 1);
        self.endpoints.tick(now.unix_seconds);
        schedule.retry_failed();
        schedule.mark(&[
            ReadResolvers,
            ReadCilium,
            RestorePins,
            CheckHooks,
            TidyRules,
            CheckRelayInput,
            ExpireNames,
            Heartbeat,
        ]);
        schedule.mark_if(self.health.lapse(now.monotonic), &[Judge]);
        let revalidates = take(&mut self.kernel.needs_second_revalidation);
        schedule.mark_if(revalidates, &[Revalidate]);
        schedule.mark_if(take(&mut self.naming.has_new_deadlines), &[UpdateNames]);
        schedule.mark_if(self.status.destination_problems.is_none(), &[Report]);
        if self.ticks.is_multiple_of(TICKS_PER_SWEEP) {
            // Some problems are such only once they have lasted, and nothing announces a firewall's changes.
            schedule.mark(&[Sweep, Report]);
            schedule.mark_if(self.routing.shares_range_with_tailscale, &[ReadFirewall]);
        }
    }

    /// The next effect. Its result must be given to [`complete`](Self::complete) before the next call.
    pub fn poll_effect(&mut self, now: Now) -> Option<Effect> {
        loop {
            let mut schedule = take(&mut self.schedule);
            let step = schedule.next(|step| self.is_ready_for(step));
            self.schedule = schedule;
            if let Some(effect) = self.begin(step?, now) {
                self.running = step;
                return Some(effect);
            }
            self.schedule.succeed(step?);
        }
    }

    fn is_ready_for(&self, step: Step) -> bool {
        let unsettled = || self.naming.names.unsettled();
        match step {
            Load => self.configuration.has_text(),
            Settle => unsettled().is_none(),
            AssignRoles => !self.endpoints.network.links.is_empty(),
            CatchUp if self.kernel.has_earlier_datapath => {
                unsettled().is_none()
                    && !self.cluster.is_unknown()
                    && !self.configuration.has_lost_every_route()
            }
            _ => true,
        }
    }

    fn begin(&mut self, step: Step, now: Now) -> Option<Effect> {
        let Self {
            settings,
            schedule,
            configuration,
            cluster,
            endpoints,
            naming,
            routing,
            planning,
            kernel,
            ..
        } = self;
        let (time, network) = (now.monotonic, Arc::clone(&endpoints.network));
        let (config, routes) = (&configuration.config, &configuration.routes);
        let has_proxies = config.exits.values().any(|it| it.proxy().is_some());
        Some(match step {
            Load => {
                let before = configuration.routes_by_name();
                if configuration.load(cluster.view.node.as_ref()) {
                    naming.follow_edit(&before, configuration, time);
                    planning.is_current = false;
                    self.health.follow(&configuration.config.exits);
                    schedule.mark(&[
                        Settle,
                        WatchExits,
                        WatchNamespaces,
                        ProvideRelay,
                        ProvideGateways,
                        AssignRoles,
                        Compile,
                        CountRoutes,
                        ReadCilium,
                        StartLookups,
                        StoreConfiguration,
                        Announce,
                    ]);
                }
                return None;
            }
            Settle => {
                configuration.settle();
                planning.is_current = false;
                naming.track(configuration, time);
                return None;
            }
            WatchExits => Effect::WatchExits(config.exits.clone()),
            WatchNamespaces
                if routes
                    .iter()
                    .any(|it| !it.from.namespace_selector.is_empty()) =>
            {
                Effect::WatchNamespaces
            }
            WatchNamespaces => {
                cluster.view.forget_unfollowed_labels();
                return None;
            }
            ReadResolvers => Effect::ReadResolvers,
            ReadNetwork => Effect::ReadNetwork,
            ProvideRelay => has_proxies.then_some(Effect::ProvideRelay(network))?,
            AssignRoles => {
                schedule.mark_if(
                    endpoints.assign_roles(config, &settings.uplinks, &self.health),
                    &[Compile],
                );
                naming.resolvers.follow_node(&network, routes);
                return None;
            }
            ReadAddresses => {
                schedule.mark_if(endpoints.update_owners(), AFTER_NEW_OWNERS);
                Effect::ReadAddresses(endpoints.interfaces_to_ask(time)?)
            }
            CatchUp => return None,
            AdmitQueries => {
                let lookups = naming.admit_queries(
                    configuration,
                    &cluster.view,
                    &endpoints.identities,
                    &self.exits,
                    time,
                );
                let has_granted =
                    naming.grant_to_ready(configuration, &planning.never_captured, time);
                schedule.mark_if(
                    has_granted || naming.names.has_new_addresses(),
                    &[UpdateNames],
                );
                Effect::LookUp(Some(lookups).filter(|it| !it.is_empty())?)
            }
            Compile => self.compile(time),
            UpdateNames => Effect::InformOfNames(self.update_plan(false)),
            CountRoutes => Effect::CountRoutes(routes.iter().map(|it| id_of(&it.id)).collect()),
            WatchClusterDns => (endpoints.has_cilium() && planning.answers_names)
                .then_some(Effect::WatchClusterDns)?,
            ReadCilium => {
                let is_needed = configuration.tells_pods_apart;
                let pods = endpoints.owners.iter().filter(|_| is_needed);
                Effect::ReadCilium(pods.map(|(address, _)| address).collect())
            }
            DeleteConntrack => {
                Effect::DeleteConntrack(endpoints.released_addresses()?, planning.plan.clone())
            }
            Judge => Effect::InformDoor(Box::new(self.judge(now)?)),
            WriteTables => self.write_tables(time),
            TakeOver => Effect::TakeOver(naming.answer_writes(
                configuration,
                &self.exits,
                &mut kernel.tables,
            )),
            RestorePins => Effect::RestorePins,
            CheckHooks => Effect::CheckHooks,
            Hook => Effect::Hook {
                roles: endpoints.devices.roles.clone(),
                recorded: endpoints.recorded_interfaces(),
                network,
            },
            Publish => Effect::Publish,
            StartLookups => {
                let lookups = naming.due_lookups(configuration, &cluster.view, time);
                Effect::LookUp(Some(lookups).filter(|it| !it.is_empty())?)
            }
            Revalidate => Effect::Revalidate(self.revalidation()),
            EndEarlyConnections => Effect::EndEarlyConnections(self.revalidation()),
            ProvideGateways => gateways::provide(self)?,
            RetireGateways => gateways::retire(self)?,
            InformGateways => gateways::inform(self)?,
            RetireRelay if has_proxies => return None,
            RetireRelay => routing.retire_relay(network)?,
            NameTailscale => routing::name_tailscale(&network)?,
            ReadFirewall => {
                schedule.mark(&[LoosenRpFilter, RouteFallback, RemoveFallback]);
                routing.read_firewall(&network, &planning.never_captured)?
            }
            LoosenRpFilter => routing.loosen_rp_filter(network, &endpoints.devices, &planning.plan),
            RouteFallback => {
                routing.route_fallback(network, &planning.plan, kernel.hooks.as_ref()?)?
            }
            RemoveFallback => routing.remove_fallback(network, &planning.plan)?,
            TidyRules => Effect::Write(kernel.tables.tidy(time)),
            CheckRelayInput => {
                let families = has_proxies.then(|| endpoints.families());
                Effect::CheckRelayInput(network, families.unwrap_or_default())
            }
            Sweep => Effect::Sweep,
            ExpireNames => Effect::ReadUsage(naming.begin_review(time)?),
            StoreNames => Effect::Store(Document::Names(
                Some(naming.unstored(schedule.is_failing(StoreNames)))
                    .filter(|it| !it.is_empty())?,
            )),
            WriteAnswers => {
                naming.reply_to_ready(configuration, &self.exits);
                Effect::Write(naming.answer_writes(configuration, &self.exits, &mut kernel.tables))
            }
            Respond => {
                Effect::Respond(Some(take(&mut naming.replies)).filter(|it| !it.is_empty())?)
            }
            Heartbeat => Effect::Heartbeat,
            StoreConfiguration => Effect::Store(configuration.document()),
            StoreIdentities => Effect::Store(Document::Identities(endpoints.identities.clone())),
            StoreCluster => Effect::Store(cluster.document()),
            StoreHealth => Effect::Store(Document::Health(self.health.clone())),
            StoreBounds => Effect::Store(Document::Bounds(self.status.bounds.clone())),
            CountRevision => {
                self.status.revision += 1;
                return None;
            }
            Announce => {
                schedule.mark(&[Report]);
                configuration.lint();
                Effect::Announce(cluster.verdicts(configuration)?)
            }
            Report => {
                let report = status::renew(self, now)?;
                self.schedule.mark(&[StoreReport]);
                let knows_all =
                    report.blockers.is_empty() && take(&mut self.kernel.may_have_early_connections);
                self.schedule.mark_if(knows_all, &[EndEarlyConnections]);
                Effect::Report(report)
            }
            StoreReport => Effect::Store(Document::Report(self.status.report.clone())),
        })
    }

    /// Takes the result of the last effect. A step that failed stays due.
    pub fn complete(&mut self, result: Result<Output, String>, now: Now) {
        let Some(step) = self.running.take() else {
            return;
        };
        let (schedule, endpoints) = (&mut self.schedule, &mut self.endpoints);
        let routing = &mut self.routing;
        let output = match result {
            Ok(output) => output,
            Err(why) => {
                // The identities that were read may be other pods' by now.
                let had_identities =
                    step == ReadCilium && !take(&mut endpoints.security_identities).is_empty();
                schedule.mark_if(had_identities, &[Judge]);
                if step == RouteFallback {
                    routing.forget_fallback();
                }
                return schedule.fail(step, why);
            }
        };
        let was_failing = schedule.is_failing(step);
        schedule.succeed(step);
        match (step, output) {
            (_, Output::Resolvers(servers)) => schedule.mark_if(
                update(&mut self.naming.resolvers.of_node, servers),
                &[Compile],
            ),
            (_, Output::Network(network)) => endpoints.network = Arc::new(network),
            (_, Output::NetworkChanged) => schedule.mark(&[ReadNetwork, step]),
            (_, Output::Relay(port)) => {
                schedule.mark_if(update(&mut routing.relay_port, Some(port)), &[Judge])
            }
            (_, Output::BlockedFamilies(families)) => {
                schedule.mark_if(update(&mut routing.blocked_families, families), &[Judge]);
            }
            (_, Output::Addresses(shown)) => {
                schedule.mark_if(endpoints.take_shown(shown, now.monotonic), AFTER_NEW_OWNERS);
            }
            (_, Output::SecurityIdentities(found)) => {
                schedule.mark_if(update(&mut endpoints.security_identities, found), &[Judge]);
            }
            (_, Output::Hooks(hooks)) => {
                let has_changed = update(&mut self.kernel.hooks, Some(hooks));
                schedule.mark_if(has_changed, &[Judge, RouteFallback]);
            }
            (_, Output::Usage(usage)) => {
                self.naming
                    .expire(&self.configuration, &self.planning.plan, usage);
                schedule.mark(&[UpdateNames]);
            }
            (StoreNames, Output::Done) => {
                schedule.mark_if(self.naming.note_stored(was_failing), &[StoreNames])
            }
            (CheckHooks, Output::Answer(needs_repair)) => schedule.mark_if(needs_repair, &[Hook]),
            (_, Output::Answer(has_chain)) => routing.has_tailscale_firewall = has_chain,
            (DeleteConntrack, Output::Done) => endpoints.released.clear(),
            (_, Output::Done) => {}
        }
    }

    fn revalidation(&self) -> Revalidation {
        let (plan, network) = (self.planning.plan.clone(), self.endpoints.network.clone());
        Revalidation::new(plan, self.exits.clone(), network, self.endpoints.sources())
    }

    /// The uplink by which pods' packets may leave without passing the node's stack.
    fn bypass(&self) -> Option<&str> {
        let node = self.cluster.view.node.as_ref();
        let mode = node.and_then(|node| node.ovn_gateway_mode.as_deref());
        self.endpoints.bypass(mode, &self.settings.uplinks)
    }

    pub fn report(&self) -> &status::Report {
        &self.status.report
    }

    pub fn api_servers(&self) -> &[IpAddr] {
        &self.cluster.view.discovery.api_endpoints
    }
}

/// Returns whether `new` differs from what it replaces.
pub fn update<T: PartialEq>(old: &mut T, new: T) -> bool {
    replace(old, new) != *old
}

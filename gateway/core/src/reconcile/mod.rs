//! The agent's loop, as a state machine with no I/O.
//!
//! [`Reconciler::handle`] takes in an event, and marks the steps that it makes due. The agent then
//! calls [`Reconciler::poll_effect`] until that gives nothing, performs each effect, and hands its
//! result to [`Reconciler::complete`]. `schedule.rs` has the steps.

mod cluster;
pub mod codes;
mod configuration;
mod effect;
mod endpoints;
mod naming;
mod resolvers;
mod routing;
mod schedule;
mod status;

use std::{
    collections::BTreeSet,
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
    routing::Routing,
    schedule::{
        Schedule,
        Step::{self, *},
    },
    status::Status,
};
pub use self::{
    effect::{Document, Effect, Event, FallbackPrefixes, Lane, Lookup, Now, Output, Query, View},
    status::{Bounds, Interface, Report},
};
use crate::{
    cluster::{ClusterView, Contact},
    endpoints::{
        cilium,
        devices::{Attach, HookState},
        identity::Identities,
        source_verification::Owners,
    },
    exits::{Environment, Exits, Health},
    names::{Leases, Names},
    policy::{
        door::{Policy, Rules},
        plan::{Inputs, Plan},
        relay::Directory,
        revalidate::Revalidation,
        tables::{Tables, Wanted},
    },
};

/// How often the loop looks at what sends no event: tcx hooks, expiries, and steps that failed.
const TICK: Duration = Duration::from_secs(1);
const TICKS_PER_SWEEP: u64 = 5;
const TICKS_PER_LEASE_REVIEW: u64 = 600;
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
    pub attach: Attach,
    /// As asked for, and as the flow table has it.
    pub max_flows: [u32; 2],
}

/// What an earlier agent left, in the state directory and in the kernel.
#[derive(Default)]
pub struct Inherited {
    pub has_datapath: bool,
    pub owners: Owners,
    pub last_good: LastGood,
    pub view: ClusterView,
    pub contact: Contact,
    pub names: Names,
    pub leases: Leases,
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
    kernel: Kernel,
    status: Status,
}

/// What the kernel holds, or is about to.
#[derive(Default)]
struct Kernel {
    has_earlier_datapath: bool,
    plan: Arc<Plan>,
    /// Of that plan.
    never_captured: BTreeSet<IpNet>,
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
            naming: Naming::resume(&settings, inherited.names, inherited.leases, now.monotonic),
            health: inherited.health.resume(now.monotonic),
            exits: Exits::default(),
            routing: Routing::default(),
            kernel: Kernel {
                has_earlier_datapath: inherited.has_datapath,
                ..Kernel::default()
            },
            status: Status::resume(inherited.revision),
            settings,
        }
    }

    pub fn handle(&mut self, event: Event, now: Now) {
        let schedule = &mut self.schedule;
        self.status.destination_problems = None;
        let is_frequent = matches!(
            event,
            Event::Asked(_) | Event::Resolved(..) | Event::Checked(_)
        );
        schedule.mark_if(!is_frequent, &[Report]);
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
                schedule.mark_if(has_changed, &[Compile, StoreNames]);
                schedule.mark(&[AdmitQueries]);
            }
            Event::Checked(report) => {
                let has_changed =
                    self.health
                        .hear(&report.exit, &report.about, report.check, report.result);
                schedule.mark_if(has_changed, &[Judge]);
                let has_other_hosts = self.health.hosts() != self.naming.scope.exit_hosts;
                schedule.mark_if(has_other_hosts, &[Compile]);
                schedule.mark(&[StoreHealth]);
            }
            Event::Serving(problems) => self.status.serving_problems = problems,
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
            CheckHooks,
            TidyRules,
            CheckRelayInput,
            ExpireNames,
            Heartbeat,
        ]);
        schedule.mark_if(self.health.lapse(now.monotonic), &[Judge]);
        let revalidates = take(&mut self.kernel.needs_second_revalidation);
        schedule.mark_if(revalidates, &[Revalidate]);
        schedule.mark_if(take(&mut self.naming.has_new_deadlines), &[StoreNames]);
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
        let unsettled = || self.naming.names.unsettled(&self.configuration.routes);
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
            kernel,
            ..
        } = self;
        let (time, network) = (now.monotonic, Arc::clone(&endpoints.network));
        let (config, routes) = (&configuration.config, &configuration.routes);
        let has_proxies = config.exits.values().any(|it| it.proxy().is_some());
        Some(match step {
            Load => {
                if configuration.load(cluster.view.node.as_ref()) {
                    naming.track(configuration, time);
                    self.health.follow(&configuration.config.exits);
                    schedule.mark(&[
                        Settle,
                        WatchExits,
                        ProvideRelay,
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
                configuration.outgoing.clear();
                naming.track(configuration, time);
                return None;
            }
            WatchExits => Effect::WatchExits(config.exits.clone()),
            ReadResolvers => Effect::ReadResolvers,
            ReadNetwork => Effect::ReadNetwork,
            ProvideRelay => has_proxies.then_some(Effect::ProvideRelay(network))?,
            AssignRoles => {
                schedule.mark_if(
                    endpoints.assign_roles(config, &settings.uplinks),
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
                let lookups =
                    naming.admit_queries(configuration, &cluster.view, &endpoints.identities, time);
                let has_granted =
                    naming.grant_to_ready(configuration, &kernel.never_captured, time);
                schedule.mark_if(has_granted, &[Compile, StoreNames]);
                Effect::LookUp(Some(lookups).filter(|it| !it.is_empty())?)
            }
            Compile => self.compile(time),
            CountRoutes => Effect::CountRoutes(routes.iter().map(|it| id_of(&it.id)).collect()),
            ReadCilium => {
                let is_needed = routes.iter().any(|it| it.from.tells_pods_apart());
                let pods = endpoints.owners.iter().filter(|_| is_needed);
                Effect::ReadCilium(pods.map(|(address, _)| address).collect())
            }
            DeleteConntrack => {
                Effect::DeleteConntrack(endpoints.released_addresses()?, kernel.plan.clone())
            }
            Judge => Effect::InformDoor(Box::new(self.judge(now)?)),
            WriteTables => self.write_tables(time),
            TakeOver => Effect::TakeOver(naming.answer_writes(
                configuration,
                &self.exits,
                &mut kernel.tables,
            )),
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
            Revalidate => Effect::Revalidate(Revalidation::new(
                kernel.plan.clone(),
                self.exits.clone(),
                endpoints.sources(),
            )),
            RetireRelay if has_proxies => return None,
            RetireRelay => routing.retire_relay(network)?,
            NameTailscale => routing::name_tailscale(&network)?,
            ReadFirewall => {
                schedule.mark(&[LoosenRpFilter, RouteFallback, RemoveFallback]);
                routing.read_firewall(&network, &kernel.never_captured)?
            }
            LoosenRpFilter => routing.loosen_rp_filter(network, &endpoints.devices, &kernel.plan),
            RouteFallback => {
                routing.route_fallback(network, &kernel.plan, kernel.hooks.as_ref()?)?
            }
            RemoveFallback => routing.remove_fallback(network, &kernel.plan)?,
            TidyRules => Effect::Write(kernel.tables.tidy(time)),
            CheckRelayInput => Effect::CheckRelayInput(network, endpoints.families()),
            Sweep => Effect::Sweep,
            ExpireNames => {
                let reviews_leases =
                    self.ticks.is_multiple_of(TICKS_PER_LEASE_REVIEW) && naming.has_leases();
                (reviews_leases || naming.names.has_overdue(time)).then_some(Effect::ListDialled)?
            }
            StoreNames => {
                Effect::Store(Document::Names(naming.names.clone(), naming.leases.clone()))
            }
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
                return schedule.fail(step, why);
            }
        };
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
            (_, Output::Dialled(dialled)) => {
                self.naming
                    .expire(&self.configuration.routes, &dialled, now.monotonic);
                schedule.mark(&[Compile, StoreNames]);
            }
            (CheckHooks, Output::Answer(needs_repair)) => schedule.mark_if(needs_repair, &[Hook]),
            (_, Output::Answer(has_chain)) => routing.has_tailscale_firewall = has_chain,
            (DeleteConntrack, Output::Done) => endpoints.released.clear(),
            (_, Output::Done) => {}
        }
    }

    fn compile(&mut self, now: Duration) -> Effect {
        let (configuration, view) = (&self.configuration, &self.cluster.view);
        let (naming, kernel) = (&mut self.naming, &mut self.kernel);
        let mut protected = self.endpoints.devices.protected.clone();
        protected.extend(view.protected());
        let mut cluster = configuration.config.cluster.clone();
        cluster.extend(view.ranges());
        kernel.never_captured = protected.iter().chain(&cluster).copied().collect();
        naming.update_scope(view, &self.endpoints.network, self.health.hosts());
        let has_changed = naming.prepare(&configuration.routes, &kernel.never_captured, now);
        self.schedule.mark_if(has_changed, &[StoreNames]);
        kernel.plan = Arc::new(Plan::compile(&Inputs {
            routes: &configuration.routes,
            outgoing: &configuration.outgoing,
            routed: &naming.names.routed(),
            current: &naming.names.current(),
            leases: &naming.leases,
            scope: &naming.scope,
            cluster: &cluster,
            protected: &protected,
        }));
        let routes = configuration.outgoing.iter().chain(&*configuration.routes);
        Effect::InformRelay {
            directory: Directory::new(routes, &naming.leases),
            config: configuration.config.clone(),
            routes: configuration.routes.clone(),
            resolvers: naming.resolvers.own(view),
            names: self.settings.has_door.then(|| naming.known_names()),
        }
    }

    /// Gives what the explicit proxy must know, if there is one.
    fn judge(&mut self, now: Now) -> Option<Policy> {
        let (configuration, kernel) = (&self.configuration, &self.kernel);
        let (naming, endpoints) = (&mut self.naming, &mut self.endpoints);
        // Before the first attach nothing reads these tables, and exits get their hooks first.
        let hooks = kernel.hooks.as_ref();
        let is_hooked = |ifindex| hooks.is_none_or(|it| it.complete.contains(&ifindex));
        let around = Environment {
            network: &endpoints.network,
            is_hooked: &is_hooked,
            relay_port: self.routing.relay_port,
            now: now.monotonic,
        };
        let mut exits = Exits::judge(&configuration.config, &mut self.health, &around);
        self.routing.withhold_blocked_families(&mut exits);
        if !exits.up.keys().eq(self.exits.up.keys()) {
            // Answers hold only the families that an exit forwards.
            naming.outdate_all();
        }
        naming.resolvers.follow_exits(configuration, &exits);
        self.exits = exits;
        endpoints.identify(self.cluster.pods(), now.unix_seconds);

        let view = &self.cluster.view;
        let bounds = Bounds {
            never_captured: kernel.never_captured.iter().copied().collect(),
            scope: naming.scope.clone(),
            node_labels: view.node.clone().unwrap_or_default().labels,
            resolvers: naming.resolvers.own(view),
            cluster_dns: naming.resolvers.of_cluster(view).servers,
            failed_over: naming.resolvers.failed_over.clone(),
            namespace: self.settings.namespace.clone(),
        };
        let has_changed = update(&mut self.status.bounds, bounds);
        self.schedule.mark_if(has_changed, &[StoreBounds]);
        let (bounds, sources) = (&self.status.bounds, endpoints.sources().into_iter());
        self.settings.has_door.then(|| Policy {
            rules: Rules {
                routes: configuration.routes.to_vec(),
                exits: configuration.config.exits.clone(),
                usable: self.exits.clone(),
                scope: bounds.scope.clone(),
                never_captured: bounds.never_captured.clone(),
            },
            senders: sources.map(|it| (it.generation, it.sender)).collect(),
            resolvers: bounds.resolvers.clone(),
            failed_over: bounds.failed_over.clone(),
        })
    }

    fn write_tables(&mut self, now: Duration) -> Effect {
        let is_bypassed = self.bypass().is_some();
        let (configuration, endpoints) = (&self.configuration, &self.endpoints);
        let kernel = &mut self.kernel;
        let mut sources = endpoints.sources();
        let (identities, routes) = (&endpoints.security_identities, &configuration.routes);
        sources.extend(cilium::proxy_sources(&sources, identities, routes));
        // Until its first pass over the hooks, an agent cannot know what the last one left out.
        let lacks_egress_hooks = match &kernel.hooks {
            Some(hooks) => !hooks.ingress_only.is_empty(),
            None => self.settings.attach == Attach::Tc,
        };
        let wanted = Wanted {
            plan: &kernel.plan,
            sources: &sources,
            exits: &self.exits,
            uplinks: &endpoints.uplinks(&configuration.config, self.naming.has_leases()),
            node: &endpoints.node(is_bypassed, lacks_egress_hooks),
            masquerade_addresses: &endpoints.masquerade_addresses(),
        };
        let writes = kernel.tables.advance(&wanted, now);
        if kernel.hooks.is_none() || writes.iter().any(|write| write.may_end_flows()) {
            kernel.needs_second_revalidation = true;
            self.schedule.mark(&[Revalidate]);
        }
        self.status.destination_problems = None;
        Effect::Write(writes)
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

    pub fn generation_of(&self, pod: IpAddr) -> Option<u32> {
        Some(self.endpoints.owners.of(pod)?.generation)
    }

    /// Where the agent can serve DNS over TCP to a pod. Only the pod's egress hook can make those
    /// segments come from its resolver.
    pub fn tcp_address_for(&self, pod: IpAddr, ifindex: u32) -> Option<IpAddr> {
        let has_hook = !self.kernel.hooks.as_ref()?.ingress_only.contains(&ifindex);
        self.endpoints.address_for(pod).filter(|_| has_hook)
    }
}

/// Returns whether `new` differs from what it replaces.
pub fn update<T: PartialEq>(old: &mut T, new: T) -> bool {
    replace(old, new) != *old
}

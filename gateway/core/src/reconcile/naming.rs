//! Names in the loop: from queries and lookups to the kernel's answers.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::{replace, take},
    net::IpAddr,
    time::Duration,
};

use byway_config::{
    Destination, Host, Route, Server,
    matching::{any_holds, reserved, split_key},
};
use byway_ebpf::dns::PLAIN_VIEW;
use ipnet::IpNet;

use super::{
    Heard, Lane, Lookup, Query, Settings, Usage,
    configuration::Configuration,
    queries::{Course, course},
    resolvers::Resolvers,
    update,
};
use crate::{
    cluster::ClusterView,
    endpoints::{identity::Identities, network::Network},
    exits::Exits,
    names::{
        Changes, Demand, Directory, Holder, Leases, MAX_LEARNED, NameStore, Names, Record, Remains,
        Reply, Resolution, Scope, Told, key_of, own_reverse_zones,
    },
    policy::{
        door::{ChangedName, NameUpdate},
        plan::Plan,
        tables::{Tables, Write},
    },
};

const RECORDS_PER_RETRY: usize = 256;

#[derive(Default)]
pub struct Changed {
    pub names: Changes,
    pub leases: BTreeSet<IpAddr>,
}

#[derive(Default)]
pub struct Naming {
    pub names: Names,
    pub leases: Leases,
    pub scope: Scope,
    pub resolvers: Resolvers,
    /// The names whose answers in the kernel may be out of date; `None` for all.
    stale: Option<BTreeSet<String>>,
    /// Only deadlines have moved, so storing can wait for the next tick.
    pub has_new_deadlines: bool,
    unplanned: Changed,
    unstored: Changed,
    has_informed_proxies: bool,
    /// The last agent's, until the routes are known.
    remains: Remains,

    /// When the last look for overdue names began.
    reviewed_at: Duration,
    /// When an open flow to each of the names' addresses was last seen.
    last_dialled: BTreeMap<IpAddr, Duration>,
    /// How many queries found no virtual IP free.
    pub virtual_ip_refusals: u64,
    /// The last of those: its name, and when it came.
    pub last_refusal: Option<(String, Duration)>,
    pub arrived: Vec<Query>,
    /// By the key of the name whose lookup they wait for, with their views.
    waiting: BTreeMap<String, Vec<(Query, u64)>>,
    /// All is known for these, and may not be in the kernel yet.
    ready: Vec<(Query, u64)>,
    pub replies: Vec<(u64, Reply)>,
}

impl Naming {
    pub fn resume(settings: &Settings, store: NameStore, remains: Remains, now: Duration) -> Self {
        let NameStore { names, leases } = store;
        let mut names = names.resume(settings.name_grace);
        names.renew_after_absence(now);
        Self {
            remains,
            names,
            leases: leases.resume(&settings.virtual_pools),
            scope: Scope {
                cluster_domain: settings.cluster_domain.clone(),
                search_domains: settings.search_domains.clone(),
                ..Scope::default()
            },
            resolvers: Resolvers {
                chosen: settings.resolver,
                ..Resolvers::default()
            },
            ..Self::default()
        }
    }

    pub fn has_leases(&self) -> bool {
        self.leases.iter().next().is_some()
    }

    pub fn track(&mut self, configuration: &Configuration, now: Duration) {
        self.names.track(&configuration.index(&self.scope), now);
        self.outdate_all();
    }

    /// After a load. `before` are the routes by name of the one before it.
    pub fn follow_edit(&mut self, before: &[Route], configuration: &Configuration, now: Duration) {
        // If the state directory is lost, the kernel's routes are most likely those of today.
        let remains = take(&mut self.remains);
        if !(remains.answers.is_empty() && remains.addresses.is_empty()) {
            let routes = Vec::from_iter(configuration.routes.iter().chain(before).cloned());
            self.names.recover(remains, &routes, &mut self.leases, now);
        }
        self.names
            .keep_real_addresses(before, &configuration.routes, &self.scope, now);
        self.track(configuration, now);
    }

    fn collect_changes(&mut self) {
        for (key, addresses) in self.names.take_changes() {
            self.unstored
                .names
                .entry(key.clone())
                .or_default()
                .extend(&addresses);
            self.unplanned
                .names
                .entry(key)
                .or_default()
                .extend(addresses);
        }
        for (address, is_new) in self.leases.take_changes() {
            self.unstored.leases.insert(address);
            self.unplanned.leases.extend(is_new.then_some(address));
        }
    }

    pub fn take_unplanned(&mut self) -> Changed {
        self.collect_changes();
        take(&mut self.unplanned)
    }

    /// They stay unstored until [`note_stored`](Self::note_stored). While storing fails, a few will do to try it.
    pub fn unstored(&mut self, is_failing: bool) -> Vec<Record> {
        self.collect_changes();
        if self.unstored.names.len() > 2 * MAX_LEARNED {
            // Names that come and go have no quota. The next agent merely remembers too many.
            self.unstored
                .names
                .retain(|key, _| self.names.get(key).is_some());
        }
        let leases = self
            .unstored
            .leases
            .iter()
            .map(|it| self.leases.record(*it));
        let records = leases.chain(self.names.records(&self.unstored.names));
        records
            .take(if is_failing {
                RECORDS_PER_RETRY
            } else {
                usize::MAX
            })
            .collect()
    }

    /// Returns whether any are left.
    pub fn note_stored(&mut self, was_failing: bool) -> bool {
        let Changed { names, leases } = &mut self.unstored;
        for _ in 0..if was_failing {
            RECORDS_PER_RETRY
        } else {
            names.len() + leases.len()
        } {
            if leases.pop_first().is_none() {
                names.pop_first();
            }
        }
        !names.is_empty() || !leases.is_empty()
    }

    pub fn directory<'a>(
        &'a self,
        configuration: &'a Configuration,
        exits: &'a Exits,
    ) -> Directory<'a> {
        Directory {
            index: configuration.index(&self.scope),
            names: &self.names,
            leases: &self.leases,
            exits,
        }
    }

    pub fn outdate_all(&mut self) {
        self.stale = None;
    }

    fn outdate(&mut self, name: &str) {
        if let Some(stale) = &mut self.stale {
            stale.insert(name.to_owned());
        }
    }

    /// Returns whether the name's addresses, or what must be reported of it, changed.
    pub fn take_resolution(&mut self, key: &str, resolution: Resolution, now: Duration) -> bool {
        let resolution = resolution.map(|outcome| self.leases.refuse_echo(outcome?));
        let has_changed = self.names.record(key, resolution, now);
        self.outdate(split_key(key).0);
        // Any name's `to` may be this one.
        if has_changed && self.names.is_target(key) {
            self.outdate_all();
        }
        self.ready
            .extend(self.waiting.remove(key).into_iter().flatten());
        has_changed
    }

    pub fn due_lookups(
        &mut self,
        configuration: &Configuration,
        cluster: &ClusterView,
        now: Duration,
    ) -> Vec<Lookup> {
        let due = self.names.take_due(now);
        if due.is_empty() {
            return Vec::new();
        }
        let index = configuration.index(&self.scope);
        let lookup = |key: String| {
            let lane = if !self.names.is_only_teams(&key) {
                Lane::Administrator
            } else if index.serves_administrator(&key) {
                Lane::Shared
            } else {
                Lane::Teams
            };
            let upstream = self.resolvers.of_name(
                &key,
                self.names.is_behind_exit(&key, now),
                &configuration.config,
                cluster,
            );
            Lookup::Resolve(key, lane, upstream)
        };
        due.into_iter().map(lookup).collect()
    }

    /// Gives the lookups that the new queries need.
    pub fn admit_queries(
        &mut self,
        configuration: &Configuration,
        cluster: &ClusterView,
        identities: &Identities,
        exits: &Exits,
        now: Duration,
    ) -> Vec<Lookup> {
        let mut lookups = Vec::new();
        if self.arrived.is_empty() {
            return lookups;
        }
        let index = configuration.index(&self.scope);
        for mut query in take(&mut self.arrived) {
            let (view, viewer) = match course(&mut query, &index, identities, exits) {
                Course::Answer(view, viewer) => (view, viewer),
                Course::Tunnel(route) => {
                    let upstream = Resolvers::of_default_route(route, &configuration.config, exits);
                    lookups.push(Lookup::Forward(query.id, upstream));
                    continue;
                }
                Course::Unrouted => {
                    lookups.push(Lookup::Unrouted(
                        query.id,
                        self.resolvers.of_cluster(cluster),
                    ));
                    continue;
                }
                Course::Settled(reply) => {
                    self.replies.push((query.id, reply));
                    continue;
                }
            };
            let name = &query.name;
            let key = key_of(viewer, name);
            let is_behind_exit = self.names.is_behind_exit(&key, now);
            let upstream = || {
                self.resolvers
                    .of_name(&key, is_behind_exit, &configuration.config, cluster)
            };
            if !query.wants_addresses {
                lookups.push(Lookup::Forward(query.id, upstream()));
                continue;
            }
            let must_exist = viewer.is_none_or(|route| index.must_exist(route, name));
            let needs_address =
                viewer.is_some_and(|route| route.is_virtual() && !route.leaves_names_to_proxy());
            let needs_lookup = must_exist || needs_address;
            let demand = self.names.demand(&key, query.asker, needs_lookup, now);
            // Where a proxy can do without the address, a silent resolver delays only the first query.
            let is_in_a_hurry = !must_exist
                && viewer.is_some_and(Route::lets_proxy_resolve)
                && !self.leases.of(name).is_empty();
            if matches!(demand, Demand::Lookup | Demand::Refresh) {
                let lane = Lane::Asker(query.asker);
                lookups.push(Lookup::Resolve(key.clone(), lane, upstream()));
            }
            self.has_new_deadlines = true;
            // A policy by name has seen these addresses, and the agent's own lookup may bring others.
            let may_be_heard = viewer.is_none_or(Route::may_leave_answer_to_server);
            let mut heard = query
                .heard
                .take()
                .filter(|_| may_be_heard)
                .unwrap_or_default();
            heard
                .addresses
                .retain(|it| self.leases.name_at(*it).is_none());
            self.names.note_told(&key, &mut heard.addresses, now);
            query.heard = Some(heard).filter(|it| !it.addresses.is_empty());
            match demand {
                Demand::Lookup | Demand::Running if !is_in_a_hurry && query.heard.is_none() => {
                    self.waiting.entry(key).or_default().push((query, view))
                }
                _ => self.ready.push((query, view)),
            }
        }
        lookups
    }

    /// Gives the ready queries their virtual IPs, and returns whether any is new.
    pub fn grant_to_ready(
        &mut self,
        configuration: &Configuration,
        never_captured: &BTreeSet<IpNet>,
        now: Duration,
    ) -> bool {
        if self.ready.is_empty() {
            return false;
        }
        let index = configuration.index(&self.scope);
        let mut has_granted = false;
        for (Query { name, asker, .. }, view) in &self.ready {
            let viewer = index.viewer(name, *view).flatten();
            // A pod that is not identified yet gets real addresses, and may turn out to be the team's.
            if *view == PLAIN_VIEW
                && index
                    .viewers(name)
                    .iter()
                    .any(|it| it.is_virtual() && it.team.is_some())
            {
                self.names.keep_as_real(name, *asker, now);
            }
            let Some(route) = viewer.filter(|route| route.is_virtual()) else {
                continue;
            };
            let has_address =
                |name: &str| Some(!self.names.get(&route.key_of(name))?.current.is_empty());
            let has_target = match route.to_server() {
                Some(Server::Name(target)) if !route.lets_proxy_resolve() => {
                    has_address(target) == Some(true)
                }
                _ => true,
            };
            if has_target
                && has_address(name).is_some_and(|has| has || !index.must_exist(route, name))
            {
                let (holder, is_unfit) = (holder_of(route, *asker), unfit(never_captured));
                has_granted |= self.leases.grant(name, holder, now, is_unfit);
                if !self.leases.has_every_family(name) {
                    self.virtual_ip_refusals += 1;
                    self.last_refusal = Some((name.clone(), now));
                }
            }
        }
        has_granted
    }

    /// Returns whether it changed.
    pub fn update_scope(
        &mut self,
        configuration: &Configuration,
        cluster: &ClusterView,
        ranges: &[IpNet],
        network: &Network,
        exit_hosts: BTreeSet<String>,
    ) -> bool {
        let is_local = |address: IpAddr| address.is_loopback() || network.has_address(address);
        let servers = self.resolvers.own(cluster);
        let of_kubelets = cluster.discovery.control_plane.keys();
        let is_taken_from_node = |name: &&String| {
            let mut routes = configuration
                .routes
                .iter()
                .filter(|it| it.from.host != Host::No);
            routes.any(|route| route.matches.iter().any(|it| it.covers(name)))
        };
        let certified = cluster
            .discovery
            .certified_names
            .iter()
            .filter(is_taken_from_node);
        let exits = configuration.config.exits.iter();
        let scope = Scope {
            resolvers: exits
                .filter_map(|(name, it)| Some((name.clone(), it.resolver?)))
                .collect(),
            answers_host: !servers.iter().any(|server| is_local(server.ip())),
            vital: cluster
                .api_names
                .iter()
                .chain(of_kubelets)
                .chain(certified)
                .cloned()
                .collect(),
            exit_hosts,
            own_reverse_zones: own_reverse_zones(ranges),
            ..self.scope.clone()
        };
        let has_changed = update(&mut self.scope, scope);
        if has_changed {
            self.outdate_all();
        }
        has_changed
    }

    /// What the plan needs of names beyond their addresses.
    pub fn prepare(&mut self, routes: &[Route], never_captured: &BTreeSet<IpNet>, now: Duration) {
        self.names.follow_targets(routes, now);
        for route in routes.iter().filter(|route| route.is_virtual()) {
            for name in route.matches.iter().filter_map(Destination::exact_name) {
                let (holder, is_unfit) = (holder_of(route, 0), unfit(never_captured));
                if self.leases.grant(name, holder, now, is_unfit) {
                    self.outdate(name);
                }
            }
        }
    }

    /// The first has everything.
    pub fn update_for_proxies(&mut self, changed: &Changed, has_door: bool) -> NameUpdate {
        let all;
        let changed = if replace(&mut self.has_informed_proxies, true) {
            changed
        } else {
            all = Changed {
                names: if has_door {
                    self.names.routed()
                } else {
                    Changes::new()
                },
                leases: self.leases.iter().map(|(address, _)| address).collect(),
            };
            &all
        };
        let name = |(key, touched): (&String, &BTreeSet<IpAddr>)| {
            let entry = self.names.get(key);
            ChangedName {
                key: key.clone(),
                addresses: touched
                    .iter()
                    .map(|at| (*at, entry.is_some_and(|it| it.has(*at))))
                    .collect(),
                fresh: entry
                    .filter(|it| it.is_kept_fresh())
                    .map(|it| it.current.clone()),
            }
        };
        let lease = |address: &IpAddr| (*address, self.leases.name_at(*address).map(str::to_owned));
        NameUpdate {
            names: changed
                .names
                .iter()
                .filter(|_| has_door)
                .map(name)
                .collect(),
            virtual_ips: changed.leases.iter().map(lease).collect(),
        }
    }

    pub fn reply_to_ready(&mut self, configuration: &Configuration, exits: &Exits) {
        if self.ready.is_empty() {
            return;
        }
        let ready = take(&mut self.ready);
        let directory = self.directory(configuration, exits);
        let reply = |(query, view): (Query, u64)| {
            let viewer = directory.index.viewer(&query.name, view);
            let reply = viewer.map_or(Reply::Failure, |viewer| match query.heard {
                Some(Heard { addresses, ttl, .. })
                    if viewer.is_none_or(Route::may_leave_answer_to_server) =>
                {
                    directory.reply_as_heard(
                        viewer,
                        Told {
                            addresses,
                            ttl,
                            ..Told::default()
                        },
                    )
                }
                _ => directory.reply(viewer, &query.name),
            });
            (query.id, reply, key_of(viewer.flatten(), &query.name))
        };
        for (id, reply, key) in Vec::from_iter(ready.into_iter().map(reply)) {
            self.outdate(split_key(&key).0);
            if !matches!(&reply, Reply::Addresses(told) if !(told.targets.is_empty() && told.addresses.is_empty()))
            {
                self.names.forget_if_empty(&key);
            }
            self.replies.push((id, reply));
        }
    }

    pub fn answer_writes(
        &mut self,
        configuration: &Configuration,
        exits: &Exits,
        tables: &mut Tables,
    ) -> Vec<Write> {
        let stale = self.stale.replace(BTreeSet::new()).unwrap_or_else(|| {
            let known = self.names.iter().map(|it| split_key(it.0).0.to_owned());
            known.chain(tables.answered_names().cloned()).collect()
        });
        if stale.is_empty() {
            return Vec::new();
        }
        let directory = self.directory(configuration, exits);
        stale
            .iter()
            .flat_map(|name| tables.answer(name, &directory.answers(name)))
            .collect()
    }

    /// If a review is due, gives the addresses whose last use it needs.
    pub fn begin_review(&mut self, now: Duration) -> Option<BTreeSet<IpAddr>> {
        if now < self.reviewed_at + self.names.review_interval() {
            return None;
        }
        self.reviewed_at = now;
        (self.has_leases() || self.names.may_expire())
            .then(|| self.names.overdue(&self.leases, now))
    }

    /// Lets go of addresses and leases that nobody can still hold.
    pub fn expire(&mut self, configuration: &Configuration, plan: &Plan, usage: Usage) {
        let now = self.reviewed_at;
        self.last_dialled
            .extend(usage.dialled.into_iter().map(|it| (it, now)));
        self.last_dialled
            .retain(|address, _| plan.coverage_of(*address).is_of_name);
        let last_use = |address| {
            usage
                .last_used
                .get(&address)
                .max(self.last_dialled.get(&address))
                .copied()
        };
        let targets = BTreeSet::from_iter(
            configuration
                .routes
                .iter()
                .filter(|it| it.to.is_some())
                .map(Route::targets_key),
        );
        self.names
            .expire(now, &self.leases, last_use, |key| targets.contains(key));
        let index = configuration.index(&self.scope);
        let is_told = |name: &str| {
            let mut viewers = index.viewers(name).into_iter();
            viewers.any(|route| route.is_virtual() && self.names.get(&route.key_of(name)).is_some())
        };
        self.leases.review(now, |name, address| {
            last_use(address) == Some(now) || is_told(name)
        });
        self.collect_changes();
        let keys = self.unplanned.names.keys();
        if let Some(stale) = &mut self.stale {
            stale.extend(keys.map(|key| split_key(key).0.to_owned()));
        }
    }
}

fn holder_of(route: &Route, asker: u32) -> Holder {
    match &route.team {
        Some(team) => Holder::Team(team.namespace.clone()),
        None if asker == 0 => Holder::Administrator,
        None => Holder::Pod(asker),
    }
}

/// As a virtual IP.
fn unfit(never_captured: &BTreeSet<IpNet>) -> impl Fn(IpAddr) -> bool {
    move |address| {
        reserved().any(|prefix| prefix.contains(&address)) || any_holds(never_captured, address)
    }
}

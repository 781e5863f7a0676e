//! Names in the loop: from queries and lookups to the kernel's answers.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::take,
    net::IpAddr,
    time::Duration,
};

use byway_config::{
    Destination, Route, Server,
    matching::{any_holds, reserved, split_key},
};
use ipnet::IpNet;

use super::{
    Lane, Lookup, Query, Settings, View, configuration::Configuration, resolvers::Resolvers, update,
};
use crate::{
    cluster::ClusterView,
    endpoints::{identity::Identities, network::Network},
    exits::Exits,
    names::{
        Demand, Directory, Holder, Leases, NameIndex, Names, Reply, Resolution, Scope, key_of,
    },
    policy::{
        door::KnownNames,
        tables::{Tables, Write},
    },
};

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
    pub arrived: Vec<Query>,
    /// By the key of the name whose lookup they wait for, with their views.
    waiting: BTreeMap<String, Vec<(Query, u64)>>,
    /// All is known for these, and may not be in the kernel yet.
    ready: Vec<(Query, u64)>,
    pub replies: Vec<(u64, Reply)>,
}

impl Naming {
    pub fn resume(settings: &Settings, names: Names, leases: Leases, now: Duration) -> Self {
        let mut names = names.resume(settings.name_grace);
        names.renew_after_absence(now);
        Self {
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
        let routes = configuration.routes.iter().chain(&configuration.outgoing);
        self.names.track(routes, now);
        self.outdate_all();
    }

    pub fn directory<'a>(
        &'a self,
        configuration: &'a Configuration,
        exits: &'a Exits,
    ) -> Directory<'a> {
        let index = NameIndex::new(&configuration.routes, &configuration.outgoing, &self.scope);
        Directory {
            index,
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
        if has_changed && self.names.get(key).is_some_and(|it| it.learned.is_none()) {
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
        let own = configuration.routes.iter().filter(|it| it.team.is_none());
        let own: BTreeSet<String> = own.flat_map(Route::keys).collect();
        let index = NameIndex::new(&configuration.routes, &[], &self.scope);
        let lookup = |key: String| {
            let lane = if own.contains(&key) {
                Lane::Administrator
            } else if index.serves_administrator(&key) {
                Lane::Shared
            } else {
                Lane::Teams
            };
            let upstream = self.resolvers.of_name(&key, &configuration.config, cluster);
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
        now: Duration,
    ) -> Vec<Lookup> {
        let mut lookups = Vec::new();
        if self.arrived.is_empty() {
            return lookups;
        }
        let index = NameIndex::new(&configuration.routes, &configuration.outgoing, &self.scope);
        for query in take(&mut self.arrived) {
            let name = &query.name;
            let view = match query.view {
                View::Route(view) => Some(view),
                View::OfPod(pod) => index.view_for(name, &identities.sender(pod)),
                View::ClusterDns => None,
            };
            let Some((view, viewer)) =
                view.and_then(|view| Some((view, index.viewer(name, view)?)))
            else {
                let upstream = self.resolvers.of_cluster(cluster);
                lookups.push(Lookup::Forward(query.id, upstream));
                continue;
            };
            let key = key_of(viewer, name);
            let upstream = || self.resolvers.of_name(&key, &configuration.config, cluster);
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
            match demand {
                Demand::Lookup | Demand::Running if !is_in_a_hurry => {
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
        let index = NameIndex::new(&configuration.routes, &configuration.outgoing, &self.scope);
        let mut has_granted = false;
        for (Query { name, asker, .. }, view) in &self.ready {
            let viewer = index.viewer(name, *view).flatten();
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
            }
        }
        has_granted
    }

    pub fn update_scope(
        &mut self,
        cluster: &ClusterView,
        network: &Network,
        exit_hosts: BTreeSet<String>,
    ) {
        let is_local = |address: IpAddr| {
            address.is_loopback() || network.own_addresses().any(|own| own == address)
        };
        let servers = self.resolvers.own(cluster);
        let of_kubelets = cluster.discovery.control_plane.keys();
        let scope = Scope {
            answers_host: !servers.iter().any(|server| is_local(server.ip())),
            vital: cluster
                .api_names
                .iter()
                .chain(of_kubelets)
                .cloned()
                .collect(),
            exit_hosts,
            ..self.scope.clone()
        };
        if update(&mut self.scope, scope) {
            self.outdate_all();
        }
    }

    /// What the plan needs of names beyond their addresses. Returns whether any of it changed.
    pub fn prepare(
        &mut self,
        routes: &[Route],
        never_captured: &BTreeSet<IpNet>,
        now: Duration,
    ) -> bool {
        let mut has_changed = self.names.follow_targets(routes, now);
        for route in routes.iter().filter(|route| route.is_virtual()) {
            for name in route.matches.iter().filter_map(Destination::exact_name) {
                let (holder, is_unfit) = (holder_of(route, 0), unfit(never_captured));
                has_changed |= self.leases.grant(name, holder, now, is_unfit);
            }
        }
        has_changed
    }

    pub fn known_names(&self) -> KnownNames {
        let mut fresh = self.names.current();
        fresh.retain(|key, _| self.names.get(key).is_some_and(|it| it.learned.is_none()));
        KnownNames {
            routed: self.names.routed(),
            fresh,
            virtual_ips: self.leases.to_map(),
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
            let reply = viewer.map_or(Reply::Failure, |viewer| {
                directory.reply(viewer, &query.name)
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

    /// Lets go of addresses and leases that nobody can still hold. `dialled` are those of the open flows.
    pub fn expire(&mut self, routes: &[Route], dialled: &BTreeSet<IpAddr>, now: Duration) {
        let targets: BTreeSet<String> = routes.iter().map(Route::targets_key).collect();
        self.names.expire(now, |key, address| match address {
            Some(address) => dialled.contains(&address),
            None => {
                let virtual_ips = self.leases.of(split_key(key).0);
                targets.contains(key) || virtual_ips.iter().any(|it| dialled.contains(it))
            }
        });
        let index = NameIndex::new(routes, &[], &self.scope);
        let is_told = |name: &str| {
            let mut viewers = index.viewers(name).into_iter();
            viewers.any(|route| route.is_virtual() && self.names.get(&route.key_of(name)).is_some())
        };
        self.leases.review(now, |name, address| {
            dialled.contains(&address) || is_told(name)
        });
        self.outdate_all();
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

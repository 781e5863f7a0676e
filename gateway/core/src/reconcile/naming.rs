//! The loop's steps for names: from queries and lookups to the kernel's answers.

use std::{collections::BTreeSet, mem::take, net::IpAddr, time::Duration};

use anyhow::Result;
use byway_config::{
    Destination, Route, Server,
    matching::{any_holds, reserved, split_key},
};
use byway_core::{
    exits::Exits,
    names::{Demand, Directory, Holder, Leases, NameIndex, Names, Reply, Resolution, Scope},
};
use byway_io::{clock, state::StateDir};
use ipnet::IpNet;

use super::{
    Options,
    configuration::Configuration,
    lookups::Lane,
    queries::{Channel, Query},
    reconcile::Agent,
};
use crate::resolver::{Kind, Response};

pub struct Naming {
    pub names: Names,
    pub leases: Leases,
    pub scope: Scope,
    /// The names whose answers in the kernel may be out of date; `None` for all.
    stale: Option<BTreeSet<String>>,
    pub needs_storing: bool,
    /// Only deadlines have moved, which can wait for the next chores.
    has_new_deadlines: bool,
}

impl Naming {
    pub fn resume(options: &Options, state: &StateDir) -> Self {
        let mut names = state
            .read_or_set_aside::<Names>()
            .resume(options.name_grace);
        names.renew_after_absence(clock::now());
        Self {
            names,
            leases: state
                .read_or_set_aside::<Leases>()
                .resume(&options.virtual_pools),
            scope: Scope {
                cluster_domain: options.cluster_domain.clone(),
                search_domains: options.search_domains.clone(),
                ..Scope::default()
            },
            stale: None,
            needs_storing: false,
            has_new_deadlines: false,
        }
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

    pub fn store(&mut self, state: &StateDir) -> Result<()> {
        if self.needs_storing {
            state.write(&self.leases)?;
            state.write(&self.names)?;
            (self.needs_storing, self.has_new_deadlines) = (false, false);
        }
        Ok(())
    }
}

fn holder_of(route: &Route, asker: u32) -> Holder {
    match &route.team {
        Some(team) => Holder::Team(team.namespace.clone()),
        None if asker == 0 => Holder::Administrator,
        None => Holder::Pod(asker),
    }
}

impl Agent {
    pub(super) fn take_resolution(&mut self, key: &str, resolution: Resolution, now: Duration) {
        let naming = &mut self.naming;
        let resolution = resolution.map(|outcome| naming.leases.refuse_echo(outcome?));
        let has_changed = naming.names.record(key, resolution, now);
        naming.outdate(split_key(key).0);
        // Any name's `to` may be this one.
        if has_changed
            && naming
                .names
                .get(key)
                .is_some_and(|entry| entry.learned.is_none())
        {
            naming.outdate_all();
        }
        naming.needs_storing |= has_changed;
        self.due.plan |= has_changed;
        self.queries
            .ready
            .extend(self.queries.waiting.remove(key).into_iter().flatten());
    }

    pub(super) fn take_forwarded(&mut self, query: Query, response: Option<Response>) {
        let is_expansion = matches!(&query.channel, Channel::Udp(miss) if miss.view == 0);
        let response = match response {
            Some(response) if is_expansion && response.is_alias() => {
                query.question.response(&Reply::NoSuchName)
            }
            Some(response) => response,
            None => query.question.response(&Reply::Failure),
        };
        self.queries.responses.push((query, response));
    }

    pub(super) fn start_due_lookups(&mut self, now: Duration) {
        let due = self.naming.names.take_due(now);
        if due.is_empty() {
            return;
        }
        let administrators = self
            .configuration
            .routes
            .iter()
            .filter(|route| route.team.is_none());
        let administrators: BTreeSet<String> = administrators.flat_map(Route::keys).collect();
        let index = NameIndex::new(&self.configuration.routes, &[], &self.naming.scope);
        for key in due {
            let lane = if administrators.contains(&key) {
                Lane::Administrator
            } else if index.serves_administrator(&key) {
                Lane::Shared
            } else {
                Lane::Teams
            };
            self.lookups.resolve(key, lane, &self.configuration.config);
        }
    }

    /// Starts what each new query needs, and gives those that are ready their virtual IPs.
    pub(super) fn admit_queries(&mut self, now: Duration) {
        if self.queries.arrived.is_empty() && self.queries.ready.is_empty() {
            return;
        }
        let (config, scope) = (&self.configuration.config, self.naming.scope.clone());
        let index = NameIndex::new(
            &self.configuration.routes,
            &self.configuration.outgoing,
            &scope,
        );
        for query in take(&mut self.queries.arrived) {
            let name = query.question.name.clone();
            let view = match &query.channel {
                Channel::Udp(miss) => Some(miss.view).filter(|view| *view != 0),
                Channel::Tcp(pod, _) => index
                    .view_for(&name, &self.identities.known.sender(*pod))
                    .filter(|_| query.question.is_host_name()),
            };
            let Some((view, viewer)) =
                view.and_then(|view| Some((view, index.viewer(&name, view)?)))
            else {
                self.lookups
                    .forward(query, self.lookups.clusters_upstream());
                continue;
            };
            if query.question.kind() == Kind::Other {
                self.lookups.forward(
                    query,
                    self.lookups.upstream(
                        &viewer.map_or(name.clone(), |route| route.key_of(&name)),
                        config,
                    ),
                );
                continue;
            }
            let key = viewer.map_or(name.clone(), |route| route.key_of(&name));
            let must_exist = viewer.is_none_or(|route| index.must_exist(route, &name));
            let needs_address =
                viewer.is_some_and(|route| route.is_virtual() && !route.leaves_names_to_proxy());
            let demand =
                self.naming
                    .names
                    .demand(&key, query.asker, must_exist || needs_address, now);
            // Where a proxy can do without the address, a silent resolver delays only the first query.
            let is_in_a_hurry = !must_exist
                && viewer.is_some_and(Route::lets_proxy_resolve)
                && !self.naming.leases.of(&name).is_empty();
            if matches!(demand, Demand::Lookup | Demand::Refresh) {
                self.lookups
                    .resolve(key.clone(), Lane::Asker(query.asker), config);
            }
            self.naming.has_new_deadlines = true;
            match demand {
                Demand::Lookup | Demand::Running if !is_in_a_hurry => self
                    .queries
                    .waiting
                    .entry(key)
                    .or_default()
                    .push((query, view)),
                _ => self.queries.ready.push((query, view)),
            }
        }
        for (query, view) in &self.queries.ready {
            let name = &query.question.name;
            self.naming.outdate(name);
            let Some(route) = index
                .viewer(name, *view)
                .flatten()
                .filter(|route| route.is_virtual())
            else {
                continue;
            };
            let entry = self.naming.names.get(&route.key_of(name));
            let has_target = match route.to.as_ref().map(|to| &to.server) {
                Some(Server::Name(target)) if !route.lets_proxy_resolve() => self
                    .naming
                    .names
                    .get(&route.key_of(target))
                    .is_some_and(|target| !target.current.is_empty()),
                _ => true,
            };
            if has_target
                && entry.is_some_and(|entry| {
                    !entry.current.is_empty() || !index.must_exist(route, name)
                })
            {
                let is_unfit = unfit_as_virtual_ip(&self.never_captured);
                let has_gained =
                    self.naming
                        .leases
                        .grant(name, holder_of(route, query.asker), now, is_unfit);
                self.naming.needs_storing |= has_gained;
                self.due.plan |= has_gained;
            }
        }
    }

    /// What the plan needs of names, beyond their addresses.
    pub(super) fn prepare_names(&mut self, now: Duration) {
        let (naming, routes) = (&mut self.naming, &self.configuration.routes);
        let is_local = |address: IpAddr| {
            address.is_loopback()
                || self
                    .topology
                    .network
                    .own_addresses()
                    .any(|own| own == address)
        };
        let answers_host = !self
            .lookups
            .own_servers()
            .iter()
            .any(|server| is_local(server.ip()));
        let vital = &self.cluster.view.api_names;
        let scope = Scope {
            answers_host,
            vital: vital.clone(),
            exit_hosts: self.exit_health.known.hosts(),
            ..naming.scope.clone()
        };
        if scope != naming.scope {
            naming.scope = scope;
            naming.outdate_all();
        }
        naming.needs_storing |= naming.names.follow_targets(routes, now);
        for route in routes.iter().filter(|route| route.is_virtual()) {
            for destination in &route.matches {
                if let Destination::Name(name) = destination {
                    naming.needs_storing |= naming.leases.grant(
                        name,
                        holder_of(route, 0),
                        now,
                        unfit_as_virtual_ip(&self.never_captured),
                    );
                }
            }
        }
    }

    /// Call it once the routes are in the kernel and the names are stored: pods hear of addresses here.
    pub(super) fn answer(&mut self, now: Duration) -> Result<()> {
        if !self.queries.ready.is_empty() {
            let directory = self.naming.directory(&self.configuration, &self.exits);
            let mut fruitless = Vec::new();
            for (query, view) in take(&mut self.queries.ready) {
                let name = &query.question.name;
                let viewer = directory.index.viewer(name, view);
                let reply = viewer.map_or(Reply::Failure, |viewer| directory.reply(viewer, name));
                if !matches!(&reply, Reply::Addresses(told) if !(told.targets.is_empty() && told.addresses.is_empty()))
                {
                    fruitless.push(
                        viewer
                            .flatten()
                            .map_or(name.clone(), |route| route.key_of(name)),
                    );
                }
                let response = query.question.response(&reply);
                self.queries.responses.push((query, response));
            }
            for key in fruitless {
                self.naming.names.forget_if_empty(&key);
            }
        }
        self.write_answers()?;
        self.queries
            .send_responses(&mut self.datapath, &self.topology, &self.hooks, now);
        Ok(())
    }

    pub(super) fn write_answers(&mut self) -> Result<()> {
        let stale = self
            .naming
            .stale
            .replace(BTreeSet::new())
            .unwrap_or_else(|| {
                let known = self
                    .naming
                    .names
                    .iter()
                    .map(|(key, _)| split_key(key).0.to_owned());
                known.chain(self.tables.answered_names().cloned()).collect()
            });
        if stale.is_empty() {
            return Ok(());
        }
        let directory = self.naming.directory(&self.configuration, &self.exits);
        let writes = stale
            .iter()
            .flat_map(|name| self.tables.answer(name, &directory.answers(name)));
        self.datapath.write(writes.collect())
    }

    /// Lets go of addresses and leases that nobody can still hold.
    pub(super) fn expire_names(&mut self, now: Duration, is_thorough: bool) -> Result<()> {
        self.queries.tidy(now);
        self.lookups.tidy();
        let naming = &mut self.naming;
        naming.needs_storing |= naming.has_new_deadlines;
        let reviews_leases = is_thorough && naming.leases.iter().next().is_some();
        if !reviews_leases && !naming.names.has_overdue(now) {
            return Ok(());
        }
        let mut dialled = BTreeSet::new();
        self.datapath
            .flows
            .for_each(|_, flow| dialled.extend([flow.original.receiver().ip()]))?;
        let routes = &self.configuration.routes;
        let targets: BTreeSet<String> = routes.iter().map(Route::targets_key).collect();
        naming.names.expire(now, |key, address| match address {
            Some(address) => dialled.contains(&address),
            None => {
                targets.contains(key)
                    || naming
                        .leases
                        .of(split_key(key).0)
                        .iter()
                        .any(|virtual_ip| dialled.contains(virtual_ip))
            }
        });
        let index = NameIndex::new(routes, &[], &naming.scope);
        let is_told = |name: &str| {
            index
                .viewers(name)
                .iter()
                .any(|route| route.is_virtual() && naming.names.get(&route.key_of(name)).is_some())
        };
        naming.leases.review(now, |name, address| {
            dialled.contains(&address) || is_told(name)
        });
        (naming.needs_storing, self.due.plan) = (true, true);
        naming.outdate_all();
        Ok(())
    }
}

fn unfit_as_virtual_ip(never_captured: &BTreeSet<IpNet>) -> impl Fn(IpAddr) -> bool {
    move |address| {
        reserved().any(|prefix| prefix.contains(&address)) || any_holds(never_captured, address)
    }
}

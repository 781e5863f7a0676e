//! Whether the agent is ready, and what is wrong.

use anyhow::Result;
use byway_api::{
    report::{Interface, Report},
    text::plain,
};
use byway_config::{
    Destination, Host, Mode, Route, Via,
    problem::{Place, Problem},
};
use byway_core::{
    endpoints::devices::Role,
    names::{MAX_LEARNED, MAX_LEARNED_PER_POD},
    policy::plan::MAX_TEAM_RULES,
};

use super::{Input, naming::Naming, reconcile::Agent};

impl Agent {
    /// Writes the report if it has changed, and logs what is new in it.
    pub(super) fn publish_report(&mut self) -> Result<()> {
        if self.destination_problems.is_none() {
            let (devices, network) = (&self.topology.devices, &self.topology.network);
            let obstacles = devices.obstacles(network, self.plan.captured());
            self.destination_problems = Some([self.name_problems(), obstacles].concat());
        }
        let problems = self.problems();
        let report = Report {
            blockers: self.blockers(),
            problems,
            attach: Some(self.hooks.attach),
            interfaces: self.interfaces(),
            revision: self.revision,
            last_sync_at: self.cluster.last_sync(),
        };
        let is_news = report != self.logged;
        if is_news {
            log_changes(&self.logged, &report);
            self.logged = report.clone();
        }
        if report == self.report {
            return Ok(());
        }
        self.state.write(&report).inspect_err(|error| {
            if is_news {
                tracing::error!("{error:#}");
            }
        })?;
        self.report = report;
        Ok(())
    }

    fn blockers(&self) -> Vec<String> {
        let mut blockers: Vec<String> = self.failure.iter().cloned().collect();
        if !self.configuration.is_synced {
            blockers.push("the configuration has not been read yet".to_owned());
        }
        blockers.extend(self.cluster.blockers());
        // Once ready, an edit that brings a new name is no reason to stop being so.
        if !self.report.blockers.is_empty()
            && let Some(name) = self.unsettled_name()
        {
            blockers.push(format!("{name} has not been resolved yet"));
        }
        if !self.is_in_force {
            blockers.push("the programs are not attached yet".to_owned());
            return blockers;
        }
        let roles = &self.topology.devices.roles;
        // A pod with no hook is still caught at the uplink; an uplink with none catches nothing.
        for (ifindex, failure) in self
            .hooks
            .failures
            .iter()
            .filter(|(ifindex, _)| roles.get(ifindex) != Some(&Role::Pod))
        {
            blockers.push(format!(
                "cannot hook {}: {failure}",
                self.topology.name_of(*ifindex)
            ));
        }
        if roles.values().all(|role| *role == Role::Pod) {
            blockers.push(
                "found no interface by which traffic leaves the node; name it with --uplink"
                    .to_owned(),
            );
        }
        blockers.extend(self.bypass().map(|uplink| format!("pods' traffic can leave by {uplink} without ever leaving Open vSwitch, where byway cannot see it, so routed connections are dropped; with OVN-Kubernetes use its local gateway mode (routingViaHost), and with another CNI whose traffic does pass the node's stack, name the switch's own port with --uplink")));
        let is_meant_to_capture = |route: &Route| {
            route.team.is_none() && route.mode == Mode::Enforce && route.via != Via::Direct
        };

        if blockers.is_empty()
            && (self.configuration.has_lost_every_route()
                || self.configuration.routes.iter().any(is_meant_to_capture))
            && self.plan.captured().next().is_none()
            // A name that does not exist has nothing to leak. One that cannot be resolved may have.
&& (!self.plan.answers_names() || self.naming.names.has_unresolved_name())
            && self.unsettled_name().is_none()
        {
            blockers.push("no route captures any address; see the problems".to_owned());
        }
        blockers
    }

    fn problems(&self) -> Vec<Problem> {
        let warning =
            |message: String| Problem::warning(Default::default(), Place::default(), message);
        let mut problems = self.configuration.problems.clone();
        problems.extend(self.cluster.problems());
        problems.extend_from_slice(&self.serving_problems);
        problems.extend(
            self.exits
                .problems
                .iter()
                .chain(&self.topology.devices.problems)
                .cloned(),
        );
        problems.extend(self.destination_problems.iter().flatten().cloned());
        problems.extend(self.selector_problems());
        problems.extend(self.stale_entries.failure.clone().map(warning));
        if let Err(error) = &self.identities.security_identities {
            problems.push(warning(format!("{error}, so what Cilium's L7 proxy dials for a pod is dropped if a route with `from` matches it; use a byway that knows this release of Cilium")));
        }
        for team in &self.plan.over_budget {
            problems.push(warning(format!("the routes of namespace {team} need more than {MAX_TEAM_RULES} kernel rules, so what they match is refused; use fewer port ranges, or fewer routes that overlap")));
        }
        for (ifindex, failure) in self
            .hooks
            .failures
            .iter()
            .filter(|(ifindex, _)| self.topology.devices.roles.get(ifindex) == Some(&Role::Pod))
        {
            problems.push(warning(format!(
                "cannot hook {}, so its pod takes the slower path: {failure}",
                self.topology.name_of(*ifindex)
            )));
        }
        for name in self
            .hooks
            .outranked
            .iter()
            .map(|ifindex| self.topology.name_of(*ifindex))
        {
            problems.push(warning(format!("another tc filter on {name} has priority 1 and can keep packets from byway; give it a later priority")));
        }
        let (wanted, actual) = (self.options.datapath.max_flows, self.datapath.max_flows);
        if wanted != actual {
            problems.push(warning(format!("the flow table keeps its size of {actual}; --max-flows {wanted} applies after `byway cleanup` or a reboot")));
        }
        if self.configuration.is_synced && self.configuration.config.routes.is_empty() {
            problems.push(warning(
                "there are no routes, so nothing is captured".to_owned(),
            ));
        }
        problems.sort();
        problems.dedup();
        problems
    }

    fn name_problems(&self) -> Vec<Problem> {
        let Naming {
            names,
            leases,
            scope,
            ..
        } = &self.naming;
        let routes = &self.configuration.routes;
        let mut problems = names.problems(routes);
        let directory = self.naming.directory(&self.configuration, &self.exits);
        for (address, [(name, route), (other_name, other)]) in directory.collisions() {
            let message = format!(
                "{name} of route `{}` and {other_name} of route `{}` share the address {address}, so one route takes both; set `address: virtual` on them",
                route.id, other.id
            );
            problems.push(Problem::warning(
                Default::default(),
                route.place.clone(),
                message,
            ));
        }
        for route in routes.iter().filter(|route| route.is_virtual()) {
            let lacks_lease = |destination: &&Destination| matches!(destination, Destination::Name(name) if !leases.has_every_family(name));
            let message = |name| {
                format!(
                    "route `{}`: no virtual IP is free for {name}; give a larger --virtual-pool, outside the cluster's ranges",
                    route.name
                )
            };
            problems.extend(route.matches.iter().find(lacks_lease).map(|name| {
                Problem::warning(Default::default(), route.place.clone(), message(name))
            }));
        }
        for route in routes.iter().filter(|route| {
            !scope.answers_host
                && route.from.host != Host::No
                && route.matches.iter().any(Destination::is_name)
        }) {
            let message = format!(
                "route `{}`: the node's own lookups are not answered, since the agent's resolver is on the node; give another with --resolver",
                route.name
            );
            problems.push(Problem::warning(
                Default::default(),
                route.place.clone(),
                message,
            ));
        }
        let greedy = names.over_quota().find_map(|asker| {
            self.topology
                .owners
                .iter()
                .find(|(_, owner)| owner.generation == asker)
        });
        problems.extend(greedy.map(|(address, _)| {
            let message = format!("the pod at {address} gets SERVFAIL for new names under wildcards: the limit is {MAX_LEARNED_PER_POD} names for a pod, and {MAX_LEARNED} in all");
            Problem::warning(Default::default(), Place::default(), message)
        }));
        problems
    }

    fn selector_problems(&self) -> Vec<Problem> {
        let routes = self.configuration.config.routes.iter();
        if let Input::Cluster(_) = self.options.input {
            let are_needed = self
                .configuration
                .routes
                .iter()
                .any(|route| route.mode == Mode::Enforce && route.from.needs_identity());
            return self
                .identities
                .problems(&self.topology, self.cluster.pods(), are_needed);
        }
        let problem = |route: &Route| {
            let (fields, effect) = match (route.from.needs_identity(), route.nodes.is_empty()) {
                (true, _) => (
                    "`namespaces` and `labels` need",
                    "no pod is identified, so what it matches is dropped; use `from.cidrs`",
                ),
                (false, false) => ("`nodes` needs", "this node counts as having no labels"),
                (false, true) => return None,
            };
            Some(Problem::error(
                Default::default(),
                route.place.clone(),
                format!(
                    "route `{}`: {fields} --kube: without a cluster, {effect}",
                    route.name
                ),
            ))
        };
        routes.filter_map(problem).collect()
    }

    fn interfaces(&self) -> Vec<Interface> {
        let hooked = self
            .topology
            .devices
            .roles
            .iter()
            .filter(|(ifindex, _)| self.hooks.complete.contains(ifindex));
        let mut interfaces: Vec<Interface> = hooked
            .map(|(&index, &role)| Interface {
                name: self.topology.name_of(index).to_owned(),
                index,
                role,
                addresses: Vec::new(),
                pod: None,
            })
            .collect();
        for (address, owner) in self.topology.owners.iter() {
            if let Ok(position) =
                interfaces.binary_search_by_key(&owner.ifindex, |interface| interface.index)
            {
                interfaces[position].addresses.push(address);
                if let Some(pod) = self.identities.known.pod_at(address) {
                    interfaces[position].pod = Some(pod.full_name());
                }
            }
        }
        interfaces
    }
}

fn log_changes(before: &Report, after: &Report) {
    for problem in after
        .problems
        .iter()
        .filter(|problem| before.problems.binary_search(problem).is_err())
    {
        tracing::warn!("{}", plain(&problem.to_string()));
    }
    if after.revision != before.revision {
        tracing::info!(
            "revision {} of the configuration is in the kernel",
            after.revision
        );
    }
    match &after.blockers[..] {
        _ if after.blockers == before.blockers => {}
        [] => tracing::info!("ready"),
        blockers => tracing::info!("not ready: {}", plain(&blockers.join("; "))),
    }
}

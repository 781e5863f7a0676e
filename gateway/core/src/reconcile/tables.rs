//! The steps that turn routes, names, exits and pods into the kernel's tables.

use std::{collections::BTreeSet, mem::take, time::Duration};

use byway_ebpf::dns::Situation;

use super::{Bounds, Effect, Now, Reconciler, schedule::Step::*, update};
use crate::{
    endpoints::{cilium, devices::Attach},
    exits::{Environment, Exits},
    policy::{
        door::{NameUpdate, Policy, Rules},
        tables::{Wanted, Write},
    },
};

impl Reconciler {
    pub(super) fn compile(&mut self, now: Duration) -> Effect {
        let (configuration, view) = (&self.configuration, &self.cluster.view);
        let (naming, planning) = (&mut self.naming, &mut self.planning);
        let mut protected = self.endpoints.devices.protected.clone();
        protected.extend(view.protected());
        let mut cluster = configuration.config.cluster.clone();
        cluster.extend(view.ranges());
        planning.is_current &= !naming.update_scope(
            configuration,
            view,
            &cluster,
            &self.endpoints.network,
            self.health.hosts(),
        );
        let has_new_bounds = planning.set_bounds(cluster, protected);
        naming.prepare(&configuration.routes, &planning.never_captured, now);
        Effect::InformRelay {
            config: configuration.config.clone(),
            routes: configuration.routes.clone(),
            outgoing: configuration.outgoing.clone(),
            resolvers: naming.resolvers.own(view),
            names: self.update_plan(has_new_bounds),
        }
    }

    /// Gives what the proxies must know before the kernel does.
    pub(super) fn update_plan(&mut self, has_new_bounds: bool) -> NameUpdate {
        let (naming, schedule) = (&mut self.naming, &mut self.schedule);
        let changed = naming.take_unplanned();
        let prefixes = self
            .planning
            .follow(&self.configuration, naming, &changed, has_new_bounds);
        // Most refreshes of a name only move its deadline.
        let is_unchanged = changed.names.is_empty()
            && changed.leases.is_empty()
            && prefixes.as_ref().is_some_and(BTreeSet::is_empty);
        schedule.mark_if(!is_unchanged, &[WriteTables]);
        schedule.mark(self.routing.follow_plan(prefixes, &self.endpoints.network));
        schedule.mark(&[StoreNames]);
        // Once the agent is ready, news of names can wait for the next tick.
        let may_become_ready =
            !self.status.report.blockers.is_empty() && naming.names.unsettled().is_none();
        schedule.mark_if(may_become_ready, &[Report]);
        self.status.destination_problems = None;
        naming.update_for_proxies(&changed, self.settings.has_door)
    }

    /// Gives what the explicit proxy must know, if there is one.
    pub(super) fn judge(&mut self, now: Now) -> Option<Policy> {
        let (configuration, kernel, planning) = (&self.configuration, &self.kernel, &self.planning);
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
        naming
            .resolvers
            .follow_exits(configuration, &exits, &self.health);
        naming
            .resolvers
            .follow_split_dns(&configuration.config, &self.health, &endpoints.network);
        let bears_on_flows = |it: &Exits| {
            (
                it.awaited.clone(),
                it.egress_addresses.clone(),
                it.served_addresses.clone(),
            )
        };
        self.schedule.mark_if(
            bears_on_flows(&exits) != bears_on_flows(&self.exits),
            &[Revalidate],
        );
        self.exits = exits;
        endpoints.identify(self.cluster.pods(), now.unix_seconds);
        self.status.may_have_other_interfaces = true;

        let view = &self.cluster.view;
        let bounds = Bounds {
            never_captured: planning.never_captured.iter().copied().collect(),
            scope: naming.scope.clone(),
            node_labels: view.node.clone().unwrap_or_default().labels,
            resolvers: naming.resolvers.own(view),
            cluster_dns: naming.resolvers.of_cluster(view).servers,
            failed_over: naming.resolvers.failed_over.clone(),
            split_dns: naming.resolvers.split_dns.clone(),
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
            split_dns: bounds.split_dns.clone(),
        })
    }

    pub(super) fn write_tables(&mut self, now: Duration) -> Effect {
        let is_bypassed = self.bypass().is_some();
        let (configuration, endpoints) = (&self.configuration, &self.endpoints);
        let (kernel, planning) = (&mut self.kernel, &mut self.planning);
        let changed = planning.take_unwritten();
        let mut sources = endpoints.sources();
        let (identities, routes) = (&endpoints.security_identities, &configuration.routes);
        sources.extend(cilium::proxy_sources(&sources, identities, routes));
        // Until its first pass over the hooks, an agent cannot know what the last one left out.
        let lacks_egress_hooks = match &kernel.hooks {
            Some(hooks) => !hooks.ingress_only.is_empty(),
            None => self.settings.attach == Attach::Tc,
        };
        let wanted = Wanted {
            plan: &planning.plan,
            changed: changed.as_ref(),
            sources: &sources,
            exits: &self.exits,
            uplinks: &endpoints.uplinks(&configuration.config, self.naming.has_leases()),
            node: &endpoints.node(is_bypassed, lacks_egress_hooks),
            masquerade_addresses: &endpoints.masquerade_addresses(),
            resolvers: &self
                .naming
                .resolvers
                .addresses_for_pods(&self.cluster.view, &endpoints.network),
            dns: Situation {
                has_names: planning.answers_names.into(),
                ..endpoints.dns_situation(kernel.hooks.as_ref(), lacks_egress_hooks)
            },
        };
        let writes = kernel.tables.advance(&wanted, now);
        let ends_flows = |write: &Write| {
            write.may_end_flows() || (changed.is_none() && matches!(write, Write::Destination(..)))
        };
        // A stream of new names walks the flows once a tick at most.
        kernel.needs_second_revalidation |= take(&mut planning.may_end_flows);
        if kernel.hooks.is_none() || writes.iter().any(ends_flows) {
            kernel.needs_second_revalidation = true;
            self.schedule.mark(&[Revalidate]);
        }
        Effect::Write(writes)
    }
}

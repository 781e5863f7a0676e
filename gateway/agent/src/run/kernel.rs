//! The loop's steps that fill the kernel's tables and keep the hooks on.

use std::{mem::replace, time::Duration};

use anyhow::Result;
use byway_core::{
    endpoints::{cilium, devices::Attach},
    exits::{Exits, Surroundings},
    policy::{
        plan::{Inputs, Plan},
        tables::{Wanted, Write},
    },
};
use byway_datapath::Hooks;

use super::{reconcile::Agent, topology::Topology};

impl Agent {
    pub(super) fn compile(&mut self, now: Duration) {
        let mut protected = self.topology.devices.protected.clone();
        protected.extend(self.cluster.view.protected());
        let mut cluster = self.configuration.config.cluster.clone();
        cluster.extend(self.cluster.view.ranges());
        self.never_captured = protected.iter().chain(&cluster).copied().collect();
        self.prepare_names(now);
        self.inform_relay();
        self.share_names();
        self.plan = Plan::compile(&Inputs {
            routes: &self.configuration.routes,
            outgoing: &self.configuration.outgoing,
            routed: &self.naming.names.routed(),
            current: &self.naming.names.current(),
            leases: &self.naming.leases,
            scope: &self.naming.scope,
            cluster: &cluster,
            protected: &protected,
        });
        (self.due.plan, self.due.tables, self.due.routing) = (false, true, true);
    }

    pub(super) fn write_tables(&mut self, now: Duration) -> Result<()> {
        if !self.due.tables {
            return Ok(());
        }
        // Before the first attach nothing reads these tables, and exits get their hooks first.
        let is_hooked = |ifindex| !self.is_in_force || self.hooks.complete.contains(&ifindex);
        let around = Surroundings {
            network: &self.topology.network,
            is_hooked: &is_hooked,
            relay_port: self.proxying.port(),
            now,
        };
        let mut exits = Exits::judge(
            &self.configuration.config,
            &mut self.exit_health.known,
            &around,
        );
        self.proxying.withhold_blocked_families(&mut exits);
        if !exits.up.keys().eq(self.exits.up.keys()) {
            // Answers hold only the families that an exit carries.
            self.naming.outdate_all();
        }
        self.exits = exits;
        self.lookups.follow_exits(
            &self.configuration.routes,
            &self.exits,
            &self.configuration.config,
        );
        self.identities.update(&self.topology, self.cluster.pods());
        self.read_security_identities();
        let (mut sources, uplinks) = (
            self.identities.sources(&self.topology),
            self.topology.uplinks(
                &self.configuration.config,
                self.naming.leases.iter().next().is_some(),
            ),
        );
        self.share_rules(&sources);
        let identities = self
            .identities
            .security_identities
            .as_deref()
            .unwrap_or_default();
        sources.extend(cilium::proxy_sources(
            &sources,
            identities,
            &self.configuration.routes,
        ));
        let mut node = self.topology.node(self.bypass().is_some());
        // Until its first pass over the hooks, an agent cannot know what the last one left out.
        let is_unknown = !self.is_in_force && self.hooks.attach == Attach::Tc;
        node.lacks_pod_egress_hooks = (is_unknown || !self.hooks.ingress_only.is_empty()).into();
        let writes = self.tables.advance(
            &Wanted {
                plan: &self.plan,
                sources: &sources,
                exits: &self.exits,
                uplinks: &uplinks,
                node: &node,
                masquerade_addresses: &self.topology.masquerade_addresses(),
            },
            now,
        );
        let may_end_flows = |write: &Write| {
            !matches!(
                write,
                Write::Rule(..)
                    | Write::Pattern(..)
                    | Write::Uplink(..)
                    | Write::Node(_)
                    | Write::MasqueradeAddress(..)
            )
        };
        if !self.is_in_force || writes.iter().any(may_end_flows) {
            (self.due.review, self.due.second_revalidation) = (true, true);
        }
        (self.due.report, self.destination_problems) = (true, None);
        self.datapath.write(writes)?;
        self.due.tables = false;
        Ok(())
    }

    /// Returns whether they have changed, of which Cilium gives no sign.
    pub(super) fn read_security_identities(&mut self) -> bool {
        let mut routes = self.configuration.routes.iter();
        let addresses: Vec<_> = self
            .topology
            .owners
            .iter()
            .map(|(address, _)| address)
            .collect();
        let is_needed = routes.any(|route| route.from.tells_pods_apart());
        let cilium = &mut self.datapath.cilium;
        let found = cilium
            .share_conntrack()
            .and_then(|()| cilium.security_identities(if is_needed { &addresses } else { &[] }));
        let found = found.map_err(|error| format!("{error:#}"));
        replace(&mut self.identities.security_identities, found)
            != self.identities.security_identities
    }

    /// See [`Topology::bypass`].
    pub(super) fn bypass(&self) -> Option<&str> {
        let node = self.cluster.view.node.as_ref();
        let mode = node.and_then(|node| node.ovn_gateway_mode.as_deref());
        self.topology.bypass(mode, &self.options.uplinks)
    }

    pub(super) async fn ensure_hooks(&mut self, now: Duration) -> Result<()> {
        if !self.due.hooks {
            return Ok(());
        }
        let summary = |hooks: &Hooks| {
            [&hooks.complete, &hooks.outranked, &hooks.ingress_only].map(Clone::clone)
        };
        let before = summary(&self.hooks);
        let Topology {
            devices, network, ..
        } = &self.topology;
        let recorded = self.identities.recorded_interfaces(&self.topology);
        let roles = self
            .hooks
            .without_unfinished_pods(&devices.roles, |ifindex| recorded.contains(&ifindex));
        self.hooks
            .ensure(
                &mut self.datapath.programs,
                &roles,
                network,
                &self.netlink,
                &self.state,
            )
            .await?;
        if !self.is_in_force {
            self.datapath.publish()?;
            self.is_in_force = true;
        }
        self.due.hooks = false;
        self.due.tables |= before != summary(&self.hooks);
        self.write_tables(now)
    }
}

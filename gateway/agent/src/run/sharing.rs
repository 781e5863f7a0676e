//! What the explicit proxy and `byway explain` must know of the loop's state.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use byway_api::basis::Bounds;
use byway_core::{endpoints::identity::PodSource, policy::door::Rules};
use byway_datapath::Datapath;
use byway_io::state::StateDir;
use byway_proxy::{
    Relay,
    door::{Door, KnownNames, Policy},
};

use super::reconcile::Agent;
use crate::admin::Listen;

pub struct Sharing {
    door: Option<Arc<Door>>,
    bounds: Bounds,
    needs_storing: bool,
}

impl Sharing {
    pub fn start(listen: Option<Listen>, relay: &Relay, datapath: &Datapath) -> Result<Self> {
        let open = |listen: Listen| {
            ensure!(
                listen.port() != 0,
                "pods could not know its port; give one, such as 1055"
            );
            let listener = listen
                .bind()?
                .context("another process holds that port; stop it, or give another")?;
            let records = datapath.syn_records.clone();
            Ok(Door::open(
                listener,
                relay.clone(),
                Box::new(move |peer, sequence| records.who(peer, sequence)),
            )?)
        };
        let door =
            listen.map(|it| open(it).with_context(|| format!("cannot serve --proxy-listen {it}")));
        Ok(Self {
            door: door.transpose()?,
            bounds: Bounds::default(),
            needs_storing: false,
        })
    }

    pub fn store(&mut self, state: &StateDir) -> Result<()> {
        if self.needs_storing {
            state.write(&self.bounds)?;
            self.needs_storing = false;
        }
        Ok(())
    }
}

impl Agent {
    /// Call it with each new plan.
    pub(super) fn share_names(&self) {
        let Some(door) = &self.sharing.door else {
            return;
        };
        let (names, leases) = (&self.naming.names, &self.naming.leases);
        let kept_fresh = names.iter().filter(|(_, name)| name.learned.is_none());
        door.names.send_replace(KnownNames {
            routed: names.routed(),
            fresh: kept_fresh
                .map(|(key, name)| (key.clone(), name.current.clone()))
                .collect(),
            virtual_ips: leases
                .iter()
                .map(|(it, name)| (it, name.to_owned()))
                .collect(),
        });
    }

    /// Call it before the tables are written, so that the explicit proxy knows each pod that the kernel does.
    pub(super) fn share_rules(&mut self, sources: &[PodSource]) {
        let node = self.cluster.view.node.as_ref();
        let bounds = Bounds {
            never_captured: self.never_captured.iter().copied().collect(),
            scope: self.naming.scope.clone(),
            node_labels: node.map(|it| it.labels.clone()).unwrap_or_default(),
            resolvers: self.lookups.own_servers(),
            cluster_dns: self.lookups.clusters_upstream().servers,
            failed_over: self.lookups.failed_over.clone(),
            namespace: self.cluster.namespace(),
        };
        if let Some(door) = &self.sharing.door {
            let policy = Policy {
                rules: Rules {
                    routes: self.configuration.routes.clone(),
                    exits: self.configuration.config.exits.clone(),
                    up: self.exits.up.clone(),
                    scope: bounds.scope.clone(),
                    never_captured: bounds.never_captured.clone(),
                },
                senders: sources
                    .iter()
                    .map(|it| (it.generation, it.sender.clone()))
                    .collect(),
                resolvers: bounds.resolvers.clone(),
                failed_over: bounds.failed_over.clone(),
            };
            door.policy
                .send_if_modified(|old| std::mem::replace(old, policy) != *old);
        }
        self.sharing.needs_storing |= bounds != self.sharing.bounds;
        self.sharing.bounds = bounds;
    }
}

//! Keeping track of which pod is behind each address.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::Result;
use byway_config::problem::Problem;
use byway_core::endpoints::{
    identity::{Attachment, Evidence, Identities, PodSource},
    pods::Pod,
};
use byway_ebpf::routing::Prefix;
use byway_io::{clock, state::StateDir};

use super::topology::Topology;

pub struct PodIdentities {
    pub known: Identities,
    pub attachments: Vec<Attachment>,
    /// Cilium's, for each of [`sources`](Self::sources), if a route depends on the pod.
    pub security_identities: Result<Vec<u32>, String>,
    stored: Identities,
    /// The last two ticks. A change of the network that came before the older one has been seen.
    ticks: [Option<i64>; 2],
}

impl PodIdentities {
    pub fn resume(state: &StateDir) -> Self {
        let known: Identities = state.read_or_set_aside();
        Self {
            stored: known.clone(),
            known,
            attachments: Vec::new(),
            security_identities: Ok(Vec::new()),
            ticks: [None; 2],
        }
    }

    pub fn tick(&mut self) {
        self.ticks = [self.ticks[1], Some(now())];
    }

    pub fn update(&mut self, topology: &Topology, pods: &[Pod]) {
        self.known
            .update(&evidence(topology, &self.attachments, pods, self.ticks[0]));
    }

    pub fn problems(&self, topology: &Topology, pods: &[Pod], are_needed: bool) -> Vec<Problem> {
        self.known.problems(
            &evidence(topology, &self.attachments, pods, None),
            are_needed,
        )
    }

    pub fn sources(&self, topology: &Topology) -> Vec<PodSource> {
        let owners = topology.owners.iter();
        let sources = owners.map(|(address, owner)| PodSource {
            key: Prefix::new(owner.ifindex, address, 128),
            generation: owner.generation,
            sender: self.known.sender(address),
        });
        sources.collect()
    }

    /// Those whose CNI has finished.
    pub fn recorded_interfaces(&self, topology: &Topology) -> BTreeSet<u32> {
        let attachments = self.attachments.iter();
        let recorded: BTreeSet<&IpAddr> = attachments.flat_map(|it| &it.addresses).collect();
        let owners = topology.owners.iter();
        owners
            .filter_map(|(address, owner)| recorded.contains(&address).then_some(owner.ifindex))
            .collect()
    }

    pub fn store(&mut self, state: &StateDir) -> Result<()> {
        if self.stored != self.known {
            state.write(&self.known)?;
            self.stored = self.known.clone();
        }
        Ok(())
    }
}

fn evidence<'a>(
    topology: &'a Topology,
    attachments: &'a [Attachment],
    pods: &'a [Pod],
    confirmed_at: Option<i64>,
) -> Evidence<'a> {
    Evidence {
        network: &topology.network,
        owners: &topology.owners,
        attachments,
        pods,
        now: now(),
        confirmed_at,
    }
}

fn now() -> i64 {
    clock::unix_seconds().cast_signed()
}

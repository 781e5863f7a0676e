//! Deleting the conntrack entries that a pod's flows left behind.
//!
//! A flow's first packet makes an entry, and its replies go round the stack, so that entry stays
//! unreplied until it times out. A firewall that keeps its verdict in the entry's mark would give
//! that verdict to the next pod with the same address and source port.

mod ctnetlink;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::{Context, Result};
use byway_core::{
    endpoints::source_verification::Owners,
    policy::plan::{Candidate, Plan},
};
use byway_datapath::FlowTable;
use byway_ebpf::{address::Address, flow::side};

use self::ctnetlink::{Ctnetlink, Entry};

pub struct StaleEntries {
    /// The generation of each address when its entries were last deleted.
    generations: BTreeMap<IpAddr, u32>,
    /// Why the last deletion failed.
    pub failure: Option<String>,
}

impl StaleEntries {
    /// `owners` are those that the last agent left in the kernel.
    pub fn resume(owners: &Owners) -> Self {
        Self {
            generations: generations_of(owners),
            failure: None,
        }
    }

    /// Call it before `owners` are written to the kernel's tables. A failure does not hold those
    /// back, since a pod that is missing from them has no routes.
    pub async fn delete(&mut self, owners: &Owners, plan: &Plan, flows: &FlowTable) {
        let held = generations_of(owners);
        let changed: BTreeSet<IpAddr> = (self.generations.keys())
            .filter(|address| held.get(address) != self.generations.get(address))
            .copied()
            .collect();
        self.generations = held;
        if changed.is_empty() || !ctnetlink::has_entries() {
            return;
        }
        let failure = self.delete_from(&changed, plan, flows).await.err();
        self.failure = failure.map(|error| {
            format!(
                "a new pod may inherit the firewall's verdict on the last pod with its address: \
                 {error:#}; load the kernel module nf_conntrack_netlink"
            )
        });
    }

    async fn delete_from(
        &self,
        sources: &BTreeSet<IpAddr>,
        plan: &Plan,
        flows: &FlowTable,
    ) -> Result<()> {
        let conntrack = Ctnetlink::connect().context("cannot open a ctnetlink socket")?;
        // The first packet to a virtual IP that goes direct meets conntrack with its true address.
        let rules = plan.groups.iter().flatten().map(|it| &it.rule);
        let true_addresses: BTreeSet<Address> = rules.map(|rule| rule.true_address).collect();
        let is_routed = |entry: &Entry| {
            let destination = entry.original.destination.ip();
            true_addresses.contains(&destination.into())
                || plan.candidates(destination).iter().any(Candidate::captures)
        };
        let listed = conntrack.unreplied(sources, is_routed).await;
        let mut entries = listed.context("cannot list the conntrack entries")?;

        // A new pod may have begun a stack flow already, whose reply needs its entry.
        let is_held = |entry: &Entry| self.generations.contains_key(&entry.original.source.ip());
        if entries.iter().any(is_held) {
            let mut awaited = BTreeSet::new();
            flows.for_each(|_, flow| {
                if flow.original.side == side::STACK {
                    awaited.insert((flow.original.receiver(), flow.original.sender()));
                }
            })?;
            entries.retain(|entry| {
                !is_held(entry) || !awaited.contains(&(entry.reply.source, entry.reply.destination))
            });
        }
        for entry in entries {
            let deleted = conntrack.delete(entry).await;
            deleted.context("cannot delete a conntrack entry")?;
        }
        Ok(())
    }
}

fn generations_of(owners: &Owners) -> BTreeMap<IpAddr, u32> {
    let generations = owners.iter().map(|(address, it)| (address, it.generation));
    generations.collect()
}

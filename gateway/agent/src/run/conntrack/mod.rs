//! Deleting the conntrack entries that a pod's flows left behind.
//!
//! A flow's first packet makes an entry, and its replies go round the stack, so that entry stays
//! unreplied until it times out. A firewall that keeps its verdict in the entry's mark would give
//! that verdict to the next pod with the same address and source port.

mod ctnetlink;
pub mod early;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::{Context, Result};
use byway_core::policy::plan::{Candidate, Plan};
use byway_datapath::FlowTable;
use byway_ebpf::flow::side;

use self::ctnetlink::{Ctnetlink, Entry};

/// `sources` says for each address whether another pod has it by now.
pub async fn delete_unreplied(
    sources: &BTreeMap<IpAddr, bool>,
    plan: &Plan,
    flows: &FlowTable,
) -> Result<()> {
    if !ctnetlink::has_entries() {
        return Ok(());
    }
    let conntrack = Ctnetlink::connect().context("cannot open a ctnetlink socket")?;
    // The first packet to a virtual IP that goes direct meets conntrack with its true address.
    let true_addresses = BTreeSet::from_iter(plan.true_addresses.values());
    let is_routed = |entry: &Entry| {
        let destination = entry.original.destination.ip();
        true_addresses.contains(&destination)
            || plan.candidates(destination).iter().any(Candidate::captures)
    };
    let addresses = sources.keys().copied().collect();
    let listed = conntrack.unreplied(&addresses, is_routed).await;
    let mut entries = listed.context("cannot list the conntrack entries")?;

    // A new pod may have begun a stack flow already, whose reply needs its entry.
    let is_held = |entry: &Entry| sources.get(&entry.original.source.ip()) == Some(&true);
    if entries.iter().any(is_held) {
        let is_stack_flow = stack_flows(flows)?;
        entries.retain(|entry| !is_held(entry) || !is_stack_flow(entry));
    }
    for entry in entries {
        let deleted = conntrack.delete(entry).await;
        deleted.context("cannot delete a conntrack entry")?;
    }
    Ok(())
}

/// Says whether an entry is that of a flow whose packets go through the stack.
fn stack_flows(flows: &FlowTable) -> Result<impl Fn(&Entry) -> bool> {
    let mut replies = BTreeSet::new();
    flows.for_each(|_, flow| {
        if flow.original.side == side::STACK {
            replies.insert((flow.original.receiver(), flow.original.sender()));
        }
    })?;
    Ok(move |entry: &Entry| replies.contains(&(entry.reply.source, entry.reply.destination)))
}

//! Which pod's interface may use which source address.
//!
//! On a routed network the node's own routes say so. On a bridge only the pod's namespace does, and a
//! pod may be able to change that. So a pod keeps the addresses with which it was first seen, gains
//! none of the same family later, and cannot take one that another pod holds.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use byway_ebpf::flow::generation;
use ipnet::IpNet;

use crate::layout::Layout;

/// The addresses inside each pod's namespace, by the index of the node's end of its veth.
pub type Claims = BTreeMap<u32, Vec<IpAddr>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    pub ifindex: u32,
    /// New each time an address changes hands.
    pub generation: u32,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Owners {
    by_address: BTreeMap<IpAddr, Owner>,
    next_generation: u32,
}

impl Owners {
    /// Carries on from what the kernel holds. `seed` keeps new generations apart from those of
    /// pods that an earlier agent knew.
    pub fn resume(by_address: BTreeMap<IpAddr, Owner>, seed: u32) -> Self {
        Self {
            by_address,
            next_generation: seed,
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = (IpAddr, Owner)> {
        self.by_address
            .iter()
            .map(|(address, owner)| (*address, *owner))
    }

    /// The interfaces for which [`update`](Self::update) needs [`Claims`].
    pub fn needs_claims(layout: &Layout) -> impl Iterator<Item = u32> {
        let shares_range = |ranges: &[IpNet]| ranges.iter().any(|range| !is_single(range));
        layout
            .pod_ranges
            .iter()
            .filter(move |(_, ranges)| shares_range(ranges))
            .map(|(ifindex, _)| *ifindex)
    }

    /// Whether some pod's namespace has yet to show an address in a family that its range has.
    pub fn await_addresses(&self, layout: &Layout) -> bool {
        let settled = self.settled();
        Self::needs_claims(layout).any(|ifindex| {
            let mut ranges = layout.pod_ranges.get(&ifindex).into_iter().flatten();
            ranges.any(|range| !settled.contains(&(ifindex, range.addr().is_ipv4())))
        })
    }

    /// Each interface that has an address, and whether that is IPv4.
    fn settled(&self) -> BTreeSet<(u32, bool)> {
        self.iter()
            .map(|(address, owner)| (owner.ifindex, address.is_ipv4()))
            .collect()
    }

    pub fn update(&mut self, layout: &Layout, claims: &Claims) {
        let settled = self.settled();
        let mut claimants: BTreeMap<IpAddr, BTreeSet<u32>> = BTreeMap::new();
        for (&ifindex, ranges) in &layout.pod_ranges {
            let routed = ranges
                .iter()
                .filter(|range| is_single(range))
                .map(IpNet::addr);
            let claimed = claims
                .get(&ifindex)
                .into_iter()
                .flatten()
                .copied()
                .filter(|address| {
                    let is_held = self
                        .by_address
                        .get(address)
                        .is_some_and(|owner| owner.ifindex == ifindex);
                    ranges.iter().any(|range| range.contains(address))
                        && (is_held || !settled.contains(&(ifindex, address.is_ipv4())))
                });
            for address in routed.chain(claimed) {
                claimants.entry(address).or_default().insert(ifindex);
            }
        }
        self.by_address
            .retain(|address, owner| match claimants.get(address) {
                Some(claimants) => claimants.contains(&owner.ifindex),
                // A pod on a bridge that drops its address is not thereby free to pick another.
                None => layout
                    .pod_ranges
                    .get(&owner.ifindex)
                    .is_some_and(|ranges| ranges.iter().any(|range| range.contains(address))),
            });
        for (address, claimants) in claimants {
            if let (1, Some(&ifindex), false) = (
                claimants.len(),
                claimants.first(),
                self.by_address.contains_key(&address),
            ) {
                self.next_generation = self
                    .next_generation
                    .wrapping_add(1)
                    .max(generation::FIRST_POD);
                self.by_address.insert(
                    address,
                    Owner {
                        ifindex,
                        generation: self.next_generation,
                    },
                );
            }
        }
    }
}

fn is_single(range: &IpNet) -> bool {
    range.prefix_len() == range.max_prefix_len()
}

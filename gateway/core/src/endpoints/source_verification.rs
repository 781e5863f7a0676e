//! Which pod's interface may use which source address.
//!
//! An interface keeps its addresses for as long as it exists, whatever becomes of the node's routes.
//! It gets them from the routes, from the container runtime's record, or else from the pod's network
//! namespace. A pod may be able to change that, so it counts only when first seen, and never takes an
//! address that another pod holds.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use byway_ebpf::flow::generation;
use ipnet::IpNet;

use super::{
    devices::{DeviceRoles, is_single},
    network::{has_family_of, is_link_local},
};

/// Addresses, by the index of the node's end of each pod's interface.
pub type Claims = BTreeMap<u32, Vec<IpAddr>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Owner {
    pub ifindex: u32,
    /// New each time an address changes hands.
    pub generation: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Owners {
    by_address: BTreeMap<IpAddr, Owner>,
    next_generation: u32,
}

/// What says that an interface has an address. A later one outweighs an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Authority {
    Namespace,
    Runtime,
    Route,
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
        self.by_address.iter().map(|(at, owner)| (*at, *owner))
    }

    pub fn of(&self, address: IpAddr) -> Option<Owner> {
        self.by_address.get(&address).copied()
    }

    /// The interfaces that lack an address which only their namespace can show. With no route, nothing
    /// says which families a pod has, so the second is awaited only while its interface `is_new`.
    pub fn awaited(&self, devices: &DeviceRoles, is_new: impl Fn(u32) -> bool) -> Vec<u32> {
        let settled = self.settled();
        let is_awaited = |&(&ifindex, ranges): &(&u32, &Vec<IpNet>)| {
            let lacks = |is_ipv4: bool| !settled.contains(&(ifindex, is_ipv4));
            match (&ranges[..], is_new(ifindex)) {
                ([], true) => lacks(true) || lacks(false),
                ([], false) => lacks(true) && lacks(false),
                _ => (ranges.iter()).any(|it| !is_single(it) && lacks(it.addr().is_ipv4())),
            }
        };
        let awaited = devices.pod_ranges.iter().filter(is_awaited);
        awaited.map(|(ifindex, _)| *ifindex).collect()
    }

    /// Each interface that has an address, and whether that is IPv4.
    fn settled(&self) -> BTreeSet<(u32, bool)> {
        self.iter()
            .map(|(address, owner)| (owner.ifindex, address.is_ipv4()))
            .collect()
    }

    /// `recorded` is the runtime's word, and `shown` what the namespaces have.
    pub fn update(&mut self, devices: &DeviceRoles, recorded: &Claims, shown: &Claims) {
        let claimants = self.claimants(devices, recorded, shown);
        self.by_address.retain(|address, owner| {
            let authorities = claimants.get(address);
            let own = authorities.and_then(|all| all.get(&owner.ifindex));
            let is_outweighed = (authorities.into_iter().flat_map(BTreeMap::values))
                .any(|other| other > own.unwrap_or(&Authority::Namespace));
            let record = recorded.get(&owner.ifindex).map_or(&[][..], Vec::as_slice);
            // The route to a new address of the node's may be read before the address is.
            let is_the_nodes = devices.node_ends.contains(&(owner.ifindex, *address));
            let is_contradicted = own.is_none()
                && (is_the_nodes || (has_family_of(address, record) && !record.contains(address)));
            devices.pod_ranges.contains_key(&owner.ifindex) && !is_outweighed && !is_contradicted
        });
        for (address, authorities) in claimants {
            let highest = authorities.values().max();
            let mut best = authorities.iter().filter(|(_, it)| Some(*it) == highest);
            if let (Some((&ifindex, _)), None) = (best.next(), best.next()) {
                self.by_address.entry(address).or_insert_with(|| {
                    let generation =
                        generation::FIRST_POD.max(self.next_generation.wrapping_add(1));
                    self.next_generation = generation;
                    Owner {
                        ifindex,
                        generation,
                    }
                });
            }
        }
    }

    /// For each interface and family, only the highest authority that names an address counts.
    fn claimants(
        &self,
        devices: &DeviceRoles,
        recorded: &Claims,
        shown: &Claims,
    ) -> BTreeMap<IpAddr, BTreeMap<u32, Authority>> {
        let settled = self.settled();
        let mut claimants: BTreeMap<IpAddr, BTreeMap<u32, Authority>> = BTreeMap::new();
        for (&ifindex, ranges) in &devices.pod_ranges {
            let of = |claims: &Claims| claims.get(&ifindex).cloned().unwrap_or_default();
            let routed = ranges.iter().filter(|it| is_single(it)).map(IpNet::addr);
            let mut shown = of(shown);
            shown.retain(|address| {
                (ranges.is_empty() || ranges.iter().any(|range| range.contains(address)))
                    && !is_link_local(*address)
                    && !settled.contains(&(ifindex, address.is_ipv4()))
            });
            let mut named = Vec::new();
            for (authority, mut addresses) in [
                (Authority::Route, routed.collect()),
                (Authority::Runtime, of(recorded)),
                (Authority::Namespace, shown),
            ] {
                addresses.retain(|address| !has_family_of(address, &named));
                for address in addresses {
                    let authorities = claimants.entry(address).or_default();
                    authorities.insert(ifindex, authority);
                    named.push(address);
                }
            }
        }
        claimants
    }
}

//! Virtual IPs: one for each name and family.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use byway_config::ids::id_of;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::Records;
use crate::endpoints::network::has_family_of;

/// How long after its last use an address is kept from every other name.
const TERM: Duration = Duration::from_secs(24 * 3600);
const PROBES: u128 = 4096;

/// A stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Leases {
    by_address: BTreeMap<IpAddr, Lease>,
    /// Those in the pools. One from a pool that has been changed is still routed, but no longer told.
    #[serde(skip)]
    by_name: BTreeMap<String, Vec<IpAddr>>,
    #[serde(skip)]
    pools: Vec<IpNet>,
    #[serde(skip)]
    counts: BTreeMap<Holder, usize>,
}

/// Whom a lease counts against, so that nobody can use the pool up.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Holder {
    #[default]
    #[serde(rename = "operator")]
    Administrator,
    Team(String),
    /// By generation.
    Pod(u32),
}

impl Holder {
    /// In addresses, of which a name has one in each family.
    fn limit(&self) -> usize {
        match self {
            Self::Administrator => usize::MAX,
            Self::Team(_) => 2 * 256,
            Self::Pod(_) => 2 * 8192,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
struct Lease {
    name: String,
    holder: Holder,
    /// In seconds of the clock that [`super::Names`] uses.
    until: u64,
}

impl Leases {
    /// Completes what was read from the state directory.
    pub fn resume(mut self, pools: &[IpNet]) -> Self {
        self.pools = pools.to_vec();
        self.by_name.clear();
        self.counts.clear();
        for (address, lease) in &self.by_address {
            *self.counts.entry(lease.holder.clone()).or_default() += 1;
            if pools.iter().any(|pool| pool.contains(address)) {
                let addresses = self.by_name.entry(lease.name.clone()).or_default();
                addresses.push(*address);
            }
        }
        self
    }

    pub fn of(&self, name: &str) -> &[IpAddr] {
        self.by_name.get(name).map_or(&[], Vec::as_slice)
    }

    /// A resolver that gives a virtual IP has heard it from byway, so its answer says nothing.
    pub fn refuse_echo(&self, records: Records) -> Result<Records, String> {
        let mut addresses = records.addresses.iter();
        if let Some(it) = addresses.find(|it| self.by_address.contains_key(it)) {
            return Err(format!("it gave {it}, which is byway's own virtual IP"));
        }
        Ok(records)
    }

    pub fn has_every_family(&self, name: &str) -> bool {
        self.pools.iter().all(|it| self.has_family_of(name, *it))
    }

    fn has_family_of(&self, name: &str, pool: IpNet) -> bool {
        has_family_of(&pool.addr(), self.of(name))
    }

    pub fn to_map(&self) -> BTreeMap<IpAddr, String> {
        self.iter().map(|(at, it)| (at, it.to_owned())).collect()
    }

    pub fn iter(&self) -> impl Iterator<Item = (IpAddr, &str)> {
        self.by_address.iter().map(|(at, it)| (*at, &*it.name))
    }

    /// Gives `name` an address from each pool that has room, and returns whether it gained one.
    ///
    /// The first choice follows from the name, so it is mostly the same on every node and after a reboot.
    pub fn grant(
        &mut self,
        name: &str,
        holder: Holder,
        now: Duration,
        is_unfit: impl Fn(IpAddr) -> bool,
    ) -> bool {
        let mut has_gained = false;
        for pool in self.pools.clone() {
            if self.has_family_of(name, pool) || self.counts.get(&holder) >= Some(&holder.limit()) {
                continue;
            }
            let mut choices =
                (0..PROBES).filter_map(|attempt| nth(pool, u128::from(id_of(name)) + attempt));
            if let Some(address) = choices
                .find(|address| !self.by_address.contains_key(address) && !is_unfit(*address))
            {
                let lease = Lease {
                    name: name.to_owned(),
                    holder: holder.clone(),
                    until: (now + TERM).as_secs(),
                };
                self.by_address.insert(address, lease);
                let addresses = self.by_name.entry(name.to_owned()).or_default();
                addresses.push(address);
                *self.counts.entry(holder.clone()).or_default() += 1;
                has_gained = true;
            }
        }
        has_gained
    }

    /// Renews the leases that are in use, and drops those whose term is over.
    pub fn review(&mut self, now: Duration, is_in_use: impl Fn(&str, IpAddr) -> bool) {
        let renewed = (now + TERM).as_secs();
        self.by_address.retain(|address, lease| {
            let is_told = self.pools.iter().any(|pool| pool.contains(address));
            lease.until = if is_in_use(if is_told { &lease.name } else { "" }, *address) {
                renewed
            } else {
                lease.until.min(renewed)
            };
            lease.until > now.as_secs()
        });
        let pools = std::mem::take(&mut self.pools);
        *self = std::mem::take(self).resume(&pools);
    }
}

/// Counts round the pool, less its first and last address.
fn nth(pool: IpNet, position: u128) -> Option<IpAddr> {
    let size = 1u128 << (pool.max_prefix_len() - pool.prefix_len()).min(64);
    let offset = 1 + position.checked_rem(size.checked_sub(2)?)?;
    Some(match pool.network() {
        IpAddr::V4(first) => Ipv4Addr::from_bits(first.to_bits() + offset as u32).into(),
        IpAddr::V6(first) => Ipv6Addr::from_bits(first.to_bits() + offset).into(),
    })
}

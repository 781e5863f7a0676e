//! Virtual IPs: one for each name and family.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use byway_config::ids::id_of;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::{Record, Records};
use crate::endpoints::network::has_family_of;

/// How long after its last use an address is kept from every other name.
const TERM: Duration = Duration::from_secs(24 * 3600);
/// A lease is renewed no more often than this, so it lasts that much longer.
const RENEWAL: Duration = Duration::from_secs(3600);
const RENEWALS_PER_REVIEW: usize = 2048;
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
    /// Those from a pool that has been changed.
    #[serde(skip)]
    former: BTreeMap<String, Vec<IpAddr>>,
    #[serde(skip)]
    changes: BTreeMap<IpAddr, bool>,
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
pub struct Lease {
    name: String,
    holder: Holder,
    /// In seconds of the clock that [`super::Names`] uses.
    until: u64,
}

impl Leases {
    /// Completes what was read from the state directory.
    pub fn resume(mut self, pools: &[IpNet]) -> Self {
        let leases = std::mem::take(&mut self.by_address);
        self = Self {
            pools: pools.to_vec(),
            ..Self::default()
        };
        for (address, lease) in leases {
            self.insert(address, lease);
        }
        self
    }

    fn insert(&mut self, address: IpAddr, lease: Lease) {
        *self.counts.entry(lease.holder.clone()).or_default() += 1;
        let by_name = if self.is_in_pool(address) {
            &mut self.by_name
        } else {
            &mut self.former
        };
        by_name.entry(lease.name.clone()).or_default().push(address);
        self.by_address.insert(address, lease);
    }

    fn add(&mut self, address: IpAddr, name: &str, holder: Holder, now: Duration) {
        let (name, until) = (name.to_owned(), (now + TERM + RENEWAL).as_secs());
        self.insert(
            address,
            Lease {
                name,
                holder,
                until,
            },
        );
        self.changes.insert(address, true);
    }

    /// From the log, before [`resume`](Self::resume).
    pub(super) fn restore(&mut self, address: IpAddr, lease: Option<Lease>) {
        self.by_address.remove(&address);
        self.by_address.extend(lease.map(|it| (address, it)));
    }

    pub(super) fn recover(&mut self, address: IpAddr, name: &str, now: Duration) {
        if !self.by_address.contains_key(&address) {
            self.add(address, name, Holder::Administrator, now);
        }
    }

    pub fn is_in_pool(&self, address: IpAddr) -> bool {
        self.pools.iter().any(|pool| pool.contains(&address))
    }

    /// For each lease that has changed, whether it has begun or ended, and was not only renewed.
    pub fn take_changes(&mut self) -> BTreeMap<IpAddr, bool> {
        std::mem::take(&mut self.changes)
    }

    pub fn record(&self, address: IpAddr) -> Record {
        let lease = self.by_address.get(&address).cloned();
        Record::Lease { address, lease }
    }

    pub fn name_at(&self, address: IpAddr) -> Option<&str> {
        self.by_address.get(&address).map(|it| &*it.name)
    }

    /// Also those that are no longer told.
    pub fn all_of(&self, name: &str) -> impl Iterator<Item = IpAddr> {
        self.of(name)
            .iter()
            .chain(self.former.get(name).into_iter().flatten())
            .copied()
    }

    pub fn within(&self, prefix: IpNet) -> impl Iterator<Item = IpAddr> {
        self.by_address
            .range(prefix.network()..=prefix.broadcast())
            .map(|(address, _)| *address)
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
                self.add(address, name, holder.clone(), now);
                has_gained = true;
            }
        }
        has_gained
    }

    /// Renews the leases that are in use, and drops those whose term is over.
    pub fn review(&mut self, now: Duration, is_in_use: impl Fn(&str, IpAddr) -> bool) {
        let (count, mut renewals_left) = (self.by_address.len(), RENEWALS_PER_REVIEW);
        self.by_address.retain(|address, lease| {
            let is_told = self.pools.iter().any(|pool| pool.contains(address));
            let renewed = (now + TERM + RENEWAL).as_secs();
            // A later deadline was set before a reboot.
            lease.until = lease.until.min(renewed);
            let is_due = lease.until <= now.as_secs()
                || (lease.until <= (now + TERM).as_secs() && renewals_left > 0);
            if is_due && is_in_use(if is_told { &lease.name } else { "" }, *address) {
                (lease.until, renewals_left) = (renewed, renewals_left.saturating_sub(1));
                self.changes.entry(*address).or_insert(false);
            }
            let stays = lease.until > now.as_secs();
            self.changes.extend((!stays).then_some((*address, true)));
            stays
        });
        if self.by_address.len() < count {
            let (pools, changes) = (self.pools.clone(), self.take_changes());
            *self = Self {
                changes,
                ..std::mem::take(self).resume(&pools)
            };
        }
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

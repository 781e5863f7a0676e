//! How many names and addresses a pod, or all teams, may make the agent hold.
//!
//! Past a limit, what is new is refused. Nothing is evicted, since a pod may hold any address.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use super::{Learned, Name, Names};

/// In each family, so that no DNS server decides how long an answer is.
const MAX_CURRENT: usize = 512;
/// For all of one pod's names, and for all teams' together.
const MAX_ADDRESSES: usize = 32_768;
const MAX_ADDRESSES_IN_ALL: usize = 500_000;
/// What each name may have whatever the others do.
const FEW: usize = 8;
pub const MAX_LEARNED_PER_POD: usize = 4096;
pub const MAX_LEARNED: usize = 50_000;

/// The pod that asked for a name, or else whether only teams spell it out.
type Owner = (Option<u32>, bool);
const ADMINISTRATOR: Owner = (None, false);

fn owner_of(entry: &Name) -> Owner {
    let asker = entry.learned.map(|it| it.asker);
    (asker, asker.is_none() && entry.mention.is_only_teams)
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Counts {
    names: BTreeMap<Owner, usize>,
    addresses: BTreeMap<Owner, usize>,
    learned: usize,
    all_addresses: usize,
    /// The last key that had no room for an address, and when.
    refused: Option<(String, Duration)>,
}

impl Counts {
    pub fn of(entries: &BTreeMap<String, Name>) -> Self {
        let mut counts = Self::default();
        for entry in entries.values() {
            *counts.names.entry(owner_of(entry)).or_default() += 1;
            counts.learned += usize::from(entry.learned.is_some());
            counts.add_addresses(owner_of(entry), entry.address_count());
        }
        counts
    }

    fn add_addresses(&mut self, owner: Owner, count: usize) {
        *self.addresses.entry(owner).or_default() += count;
        self.all_addresses += count;
    }

    pub fn learned_by(&self, asker: u32) -> usize {
        self.names.get(&(Some(asker), false)).copied().unwrap_or(0)
    }

    pub fn spelt_out(&self, by_teams: bool) -> usize {
        self.names.get(&(None, by_teams)).copied().unwrap_or(0)
    }
}

impl Names {
    /// Makes an entry for a name that `asker` is the first to want. False if it has no room for one.
    pub(super) fn learn(&mut self, key: &str, asker: u32) -> bool {
        let counts = &mut self.counts;
        if counts.learned >= MAX_LEARNED || counts.learned_by(asker) >= MAX_LEARNED_PER_POD {
            return false;
        }
        let entry = Name {
            learned: Some(Learned { until: 0, asker }),
            ..Name::default()
        };
        *counts.names.entry(owner_of(&entry)).or_default() += 1;
        counts.learned += 1;
        self.entries.insert(key.to_owned(), entry);
        true
    }

    /// The generations of the pods that may learn no more names.
    pub fn over_quota(&self) -> impl Iterator<Item = u32> {
        let is_full = self.counts.learned >= MAX_LEARNED;
        let counts = self
            .counts
            .names
            .iter()
            .filter(move |it| is_full || *it.1 >= MAX_LEARNED_PER_POD);
        counts.filter_map(|((asker, _), _)| asker.filter(|it| *it != 0))
    }

    /// The last key that had no room for a new address, and when.
    pub fn last_refused(&self) -> Option<&(String, Duration)> {
        self.counts.refused.as_ref()
    }

    /// Forgets a name that was asked for and turned out to have nothing, so that it uses no quota.
    pub fn forget_if_empty(&mut self, key: &str) {
        let is_empty =
            |it: &&Name| it.learned.is_some() && it.address_count() == 0 && !it.is_being_resolved;
        if let Some(owner) = self.get(key).filter(is_empty).map(owner_of) {
            self.entries.remove(key);
            self.note_change(key, []);
            let count = self.counts.names.entry(owner).or_default();
            *count = count.saturating_sub(1);
            self.counts.learned = self.counts.learned.saturating_sub(1);
        }
    }

    /// Leaves in `addresses` those that `key` has or has room for, and gives the new ones.
    pub(super) fn admit(
        &mut self,
        key: &str,
        addresses: &mut Vec<IpAddr>,
        now: Duration,
    ) -> Vec<IpAddr> {
        let Some(entry) = self.entries.get(key) else {
            addresses.clear();
            return Vec::new();
        };
        addresses.truncate(MAX_CURRENT);
        let (owner, counts) = (owner_of(entry), &mut self.counts);
        let is_over = counts.all_addresses > MAX_ADDRESSES_IN_ALL
            || (owner != ADMINISTRATOR && counts.addresses.get(&owner) > Some(&MAX_ADDRESSES));
        let room = if is_over {
            FEW.saturating_sub(entry.address_count())
        } else {
            MAX_CURRENT
        };
        let mut gained = Vec::new();
        addresses.retain(|address| {
            if entry.has(*address) || gained.contains(address) {
                return true;
            }
            let fits = gained.len() < room;
            if fits {
                gained.push(*address);
            } else {
                counts.refused = Some((key.to_owned(), now));
            }
            fits
        });
        counts.add_addresses(owner, gained.len());
        gained
    }

    pub(super) fn recount(&mut self) {
        self.counts = Counts {
            refused: self.counts.refused.take(),
            ..Counts::of(&self.entries)
        };
    }
}

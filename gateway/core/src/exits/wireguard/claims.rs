//! Which Leases a node asks for, and which it gives back.
//!
//! A Lease never lapses: a node whose agent is dead, or cut off, is still using its key.

use std::collections::{BTreeMap, BTreeSet};

use byway_config::ids::id_of;

use super::{Held, KeyId};

/// What one exit could use.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    pub offered: BTreeSet<KeyId>,
    pub in_use: Option<KeyId>,
    /// What the file of the key in use holds now.
    pub successor: Option<KeyId>,
    /// False while the pool may have keys that are not known.
    pub is_whole: bool,
}

impl Demand {
    pub fn of_unread_pool(held: Option<&Held>) -> Self {
        let in_use = held.map(|held| held.key);
        Self {
            offered: in_use.into_iter().collect(),
            in_use,
            ..Self::default()
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Holder {
    pub node: String,
    pub node_uid: String,
    pub exit: String,
}

pub type Holders = BTreeMap<KeyId, Holder>;

/// Those of one node, by exit.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Demands(pub BTreeMap<String, Demand>);

impl Demands {
    /// The keys to try first, in order, with no need to know what other nodes hold. `own` is this
    /// node's Leases, and `granted` what its exits have been given.
    pub fn preferred(
        &self,
        exit: &str,
        own: &Holders,
        granted: &BTreeMap<String, KeyId>,
    ) -> Vec<KeyId> {
        let Some(demand) = self.0.get(exit) else {
            return Vec::new();
        };
        let leased = own.iter().filter(|(_, holder)| holder.exit == exit);
        // Those of an exit that has been renamed.
        let inherited = (own.iter()).filter(|(_, holder)| !self.0.contains_key(&holder.exit));
        let mut seen = BTreeSet::new();
        (demand.in_use.into_iter())
            .chain(leased.map(|(key, _)| *key))
            .chain(demand.successor)
            .chain(inherited.map(|(key, _)| *key))
            .filter(|key| self.is_open_to(exit, *key, granted) && seen.insert(*key))
            .collect()
    }

    /// The keys with no Lease, in an order of this node's own, so that nodes seldom race for one.
    pub fn free(
        &self,
        exit: &str,
        node: &str,
        all: &Holders,
        granted: &BTreeMap<String, KeyId>,
    ) -> Vec<KeyId> {
        let offered = self.0.get(exit).into_iter().flat_map(|it| &it.offered);
        let is_free = |key: &KeyId| !all.contains_key(key) && self.is_open_to(exit, *key, granted);
        let mut free: Vec<KeyId> = offered.copied().filter(is_free).collect();
        free.sort_by_cached_key(|key| id_of(&format!("{node}/{key}")));
        free
    }

    fn is_open_to(&self, exit: &str, key: KeyId, granted: &BTreeMap<String, KeyId>) -> bool {
        self.0.iter().all(|(name, demand)| {
            if name == exit {
                demand.offered.contains(&key)
            } else {
                demand.in_use != Some(key) && granted.get(name) != Some(&key)
            }
        })
    }

    /// Whether to give back this node's Lease of `key`, which no device has any more.
    pub fn can_spare(
        &self,
        key: KeyId,
        holder: &Holder,
        granted: &BTreeMap<String, KeyId>,
    ) -> bool {
        let may_want = |(name, demand): (&String, &Demand)| match granted.get(name) {
            _ if demand.in_use == Some(key) => true,
            Some(grant) => *grant == key,
            // After a reboot, the Lease is all that remembers which key was this node's.
            None => !demand.is_whole && *name == holder.exit,
        };
        !self.0.iter().any(may_want)
    }
}

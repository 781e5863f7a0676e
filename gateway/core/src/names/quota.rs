//! How many names and addresses a pod, or all teams, may make the agent hold.

use super::{Learned, Name, Names, Resolution};

/// For each name, so that no DNS server decides how much memory the agent takes.
const MAX_CURRENT: usize = 512;
pub(super) const MAX_RETIRED: usize = 1024;
/// For all of one pod's names, and for all teams' together. Past it a name keeps only a few.
const MAX_ADDRESSES: usize = 32_768;
const FEW: usize = 8;
/// Past these, new names are refused. None is evicted, since a pod may hold its address.
pub const MAX_LEARNED_PER_POD: usize = 4096;
pub const MAX_LEARNED: usize = 50_000;

impl Names {
    pub(super) fn count_learned(&mut self) {
        self.learned_by.clear();
        for learned in self.entries.values().filter_map(|entry| entry.learned) {
            *self.learned_by.entry(learned.asker).or_default() += 1;
        }
    }

    /// Makes an entry for a name that `asker` is the first to want. False if it has no room for one.
    pub(super) fn learn(&mut self, key: &str, asker: u32) -> bool {
        let is_full = self.is_full();
        let count = self.learned_by.entry(asker).or_default();
        if is_full || *count >= MAX_LEARNED_PER_POD {
            return false;
        }
        *count += 1;
        let entry = Name {
            learned: Some(Learned { until: 0, asker }),
            ..Name::default()
        };
        self.entries.insert(key.to_owned(), entry);
        true
    }

    fn is_full(&self) -> bool {
        self.learned_by.values().sum::<usize>() >= MAX_LEARNED
    }

    /// The generations of the pods that may learn no more names.
    pub fn over_quota(&self) -> impl Iterator<Item = u32> {
        let is_full = self.is_full();
        let counts = self.learned_by.iter().filter(move |(asker, count)| {
            **asker != 0 && (is_full || **count >= MAX_LEARNED_PER_POD)
        });
        counts.map(|(asker, _)| *asker)
    }

    /// Forgets a name that was asked for and turned out to have nothing, so that it uses no quota.
    pub fn forget_if_empty(&mut self, key: &str) {
        let is_empty = |entry: &&Name| {
            entry.current.is_empty() && entry.retired.is_empty() && !entry.is_being_resolved
        };
        if let Some(learned) = self.get(key).filter(is_empty).and_then(|it| it.learned) {
            self.entries.remove(key);
            let count = self.learned_by.entry(learned.asker).or_default();
            *count = count.saturating_sub(1);
        }
    }

    /// How many current and retired addresses `key` may have, in view of its owner's other names.
    pub(super) fn allowance(&self, key: &str, resolution: &Resolution) -> (usize, usize) {
        let owner = |entry: &Name| (entry.learned.map(|it| it.asker), entry.is_only_teams);
        let has_many = resolution
            .iter()
            .flatten()
            .any(|it| it.addresses.len() > FEW);
        let large = self
            .get(key)
            .filter(|it| has_many || it.retired.len() > FEW);
        let is_over = large.map(owner).is_some_and(|ours| {
            let owned = self.entries.values().filter(|entry| owner(entry) == ours);
            let held = owned.map(|entry| entry.current.len() + entry.retired.len());
            ours != (None, false) && held.sum::<usize>() > MAX_ADDRESSES
        });
        if is_over {
            (FEW, FEW)
        } else {
            (MAX_CURRENT, MAX_RETIRED)
        }
    }
}

//! What is known of names: those that routes mention, and those that pods ask for under a wildcard.
//!
//! Nothing that one query or one lookup causes takes a pass over all names, unless it changes a route's `to`.

mod answers;
mod choice;
mod entry;
mod expiry;
mod index;
mod leases;
mod quota;
mod recovery;
mod report;
mod store;
mod tracking;

use std::{
    collections::{BTreeMap, BTreeSet},
    mem::{replace, take},
    net::IpAddr,
    time::Duration,
};

use byway_config::{
    ids::id_of,
    matching::{Answers, split_key},
};
use serde::{Deserialize, Serialize};

pub(crate) use self::answers::key_of;
pub use self::{
    answers::{Directory, Reply, Told, addresses_in},
    choice::{FailedOver, Upstream},
    entry::{Learned, Name, Records, Resolution},
    index::{Mentions, NameIndex, REVERSE_ZONES, Scope, own_reverse_zones},
    leases::{Holder, Leases},
    quota::{MAX_LEARNED, MAX_LEARNED_PER_POD},
    recovery::Remains,
    store::{NameStore, Record},
};
use self::{entry::LATEST_REFRESH, quota::Counts};

/// While tailscaled starts, MagicDNS says of every name that it is none of its business.
const LONGEST_START: Duration = Duration::from_secs(300);
/// Names whose answers do not change are refreshed no faster than this, in all.
const STEADY_REFRESHES_PER_SECOND: u64 = 40;

/// By [`Route::key_of`](byway_config::Route::key_of). Times are durations on a clock that never goes
/// back. A stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Names {
    entries: BTreeMap<String, Name>,
    /// How long an address stays routed after its last use, since clients cache past the TTL.
    #[serde(skip)]
    grace: Duration,
    #[serde(skip)]
    counts: Counts,
    /// The spelt-out names that wait for their next lookup.
    #[serde(skip)]
    due: BTreeSet<(Duration, String)>,
    /// The administrator's names of which nothing is known yet, not even a failure.
    #[serde(skip)]
    unsettled: BTreeSet<String>,
    #[serde(skip)]
    changes: Changes,
    /// Some of `changes` are addresses that a pod is about to be told.
    #[serde(skip)]
    has_new_addresses: bool,
}

/// For each key whose entry has changed, the addresses that it has gained or lost.
pub type Changes = BTreeMap<String, BTreeSet<IpAddr>>;

/// What a query must wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    Nothing,
    /// A lookup that is running.
    Running,
    /// A lookup that the caller is to start.
    Lookup,
    /// Nothing, but the caller is to start a lookup.
    Refresh,
    OverQuota,
}

impl From<Answers> for Names {
    fn from(answers: Answers) -> Self {
        let entry = |(key, current)| {
            (
                key,
                Name {
                    current,
                    ..Name::default()
                },
            )
        };
        Self {
            entries: answers.into_iter().map(entry).collect(),
            ..Self::default()
        }
    }
}

impl Names {
    /// Completes what was read from the state directory.
    pub fn resume(mut self, grace: Duration) -> Self {
        self.grace = grace;
        self.recount();
        self
    }

    pub fn get(&self, key: &str) -> Option<&Name> {
        self.entries.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Name)> {
        self.entries.iter()
    }

    pub fn is_target(&self, key: &str) -> bool {
        self.get(key).is_some_and(|it| it.mention.is_target)
    }

    /// Whether the exit's own resolver gave its addresses, and has not disowned it for long since.
    pub fn is_behind_exit(&self, key: &str, now: Duration) -> bool {
        let is_recent = |since: Duration| now < since + LONGEST_START;
        self.get(key)
            .is_some_and(|it| it.is_behind_exit && it.failing_since.is_none_or(is_recent))
    }

    pub fn is_only_teams(&self, key: &str) -> bool {
        self.get(key).is_some_and(|it| it.mention.is_only_teams)
    }

    pub fn has_new_addresses(&self) -> bool {
        self.has_new_addresses
    }

    pub fn take_changes(&mut self) -> Changes {
        self.has_new_addresses = false;
        take(&mut self.changes)
    }

    fn note_change(&mut self, key: &str, addresses: impl IntoIterator<Item = IpAddr>) {
        self.changes
            .entry(key.to_owned())
            .or_default()
            .extend(addresses);
    }

    /// The keys to look up now. Each is returned once, until its resolution is recorded.
    pub fn take_due(&mut self, now: Duration) -> Vec<String> {
        let mut keys = Vec::new();
        while self.next_due().is_some_and(|at| at <= now) {
            keys.extend(self.due.pop_first().map(|(_, key)| key));
        }
        keys.retain(|key| {
            let entry = self.entries.get_mut(key);
            entry.is_some_and(|it| !replace(&mut it.is_being_resolved, true))
        });
        keys
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.due.first().map(|(at, _)| *at)
    }

    /// Notes that `asker` wants `key` answered.
    pub fn demand(&mut self, key: &str, asker: u32, needs_lookup: bool, now: Duration) -> Demand {
        if !self.entries.contains_key(key) && !self.learn(key, asker) {
            return Demand::OverQuota;
        }
        let Some(entry) = self.entries.get_mut(key) else {
            return Demand::Nothing;
        };
        if let Some(learned) = &mut entry.learned {
            learned.until = (now + LATEST_REFRESH.min(self.grace) + self.grace).as_secs();
            self.changes.entry(key.to_owned()).or_default();
            if !needs_lookup {
                entry.fresh_until = now + LATEST_REFRESH.min(self.grace);
            }
        } else if !needs_lookup && !entry.is_kept_fresh() {
            entry.fresh_until = entry.refresh_at;
        }
        let is_stale = if entry.is_kept_fresh() {
            !entry.has_been_tried
        } else {
            entry.fresh_until <= now
        };
        // Another route's wildcard may want what a proxy's route spells out.
        entry.mention.is_left_to_proxies &= !needs_lookup;
        if !needs_lookup || !is_stale {
            return Demand::Nothing;
        }
        // Through an outage nobody waits: the last addresses serve while the lookup is tried again.
        let can_wait = !entry.is_failing() || entry.current.is_empty();
        match replace(&mut entry.is_being_resolved, true) {
            true if can_wait => Demand::Running,
            true => Demand::Nothing,
            false if can_wait => Demand::Lookup,
            false => Demand::Refresh,
        }
    }

    /// Returns whether the addresses, or what must be reported, changed.
    pub fn record(&mut self, key: &str, mut resolution: Resolution, now: Duration) -> bool {
        let mut gained = Vec::new();
        for found in resolution.iter_mut().flatten() {
            let is_ipv4 = found.addresses.first().map(IpAddr::is_ipv4);
            gained.extend(self.admit(key, &mut found.addresses, now));
            // With room for none of the new addresses, pods are still told the last ones.
            if let (Some(entry), []) = (self.get(key), &found.addresses[..]) {
                found.addresses.extend(
                    entry
                        .current
                        .iter()
                        .filter(|it| Some(it.is_ipv4()) == is_ipv4),
                );
            }
        }
        let Some(entry) = self.entries.get_mut(key) else {
            return false;
        };
        let stored = |it: &Name| (it.exists, it.has_failed, it.is_behind_exit);
        let (current, before) = (entry.current.clone(), stored(entry));
        let was_kept_fresh = entry.is_kept_fresh();
        let reported = (entry.failure.clone(), entry.has_been_tried);
        entry.take_in(resolution, now, self.grace);
        let has_moved = current != entry.current;
        let is_news = entry.learned.is_none() && reported != (entry.failure.clone(), true);
        let must_store = has_moved || before != stored(entry);
        if entry.learned.is_none() {
            self.due.remove(&(entry.refresh_at, key.to_owned()));
            entry.refresh_at = entry.fresh_until;
            if (current.is_empty() || !has_moved) && !entry.mention.is_target {
                let count = self.counts.spelt_out(entry.mention.is_only_teams);
                entry.refresh_at = entry.refresh_at.max(steady_refresh(key, count, now));
            }
            self.due.insert((entry.refresh_at, key.to_owned()));
            self.unsettled.remove(key);
        }
        if must_store || was_kept_fresh != entry.is_kept_fresh() {
            self.note_change(key, gained);
        }
        has_moved || is_news
    }

    /// Routes what a resolver has told a pod for `key`, and leaves in `addresses` what there is room for.
    pub fn note_told(&mut self, key: &str, addresses: &mut Vec<IpAddr>, now: Duration) {
        let gained = self.admit(key, addresses, now);
        let Some(entry) = self.entries.get_mut(key) else {
            return;
        };
        let others = addresses.iter().filter(|it| !entry.current.contains(it));
        entry
            .retired
            .extend(others.map(|it| (*it, (now + self.grace).as_secs())));
        if !gained.is_empty() {
            self.has_new_addresses = true;
            self.note_change(key, gained);
        }
    }

    /// Every address that a client may hold for each name.
    pub fn routed(&self) -> Answers {
        let all = |(key, it): (&String, &Name)| (key.clone(), it.routed().collect());
        self.iter().map(all).collect()
    }
}

/// One of `count` names' turn. It is a whole second, so that lookups go in batches.
fn steady_refresh(key: &str, count: usize, now: Duration) -> Duration {
    let round = count as u64 / STEADY_REFRESHES_PER_SECOND;
    let spread = id_of(split_key(key).0) % (round + 1);
    Duration::from_secs(now.as_secs() + round / 2 + spread)
}

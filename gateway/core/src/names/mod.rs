//! What is known of names: those that routes mention, and those that pods ask for under a wildcard.

mod answers;
mod choice;
mod expiry;
mod index;
mod leases;
mod quota;
mod report;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use byway_config::{
    Route, Server,
    matching::{Answers, split_key},
};
use serde::{Deserialize, Serialize};

pub(crate) use self::answers::key_of;
use self::quota::MAX_RETIRED;
pub use self::{
    answers::{Directory, Reply, Told, addresses_in},
    choice::{FailedOver, Upstream},
    index::{NameIndex, Scope},
    leases::{Holder, Leases},
    quota::{MAX_LEARNED, MAX_LEARNED_PER_POD},
};

const SOONEST_REFRESH: Duration = Duration::from_secs(1);
const LATEST_REFRESH: Duration = Duration::from_secs(30);
/// It doubles each time that a lookup brings nothing.
const RETRY: Duration = Duration::from_secs(2);
const LATEST_RETRY_AFTER_FAILURE: Duration = Duration::from_secs(8);

/// By [`Route::key_of`]. Times are durations on a clock that never goes back. A stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Names {
    entries: BTreeMap<String, Name>,
    /// How long an address stays routed after its name has lost it, since clients cache past the TTL.
    #[serde(skip)]
    grace: Duration,
    #[serde(skip)]
    learned_by: BTreeMap<u32, usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Name {
    pub current: BTreeSet<IpAddr>,
    /// Until which second each stays routed.
    pub retired: BTreeMap<IpAddr, u64>,
    /// Set if no route mentions it. It is then looked up only when it is asked for.
    pub learned: Option<Learned>,
    /// `None` until a resolver has said.
    pub exists: Option<bool>,
    pub ttl: u32,
    /// For IPv4 and IPv6: every lookup has failed since the name last had no address.
    pub has_failed: [bool; 2],
    #[serde(skip)]
    pub fresh_until: Duration,
    #[serde(skip)]
    is_being_resolved: bool,
    #[serde(skip)]
    is_only_teams: bool,
    /// Only proxies need to resolve it, so it is never looked up here.
    #[serde(skip)]
    is_left_to_proxies: bool,
    #[serde(skip)]
    fruitless_lookups: u32,
    #[serde(skip)]
    has_been_tried: bool,
    #[serde(skip)]
    failure: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Learned {
    /// The second at which it is forgotten.
    pub until: u64,
    /// The generation of the pod that first asked.
    pub asker: u32,
}

/// What a resolver said about one family of a name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Records {
    pub exists: bool,
    pub addresses: Vec<IpAddr>,
    pub ttl: Option<Duration>,
}

/// The outcomes for IPv4 and IPv6, or why there is none.
pub type Resolution = [Result<Records, String>; 2];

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

impl Names {
    /// Completes what was read from the state directory.
    pub fn resume(mut self, grace: Duration) -> Self {
        self.grace = grace;
        self.count_learned();
        self
    }

    pub fn get(&self, key: &str) -> Option<&Name> {
        self.entries.get(key)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Name)> {
        self.entries.iter()
    }

    /// Keeps the names of `routes` fresh. One that they no longer spell out lasts for the grace if
    /// they still match it, as when a wildcard has taken it over.
    pub fn track<'a>(
        &mut self,
        routes: impl IntoIterator<Item = &'a Route> + Clone,
        now: Duration,
    ) {
        let mut wanted: BTreeMap<String, (bool, bool)> = BTreeMap::new();
        for route in routes.clone() {
            for key in route.keys() {
                let is_left_to_proxy = route.leaves_names_to_proxy() && !route.excepts(&key);
                let (is_only_teams, is_left_to_proxies) = wanted.entry(key).or_insert((true, true));
                *is_only_teams &= route.team.is_some();
                *is_left_to_proxies &= is_left_to_proxy;
            }
        }
        let spelt_out: BTreeSet<&str> = wanted.keys().map(|key| split_key(key).0).collect();
        let mut wildcards = Vec::from_iter(routes.into_iter().flat_map(|route| &route.matches));
        wildcards.retain(|it| it.wildcard_base().is_some());
        let leaving = Learned {
            until: (now + self.grace).as_secs(),
            asker: 0,
        };
        let mut room =
            MAX_LEARNED_PER_POD.saturating_sub(self.learned_by.get(&0).copied().unwrap_or(0));
        self.entries.retain(|key, entry| {
            if entry.learned.is_some() || wanted.contains_key(key) {
                return true;
            }
            let name = split_key(key).0;
            let is_matched =
                spelt_out.contains(name) || wildcards.iter().any(|wildcard| wildcard.covers(name));
            let is_kept = is_matched && (room > 0 || !entry.is_only_teams);
            room = room.saturating_sub(is_kept.into());
            entry.learned = Some(leaving);
            is_kept
        });
        for (key, (is_only_teams, is_left_to_proxies)) in wanted {
            let entry = self.entries.entry(key).or_default();
            (entry.learned, entry.is_only_teams) = (None, is_only_teams);
            entry.is_left_to_proxies = is_left_to_proxies;
        }
        self.count_learned();
    }

    /// Remembers where each `to` has led, so that an address which pods were told stays routed
    /// after an edit. Returns whether that changed.
    pub fn follow_targets(&mut self, routes: &[Route], now: Duration) -> bool {
        let mut has_changed = false;
        for route in routes.iter().filter(|route| route.tells_real_addresses()) {
            let targets: Vec<IpAddr> = match route.to_server() {
                Some(Server::Address(address)) => vec![*address],
                Some(Server::Name(name)) => {
                    let entry = self.get(&route.key_of(name));
                    entry
                        .into_iter()
                        .flat_map(|it| it.current.clone())
                        .collect()
                }
                None if self.entries.contains_key(&route.targets_key()) => Vec::new(),
                None => continue,
            };
            let entry = self.entries.entry(route.targets_key()).or_default();
            has_changed |= !entry.current.iter().eq(&targets);
            entry.learned = Some(Learned {
                until: (now + self.grace).as_secs(),
                asker: 0,
            });
            entry.replace(|_| true, &targets, now + self.grace, MAX_RETIRED);
        }
        has_changed
    }

    /// The keys to look up now. Each is returned once, until its resolution is recorded.
    pub fn take_due(&mut self, now: Duration) -> Vec<String> {
        let mut due = Vec::new();
        for (key, entry) in &mut self.entries {
            if entry.due_at().is_some_and(|at| at <= now) {
                entry.is_being_resolved = true;
                due.push(key.clone());
            }
        }
        due
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.entries.values().filter_map(Name::due_at).min()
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
            if !needs_lookup {
                entry.fresh_until = now + LATEST_REFRESH.min(self.grace);
            }
        }
        let is_stale = if entry.learned.is_some() {
            entry.fresh_until <= now
        } else {
            !entry.has_been_tried
        };
        // Another route's wildcard may want what a proxy's route spells out.
        entry.is_left_to_proxies &= !needs_lookup;
        if !needs_lookup || !is_stale {
            return Demand::Nothing;
        }
        // Through an outage nobody waits: the last addresses serve while the lookup is tried again.
        let can_wait = entry.failure.is_none() || entry.current.is_empty();
        match std::mem::replace(&mut entry.is_being_resolved, true) {
            true if can_wait => Demand::Running,
            true => Demand::Nothing,
            false if can_wait => Demand::Lookup,
            false => Demand::Refresh,
        }
    }

    /// Returns whether the addresses, or what must be reported, changed. A family that could not be
    /// resolved keeps its last addresses.
    pub fn record(&mut self, key: &str, resolution: Resolution, now: Duration) -> bool {
        let (max_current, max_retired) = self.allowance(key, &resolution);
        let Some(entry) = self.entries.get_mut(key) else {
            return false;
        };
        let failure = entry.failure.take();
        let before = (entry.current.clone(), failure, entry.has_been_tried);
        let (mut refresh, mut exists) = (LATEST_REFRESH, None);
        for (family, outcome) in resolution.into_iter().enumerate() {
            let is_ipv4 = family == 0;
            entry.has_failed[family] =
                outcome.is_err() && (entry.has_failed[family] || before.0.is_empty());
            match outcome {
                Ok(mut found) => {
                    refresh = refresh.min(found.ttl.unwrap_or(LATEST_REFRESH));
                    exists = exists.max(Some(found.exists));
                    found.addresses.truncate(max_current);
                    let in_family = |address: &IpAddr| address.is_ipv4() == is_ipv4;
                    entry.replace(in_family, &found.addresses, now + self.grace, max_retired);
                }
                Err(failure) => entry.failure = Some(failure),
            }
        }
        entry.ttl = refresh.as_secs() as u32;
        if entry.current.is_empty() || entry.failure.is_some() {
            refresh = refresh.min(RETRY * (1 << entry.fruitless_lookups));
            if entry.failure.is_some() {
                refresh = refresh.min(LATEST_RETRY_AFTER_FAILURE);
            }
            entry.fruitless_lookups = (entry.fruitless_lookups + 1).min(4);
        } else {
            entry.fruitless_lookups = 0;
        }
        entry.exists = match (entry.current.is_empty(), &entry.failure) {
            (false, _) => Some(true),
            (true, None) => exists,
            (true, Some(_)) => None,
        };
        (entry.has_been_tried, entry.is_being_resolved) = (true, false);
        entry.fresh_until = now + refresh.max(SOONEST_REFRESH);
        match entry.learned {
            Some(_) => before.0 != entry.current,
            None => before != (entry.current.clone(), entry.failure.clone(), true),
        }
    }

    /// Every address that a client may hold for each name.
    pub fn routed(&self) -> Answers {
        let all =
            |it: &Name| BTreeSet::from_iter(it.current.iter().chain(it.retired.keys()).copied());
        self.iter()
            .map(|(key, it)| (key.clone(), all(it)))
            .collect()
    }

    pub fn current(&self) -> Answers {
        self.iter()
            .map(|(key, entry)| (key.clone(), entry.current.clone()))
            .collect()
    }
}

impl Name {
    fn due_at(&self) -> Option<Duration> {
        (self.learned.is_none() && !self.is_being_resolved && !self.is_left_to_proxies)
            .then_some(self.fresh_until)
    }

    /// Replaces the current addresses that are `in_scope`, and retires those that are lost.
    fn replace(
        &mut self,
        in_scope: impl Fn(&IpAddr) -> bool,
        addresses: &[IpAddr],
        retired_until: Duration,
        max_retired: usize,
    ) {
        for lost in self.current.extract_if(.., |address| {
            in_scope(address) && !addresses.contains(address)
        }) {
            self.retired.insert(lost, retired_until.as_secs());
        }
        for address in addresses {
            self.retired.remove(address);
            self.current.insert(*address);
        }
        if let Some(excess) = self.retired.len().checked_sub(max_retired) {
            let mut oldest = Vec::from_iter(self.retired.iter().map(|(it, until)| (*until, *it)));
            oldest.sort_unstable();
            for (_, address) in &oldest[..excess] {
                self.retired.remove(address);
            }
        }
    }
}

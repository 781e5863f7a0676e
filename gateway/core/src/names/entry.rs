//! What is known of one name.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use serde::{Deserialize, Serialize};

pub(super) const SOONEST_REFRESH: Duration = Duration::from_secs(1);
pub(super) const LATEST_REFRESH: Duration = Duration::from_secs(byway_ebpf::dns::MAX_TTL as u64);
/// It doubles each time that a lookup brings nothing.
const RETRY: Duration = Duration::from_secs(2);
const LATEST_RETRY_AFTER_FAILURE: Duration = Duration::from_secs(8);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Name {
    pub current: BTreeSet<IpAddr>,
    /// Others that a pod may hold, and until which second each stays routed.
    pub retired: BTreeMap<IpAddr, u64>,
    /// Set if no route mentions it. It is then looked up only when it is asked for.
    pub learned: Option<Learned>,
    /// `None` until a resolver has said.
    pub exists: Option<bool>,
    pub ttl: u32,
    /// For IPv4 and IPv6: every lookup has failed since the name last had no address.
    pub has_failed: [bool; 2],
    /// Its addresses came from an exit's own resolver, and not from the one that stands in for that.
    pub is_behind_exit: bool,
    #[serde(skip)]
    pub fresh_until: Duration,
    #[serde(skip)]
    pub(super) failure: Option<String>,
    #[serde(skip)]
    pub(super) failing_since: Option<Duration>,
    #[serde(skip)]
    pub(super) is_being_resolved: bool,
    #[serde(skip)]
    pub(super) has_been_tried: bool,
    #[serde(skip)]
    pub(super) fruitless_lookups: u32,
    /// For one that a route spells out.
    #[serde(skip)]
    pub(super) refresh_at: Duration,
    #[serde(skip)]
    pub(super) mention: Mention,
}

/// How the routes spell a name out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Mention {
    pub is_only_teams: bool,
    /// Only proxies need to resolve it, so it is never looked up here.
    pub is_left_to_proxies: bool,
    /// It is some route's `to`.
    pub is_target: bool,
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
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Records {
    pub exists: bool,
    pub addresses: Vec<IpAddr>,
    pub ttl: Option<Duration>,
    /// An exit's own resolver gave the addresses.
    pub is_behind_exit: bool,
}

/// The outcomes for IPv4 and IPv6, or why there is none.
pub type Resolution = [Result<Records, String>; 2];

impl Name {
    /// Every address that a client may hold.
    pub fn routed(&self) -> impl Iterator<Item = IpAddr> {
        self.current.iter().chain(self.retired.keys()).copied()
    }

    pub fn has(&self, address: IpAddr) -> bool {
        self.current.contains(&address) || self.retired.contains_key(&address)
    }

    pub fn address_count(&self) -> usize {
        self.current.len() + self.retired.len()
    }

    pub fn is_failing(&self) -> bool {
        self.failure.is_some()
    }

    /// Whether the agent looks it up again before its TTL is long over, with nobody asking.
    pub fn is_kept_fresh(&self) -> bool {
        self.learned.is_none() && self.refresh_at <= self.fresh_until
    }

    /// Replaces the current addresses that are `in_scope`, and retires those that are lost.
    pub(super) fn replace(
        &mut self,
        in_scope: impl Fn(&IpAddr) -> bool,
        addresses: &[IpAddr],
        retired_until: Duration,
    ) {
        let is_lost = |address: &IpAddr| in_scope(address) && !addresses.contains(address);
        for lost in self.current.extract_if(.., is_lost) {
            self.retired.insert(lost, retired_until.as_secs());
        }
        for address in addresses {
            self.retired.remove(address);
            self.current.insert(*address);
        }
    }

    /// A family that could not be resolved keeps its last addresses.
    pub(super) fn take_in(&mut self, resolution: Resolution, now: Duration, grace: Duration) {
        let had_none = self.current.is_empty();
        let (mut refresh, mut exists) = (LATEST_REFRESH, None);
        let found = || resolution.iter().flatten();
        if found().count() == 2 || found().any(|it| !it.addresses.is_empty()) {
            self.is_behind_exit = found().any(|it| it.is_behind_exit);
        }
        self.failure = None;
        for (family, outcome) in resolution.into_iter().enumerate() {
            self.has_failed[family] = outcome.is_err() && (self.has_failed[family] || had_none);
            match outcome {
                Ok(found) => {
                    refresh = refresh.min(found.ttl.unwrap_or(LATEST_REFRESH));
                    exists = exists.max(Some(found.exists));
                    let in_family = |address: &IpAddr| address.is_ipv4() == (family == 0);
                    self.replace(in_family, &found.addresses, now + grace);
                }
                Err(failure) => self.failure = Some(failure),
            }
        }
        self.ttl = refresh.as_secs() as u32;
        if self.current.is_empty() || self.is_failing() {
            refresh = refresh.min(RETRY * (1 << self.fruitless_lookups));
            if self.is_failing() {
                refresh = refresh.min(LATEST_RETRY_AFTER_FAILURE);
            }
            self.fruitless_lookups = (self.fruitless_lookups + 1).min(4);
        } else {
            self.fruitless_lookups = 0;
        }
        self.failing_since = self
            .failing_since
            .or(Some(now))
            .filter(|_| self.is_failing());
        self.exists = match (self.current.is_empty(), self.is_failing()) {
            (false, _) => Some(true),
            (true, false) => exists,
            (true, true) => None,
        };
        (self.has_been_tried, self.is_being_resolved) = (true, false);
        self.fresh_until = now + refresh.max(SOONEST_REFRESH);
    }
}

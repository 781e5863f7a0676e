//! The addresses of the names that routes mention, and when to ask for them again.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::{
    config::{Destination, Route, Server},
    matching::Answers,
    problem::Problem,
};

/// Clients cache past the TTL, so an address that a name has lost stays routed this long.
pub const GRACE: Duration = Duration::from_secs(3600);
/// For each name, so that no DNS server decides how much memory the agent takes.
const MAX_CURRENT: usize = 512;
const MAX_RETIRED: usize = 1024;
const SOONEST_REFRESH: Duration = Duration::from_secs(1);
const LATEST_REFRESH: Duration = Duration::from_secs(30);
const RETRY: Duration = Duration::from_secs(2);

/// Times are durations on a clock that never goes back. The addresses are a stored format.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Names(BTreeMap<String, Name>);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
struct Name {
    current: BTreeSet<IpAddr>,
    /// Until which second each stays routed.
    retired: BTreeMap<IpAddr, u64>,
    #[serde(skip)]
    state: Lookup,
    #[serde(skip)]
    has_been_tried: bool,
    #[serde(skip)]
    failure: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Lookup {
    #[default]
    Due,
    Running,
    DueAt(Duration),
}

/// What a resolver said about one family of a name. A name that does not exist has no addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Records {
    pub addresses: Vec<IpAddr>,
    pub ttl: Option<Duration>,
}

/// The outcomes for IPv4 and IPv6, or why there is none.
pub type Resolution = [Result<Records, String>; 2];

impl Route {
    pub fn names(&self) -> impl Iterator<Item = &String> {
        let listed = self
            .matches
            .iter()
            .chain(&self.except)
            .filter_map(|destination| match destination {
                Destination::Name(name) => Some(name),
                Destination::Cidr(_) | Destination::Wildcard(_) => None,
            });
        let target = self.to.iter().filter_map(|to| match &to.server {
            Server::Name(name) => Some(name),
            Server::Address(_) => None,
        });
        listed.chain(target)
    }
}

impl Names {
    /// Follows the names of `routes`, and forgets all others.
    pub fn track<'a>(&mut self, routes: impl IntoIterator<Item = &'a Route>) {
        let wanted: BTreeSet<&String> = routes.into_iter().flat_map(Route::names).collect();
        self.0.retain(|name, _| wanted.contains(name));
        for name in wanted {
            if !self.0.contains_key(name) {
                self.0.insert(name.clone(), Name::default());
            }
        }
    }

    /// The names to look up now. Each is returned once, until its resolution is recorded.
    pub fn take_due(&mut self, now: Duration) -> Vec<String> {
        let mut due = Vec::new();
        for (name, entry) in &mut self.0 {
            if entry.due_at().is_some_and(|at| at <= now) {
                entry.state = Lookup::Running;
                due.push(name.clone());
            }
        }
        due
    }

    pub fn next_due(&self) -> Option<Duration> {
        self.0.values().filter_map(Name::due_at).min()
    }

    /// Returns whether anything but the time of the next lookup changed. A family that could not
    /// be resolved keeps its last addresses.
    pub fn record(&mut self, name: &str, resolution: Resolution, now: Duration) -> bool {
        let Some(entry) = self.0.get_mut(name) else {
            return false;
        };
        let before = entry.clone();
        let mut refresh = LATEST_REFRESH;
        entry.failure = None;
        for (outcome, is_ipv4) in resolution.into_iter().zip([true, false]) {
            match outcome {
                Ok(records) => {
                    refresh = refresh.min(records.ttl.unwrap_or(LATEST_REFRESH));
                    entry.replace(
                        is_ipv4,
                        &records.addresses[..records.addresses.len().min(MAX_CURRENT)],
                        now,
                    );
                }
                Err(failure) => {
                    refresh = refresh.min(RETRY);
                    entry.failure = Some(failure);
                }
            }
        }
        if entry.current.is_empty() {
            refresh = refresh.min(RETRY);
        }
        entry.has_been_tried = true;
        let has_changed = *entry != before;
        entry.state = Lookup::DueAt(now + refresh.max(SOONEST_REFRESH));
        has_changed
    }

    pub fn has_overdue_addresses(&self, now: Duration) -> bool {
        self.0
            .values()
            .flat_map(|entry| entry.retired.values())
            .any(|until| is_overdue(*until, now))
    }

    /// Drops the retired addresses whose grace is over. One that a flow still uses gets a new grace.
    pub fn expire(&mut self, now: Duration, in_use: &BTreeSet<IpAddr>) {
        for entry in self.0.values_mut() {
            entry.retired.retain(|address, until| {
                if is_overdue(*until, now) && in_use.contains(address) {
                    *until = (now + GRACE).as_secs();
                }
                !is_overdue(*until, now)
            });
        }
    }

    /// A name of the operator's of which nothing is known yet, not even a failure. Teams' names
    /// never count, or a team could hold up the operator's edits.
    pub fn unsettled<'a>(&self, routes: &'a [Route]) -> Option<&'a String> {
        let mut names = routes
            .iter()
            .filter(|route| route.team.is_none())
            .flat_map(Route::names);
        names.find(|name| {
            self.0
                .get(*name)
                .is_some_and(|entry| !entry.has_been_tried && entry.current.is_empty())
        })
    }

    /// Every address that a client may hold for each name.
    pub fn routed(&self) -> Answers {
        let all = |entry: &Name| {
            entry
                .current
                .iter()
                .chain(entry.retired.keys())
                .copied()
                .collect()
        };
        self.0
            .iter()
            .map(|(name, entry)| (name.clone(), all(entry)))
            .collect()
    }

    pub fn current(&self) -> Answers {
        self.0
            .iter()
            .map(|(name, entry)| (name.clone(), entry.current.clone()))
            .collect()
    }

    pub fn problems(&self, routes: &[Route]) -> Vec<Problem> {
        let mentions = routes
            .iter()
            .flat_map(|route| route.names().map(move |name| (route, name)));
        let problem = |(route, name): (&Route, &String)| {
            let entry = self.0.get(name).filter(|entry| entry.has_been_tried)?;
            let message = match (&entry.failure, entry.current.is_empty()) {
                (Some(failure), true) => {
                    format!("cannot resolve {name}: {failure}; check --resolver")
                }
                (Some(failure), false) => {
                    format!("cannot refresh {name}, so its last addresses stay in use: {failure}")
                }
                (None, true) => format!(
                    "{name} has no address in DNS; check its spelling, or match its address"
                ),
                (None, false) => return None,
            };
            Some(Problem::warning(
                route.place.clone(),
                format!("route `{}`: {message}", route.name),
            ))
        };
        mentions.filter_map(problem).collect()
    }
}

/// A deadline beyond a whole grace was set before a reboot, by a clock that has started again.
fn is_overdue(until: u64, now: Duration) -> bool {
    until <= now.as_secs() || until > (now + GRACE).as_secs()
}

impl Name {
    fn due_at(&self) -> Option<Duration> {
        match self.state {
            Lookup::Due => Some(Duration::ZERO),
            Lookup::Running => None,
            Lookup::DueAt(at) => Some(at),
        }
    }

    fn replace(&mut self, is_ipv4: bool, addresses: &[IpAddr], now: Duration) {
        let is_lost =
            |address: &IpAddr| address.is_ipv4() == is_ipv4 && !addresses.contains(address);
        for lost in self.current.extract_if(.., is_lost) {
            self.retired.insert(lost, (now + GRACE).as_secs());
        }
        for address in addresses {
            self.retired.remove(address);
            self.current.insert(*address);
        }
        if let Some(excess) = self.retired.len().checked_sub(MAX_RETIRED) {
            let mut oldest: Vec<(u64, IpAddr)> = self
                .retired
                .iter()
                .map(|(address, until)| (*until, *address))
                .collect();
            oldest.sort_unstable();
            for (_, address) in &oldest[..excess] {
                self.retired.remove(address);
            }
        }
    }
}

//! Which node gets a Tailscale auth key, and which device is deleted.
//!
//! [`decide`] gives a node's next [`Plan`], whose [`Step`]s run in order until one fails. All progress is
//! in the [`History`], so a plan may stop anywhere, and several controllers may run at once.
//! Times are since the Unix epoch.

mod history;
mod plan;
mod proof;
pub mod rate_limit;

use std::{fmt, time::Duration};

pub use self::{
    history::{Edit, Grant, History, Record},
    plan::{Cause, Plan, Step},
    proof::{Device, DeviceId, Mismatch, Observation},
};

#[derive(Clone, Debug)]
pub struct Rules {
    /// The least time between two of a node's reissues. Every other wait is derived from it.
    pub interval: Duration,
    pub key_lifetime: Duration,
    pub tags: Vec<String>,
}

impl Rules {
    /// A plan asks Tailscale at most three times while it holds a claim, which lasts one interval.
    pub fn request_timeout(&self) -> Duration {
        self.interval / 3
    }

    /// The least time between two look-ups that a node can cause.
    fn lookup_interval(&self) -> Duration {
        self.interval / 6
    }

    /// How long a device stays connected before its marker counts as left over.
    fn marker_timeout(&self) -> Duration {
        self.interval * 4
    }
}

/// Empty stands for no key.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct AuthKey(String);

impl AuthKey {
    pub fn new(text: &str) -> Self {
        match text.trim() {
            "no-authkey" => Self::default(),
            key => Self(key.to_owned()),
        }
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

impl fmt::Debug for AuthKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("AuthKey(..)")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Presence {
    Deleted,
    WithoutTailscaled,
    WithTailscaled,
}

/// What a node's state Secret says. Any tailscaled pod may have written it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct State {
    /// The key with which the node could not log in.
    pub marker: Option<AuthKey>,
    pub device: Option<DeviceId>,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub name: String,
    pub presence: Presence,
    /// What the node is given, read together with the history.
    pub key: Option<AuthKey>,
    pub state: State,
}

impl Node {
    fn has_failed(&self) -> bool {
        self.key.is_some() && self.state.marker == self.key
    }
}

/// `seen` is this controller's last look-up for the node.
pub fn decide(
    rules: &Rules,
    history: &History,
    node: &Node,
    seen: Option<&Observation>,
    now: Duration,
) -> Option<Plan> {
    let record = history.record(&node.name);
    let is_deleted = node.presence == Presence::Deleted;
    let cause = need(record, node, now).filter(|it| history.allows(rules, &node.name, *it, now));
    let issue = |record: &Record, cause| Plan::Issue {
        cause,
        revoke: record.live_key(now),
        delete: record.device.clone(),
    };
    let Some(record) = record else {
        return cause.map(|cause| issue(&Record::default(), cause));
    };

    let is_bound = record.device.is_some();
    let has_failed = cause.is_some_and(Cause::is_failure);
    if let Some(id) = record
        .candidate(&node.state)
        .filter(|_| has_failed || !is_bound)
    {
        let look_up = || Some(Plan::LookUp(id.clone()));
        let Some(seen) = seen else { return look_up() };
        let age = now.abs_diff(seen.at);
        if seen.id != *id {
            return look_up().filter(|_| age >= rules.lookup_interval());
        }
        if let Some(device) = seen.device.as_ref().filter(|_| !is_bound)
            && let Ok(grant) = history.verify(&node.name, device)
        {
            return Some(Plan::Bind {
                device: id.clone(),
                revoke: record.live_key(now).filter(|current| *current != grant.id),
            });
        }
        // A node that came with an identity of its own has no use for a key.
        if cause == Some(Cause::Expired) && seen.device.is_some() {
            return None;
        }
        let is_outdated = age >= rules.interval || (has_failed && !seen.was_failing);
        if is_outdated && (is_deleted || cause.is_some()) {
            return look_up();
        }
        // containerboot disconnects before it writes the marker, and leaves it if a later start works.
        if let Some(since) = seen.connected_since.filter(|_| has_failed && is_bound) {
            if seen.at.abs_diff(since) >= rules.marker_timeout() {
                return Some(Plan::WithdrawMarker);
            }
            return look_up().filter(|_| age >= rules.lookup_interval());
        }
    }

    if is_deleted {
        return Some(Plan::Remove {
            revoke: record.live_key(now),
            delete: record.device.clone(),
        });
    }
    if is_bound && node.key.is_none() {
        return Some(Plan::Unblock);
    }
    cause.map(|cause| issue(record, cause))
}

fn need(record: Option<&Record>, node: &Node, now: Duration) -> Option<Cause> {
    if node.presence != Presence::WithTailscaled {
        return None;
    }
    let Some((record, key)) = record.and_then(|it| Some((it, it.key.as_ref()?))) else {
        return Some(Cause::NewNode);
    };
    match (node.has_failed(), record.device.is_some()) {
        (true, true) => Some(Cause::LoggedOut),
        (true, false) => Some(Cause::NeverLoggedIn),
        (false, true) => None,
        (false, false) if node.key.is_none() => Some(Cause::Lost),
        (false, false) => key.is_over(now).then_some(Cause::Expired),
    }
}

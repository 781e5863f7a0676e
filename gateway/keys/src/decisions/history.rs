//! What was issued to whom, and when. A stored format.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use super::{AuthKey, Cause, DeviceId, Rules, State};

/// Stored together with the keys, so that a key and its record change in one write.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    pub(super) nodes: BTreeMap<String, Record>,
    budget: Budget,
    #[serde(skip)]
    pub keys: BTreeMap<String, AuthKey>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) key: Option<Grant>,
    /// The key before, if no device is known to have come of it. One may yet turn up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) previous: Option<Grant>,
    /// The only device that may be deleted for this node.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) device: Option<DeviceId>,
    /// The last one that was, which the state Secret names until the node restarts.
    #[serde(skip_serializing_if = "Option::is_none")]
    retired: Option<DeviceId>,
    /// The last claim or reissue. For one interval it is both a lock and the node's rate limit.
    #[serde(skip_serializing_if = "Option::is_none")]
    claimed_ms: Option<u64>,
}

/// A key, without its secret. Times are in Unix seconds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub id: String,
    pub tags: Vec<String>,
    /// By Tailscale's clock.
    pub created: u64,
    pub expires: u64,
    /// The expiry by the controller's clock.
    pub due: u64,
}

impl Grant {
    pub(super) fn is_over(&self, now: Duration) -> bool {
        now.as_secs() > self.due
    }
}

/// The cluster's token bucket: one token for each node, and one more each interval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
struct Budget {
    /// How long it took to be full again, at `at_ms`.
    owed_ms: u64,
    at_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Edit {
    Claim(Cause),
    Deliver(Grant, AuthKey),
    Bind(DeviceId),
    Unblock,
    Forget,
}

impl Record {
    pub(super) fn live_key(&self, now: Duration) -> Option<String> {
        let key = self.key.as_ref().filter(|key| !key.is_over(now))?;
        Some(key.id.clone())
    }

    /// The node's device, or the one that it says is.
    pub(super) fn candidate<'a>(&'a self, state: &'a State) -> Option<&'a DeviceId> {
        let is_news = self.key.is_some() && state.device != self.retired;
        (self.device.as_ref()).or(state.device.as_ref().filter(|_| is_news))
    }
}

impl History {
    pub fn record(&self, node: &str) -> Option<&Record> {
        self.nodes.get(node)
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.nodes.keys()
    }

    /// Serving the lowest first keeps nodes that fail for ever from taking every token.
    pub fn queue_position(&self, node: &str) -> Option<u64> {
        self.record(node)?.claimed_ms
    }

    pub(super) fn allows(&self, rules: &Rules, node: &str, cause: Cause, now: Duration) -> bool {
        let interval = millis(rules.interval);
        // By distance, so that a clock that was set back cannot block a node for long.
        let is_recent = |at: u64| millis(now).abs_diff(at) < interval;
        let has_token = || self.owed(rules, now) + interval <= self.capacity(rules);
        !self.queue_position(node).is_some_and(is_recent) && (!cause.is_failure() || has_token())
    }

    fn capacity(&self, rules: &Rules) -> u64 {
        millis(rules.interval).saturating_mul(self.nodes.len() as u64)
    }

    fn owed(&self, rules: &Rules, now: Duration) -> u64 {
        let Budget { owed_ms, at_ms } = self.budget;
        (owed_ms.min(self.capacity(rules))).saturating_sub(millis(now).abs_diff(at_ms))
    }

    /// Changes nothing, and returns false, if another controller has come between.
    #[must_use]
    pub fn apply(
        &mut self,
        rules: &Rules,
        node: &str,
        expected: Option<&Record>,
        edit: &Edit,
        now: Duration,
    ) -> bool {
        if self.record(node) != expected {
            return false;
        }
        let mut record = expected.cloned().unwrap_or_default();
        match edit {
            Edit::Claim(cause) if !self.allows(rules, node, *cause, now) => return false,
            Edit::Claim(cause) => {
                record.claimed_ms = Some(millis(now));
                if cause.is_failure() {
                    self.budget = Budget {
                        owed_ms: self.owed(rules, now) + millis(rules.interval),
                        at_ms: millis(now),
                    };
                }
            }
            Edit::Deliver(grant, key) => {
                let replaced = record.key.replace(grant.clone());
                // A node's first key leaves it its burst of one.
                record.claimed_ms = replaced.is_some().then_some(millis(now));
                record.previous = replaced.filter(|_| record.device.is_none());
                record.retired = record.device.take().or(record.retired);
                self.keys.insert(node.to_owned(), key.clone());
            }
            Edit::Bind(device) => {
                record.device = Some(device.clone());
                (record.previous, record.retired) = (None, None);
            }
            Edit::Unblock => drop(self.keys.entry(node.to_owned()).or_default()),
            Edit::Forget => {
                self.nodes.remove(node);
                self.keys.remove(node);
                return true;
            }
        }
        self.nodes.insert(node.to_owned(), record);
        true
    }
}

fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

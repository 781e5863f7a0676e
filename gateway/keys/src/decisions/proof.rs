//! Whether a device came of a node's key.
//!
//! Tailscale does not say which key registered a device, and the node's word cannot be trusted. So the
//! device must also have the key's tags and the node's name, and date from the key's life.

use std::{collections::BTreeSet, fmt, time::Duration};

use serde::{Deserialize, Serialize};

use super::{Grant, History, Node, Rules};

const MAX_ID_LENGTH: usize = 64;
const MAX_LABEL_LENGTH: usize = 63;

/// Letters and digits only, so it is safe in a URL and in a log, and cannot be a key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct DeviceId(String);

impl TryFrom<String> for DeviceId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_valid = (1..=MAX_ID_LENGTH).contains(&text.len())
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric());
        is_valid.then_some(Self(text)).ok_or("not a device's id")
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// As Tailscale describes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Device {
    pub id: DeviceId,
    pub hostname: String,
    pub tags: Vec<String>,
    /// In Unix seconds.
    pub created: Option<u64>,
    pub is_connected: bool,
}

/// The answer to a look-up.
#[derive(Clone, Debug)]
pub struct Observation {
    pub(super) id: DeviceId,
    pub(super) at: Duration,
    pub(super) device: Option<Device>,
    /// Whether the node's marker named its key.
    pub(super) was_failing: bool,
    /// Since when every look-up has found it connected in spite of that.
    pub(super) connected_since: Option<Duration>,
}

impl Observation {
    /// `device` is `None` if Tailscale knows none by that id.
    pub fn new(
        rules: &Rules,
        node: &Node,
        id: DeviceId,
        device: Option<Device>,
        last: Option<&Self>,
        now: Duration,
    ) -> Self {
        // Tailscale also finds a device by an older kind of id.
        let device = device.filter(|device| device.id == id);
        let was_failing = node.has_failed();
        let is_connected = device.as_ref().is_some_and(|device| device.is_connected);
        let since = last
            .filter(|last| last.id == id && now.abs_diff(last.at) < rules.interval * 2)
            .and_then(|last| last.connected_since);
        Self {
            id,
            at: now,
            device,
            was_failing,
            connected_since: (was_failing && is_connected).then(|| since.unwrap_or(now)),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mismatch {
    Age,
    Tags,
    Hostname,
    Taken,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Age => "it was not created while the node's key was valid",
            Self::Tags => "its tags are not those of the node's key",
            Self::Hostname => "its host name is not the node's name",
            Self::Taken => "it belongs to another node",
        })
    }
}

impl History {
    /// Why the device is not taken for the node's. `None` also once it has been.
    pub fn mismatch(&self, node: &str, device: &Device) -> Option<Mismatch> {
        let is_bound = self.record(node)?.device.as_ref() == Some(&device.id);
        self.verify(node, device).err().filter(|_| !is_bound)
    }

    /// The key that the device came of.
    pub(super) fn verify(&self, node: &str, device: &Device) -> Result<&Grant, Mismatch> {
        let mut bound = self.nodes.values().filter_map(|it| it.device.as_ref());
        if bound.any(|id| *id == device.id) {
            return Err(Mismatch::Taken);
        }
        if !as_label(&device.hostname).eq(as_label(node)) {
            return Err(Mismatch::Hostname);
        }
        let (record, created) = self.record(node).zip(device.created).ok_or(Mismatch::Age)?;
        let mut newest_first = record.key.iter().chain(&record.previous);
        let grant = newest_first
            .find(|grant| grant.created <= created)
            .filter(|grant| created <= grant.expires)
            .ok_or(Mismatch::Age)?;
        let is_same = BTreeSet::from_iter(&grant.tags) == BTreeSet::from_iter(&device.tags);
        is_same.then_some(grant).ok_or(Mismatch::Tags)
    }
}

/// A node's name may be longer than a DNS label, and have dots.
fn as_label(name: &str) -> impl Iterator<Item = u8> {
    let plain = |byte: u8| match byte {
        b'.' => b'-',
        _ => byte.to_ascii_lowercase(),
    };
    name.bytes().take(MAX_LABEL_LENGTH).map(plain)
}

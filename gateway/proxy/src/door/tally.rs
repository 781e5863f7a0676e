//! Counting the explicit proxy's refusals, and logging each kind at most once a minute.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::Mutex,
    time::{Duration, Instant},
};

use super::Door;
use crate::{Endpoint, lock};

const BETWEEN_LINES: Duration = Duration::from_secs(60);

pub struct Reason {
    /// A label in the metrics.
    pub name: &'static str,
    pub meaning: &'static str,
}

pub const STRANGER: Reason = Reason {
    name: "stranger",
    meaning: "it is no pod of this node",
};
pub const NO_SLOT: Reason = Reason {
    name: "no_slot",
    meaning: "no slot of the relay is left for it",
};
pub const TOO_SLOW: Reason = Reason {
    name: "too_slow",
    meaning: "it sent no whole request in 10 s",
};
pub const PASSWORD: Reason = Reason {
    name: "needs_password",
    meaning: "it insists on a SOCKS password",
};

/// By reason.
pub type LoggedAt = Mutex<BTreeMap<&'static str, Instant>>;

impl Door {
    pub(super) fn note(&self, reason: Reason, peer: SocketAddr, to: Option<&Endpoint>) {
        let count = {
            let mut stats = lock(&self.relay.0.stats);
            let count = stats.door_refusals.entry(reason.name.into()).or_default();
            *count += 1;
            *count
        };
        let to = to.map(|to| format!(" to {to}")).unwrap_or_default();
        let why = reason.meaning;
        let line = format_args!("the door refused {peer}{to}: {why} ({count} so far)");
        let mut logged_at = lock(&self.logged_at);
        if (logged_at.get(reason.name)).is_none_or(|at| at.elapsed() >= BETWEEN_LINES) {
            logged_at.insert(reason.name, Instant::now());
            tracing::warn!("{line}");
        } else {
            tracing::debug!("{line}");
        }
    }
}

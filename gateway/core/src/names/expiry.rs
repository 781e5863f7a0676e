//! Letting go of names and addresses that no client should still hold.

use std::{net::IpAddr, time::Duration};

use super::{LATEST_REFRESH, Names};

impl Names {
    /// While no agent ran, the kernel went on telling pods every name that it knew.
    pub fn renew_after_absence(&mut self, now: Duration) {
        for learned in self.entries.values_mut().flat_map(|it| &mut it.learned) {
            learned.until = (now + self.grace).as_secs();
        }
    }

    fn is_overdue(&self, until: u64, now: Duration) -> bool {
        // A deadline that is too far off was set before a reboot, or with a longer grace.
        until <= now.as_secs() || until > (now + self.grace + LATEST_REFRESH).as_secs()
    }

    pub fn has_overdue(&self, now: Duration) -> bool {
        let mut deadlines = self.entries.values().flat_map(|entry| {
            let learned = entry.learned.map(|learned| learned.until);
            entry.retired.values().copied().chain(learned)
        });
        deadlines.any(|until| self.is_overdue(until, now))
    }

    /// Drops what has outlasted its grace. A key, or an address of it, that `is_in_use` gets a new one.
    pub fn expire(&mut self, now: Duration, is_in_use: impl Fn(&str, Option<IpAddr>) -> bool) {
        let mut entries = std::mem::take(&mut self.entries);
        let renewed = (now + self.grace).as_secs().max(now.as_secs() + 1);
        let outlasts = |until: &mut u64, is_used: &dyn Fn() -> bool| {
            if self.is_overdue(*until, now) && is_used() {
                *until = renewed;
            }
            !self.is_overdue(*until, now)
        };
        entries.retain(|key, entry| {
            let is_held = |address: &IpAddr| is_in_use(key, Some(*address));
            entry
                .retired
                .retain(|it, until| outlasts(until, &|| is_held(it)));
            let is_used = || {
                entry.is_being_resolved
                    || !entry.retired.is_empty()
                    || is_in_use(key, None)
                    || entry.current.iter().any(is_held)
            };
            let learned = entry.learned.as_mut();
            learned.is_none_or(|learned| outlasts(&mut learned.until, &is_used))
        });
        self.entries = entries;
        self.count_learned();
    }
}

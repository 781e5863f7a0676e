//! Letting go of names and addresses that no client should still hold.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use byway_config::{ids::id_of, matching::split_key};

use super::{LATEST_REFRESH, Leases, Name, Names};

impl Names {
    /// While no agent ran, pods went on using addresses, and the kernel on telling them.
    pub fn renew_after_absence(&mut self, now: Duration) {
        for (key, entry) in &mut self.entries {
            // They must not all expire in one review.
            let spread = id_of(key) % (self.grace.as_secs() / 2 + 1);
            let learned = entry.learned.iter_mut().map(|it| &mut it.until);
            for until in learned.chain(entry.retired.values_mut()) {
                *until = (now + self.grace).as_secs() + spread;
            }
        }
    }

    /// How often to look for what has been used, and for what is overdue.
    pub fn review_interval(&self) -> Duration {
        (self.grace / 60).min(2 * LATEST_REFRESH)
    }

    /// Whether anything has a deadline.
    pub fn may_expire(&self) -> bool {
        let mut entries = self.entries.values();
        entries.any(|it| it.learned.is_some() || !it.retired.is_empty())
    }

    /// The addresses and virtual IPs that are let go unless they have been used.
    pub fn overdue(&self, leases: &Leases, now: Duration) -> BTreeSet<IpAddr> {
        let mut overdue = BTreeSet::new();
        for (key, entry) in self.iter() {
            let retired = entry.retired.iter().filter(|it| *it.1 <= now.as_secs());
            overdue.extend(retired.map(|(address, _)| address));
            if entry.learned.is_some_and(|it| it.until <= now.as_secs()) {
                overdue.extend(entry.current.iter().chain(leases.of(split_key(key).0)));
            }
        }
        overdue
    }

    /// Drops what was overdue at `now`, has not been used within the grace, and is not `is_needed`.
    pub fn expire(
        &mut self,
        now: Duration,
        leases: &Leases,
        last_use: impl Fn(IpAddr) -> Option<Duration>,
        is_needed: impl Fn(&str) -> bool,
    ) {
        let (grace, second) = (self.grace + self.review_interval(), now.as_secs());
        let renewal = |address: &IpAddr| {
            Some((last_use(*address)? + grace).as_secs() + 1).filter(|it| *it > second)
        };
        // A whole zone may lead to one busy address, which any one of its names keeps routed.
        let mut kept = BTreeSet::new();
        self.entries.retain(|key, entry: &mut Name| {
            let overdue = entry.retired.extract_if(.., |address, until| {
                *until <= second && renewal(address).map(|it| *until = it).is_none()
            });
            let mut lost = BTreeSet::from_iter(overdue.map(|(address, _)| address));
            let (mut stays, mut has_changed) = (true, !lost.is_empty());
            if let Some(learned) = entry.learned.as_mut().filter(|it| it.until <= second) {
                let zone = key.split_once('.').map_or("", |(_, zone)| zone);
                let real = entry.current.iter().filter_map(|address| {
                    renewal(address).filter(|_| kept.insert((*address, zone.to_owned())))
                });
                let virtual_ips = leases.of(split_key(key).0).iter().filter_map(renewal);
                let is_busy = entry.is_being_resolved || is_needed(key);
                let deadlines = real
                    .chain(virtual_ips)
                    .chain(entry.retired.values().copied());
                match deadlines
                    .chain(is_busy.then_some((now + grace).as_secs()))
                    .max()
                {
                    Some(until) => learned.until = until,
                    None => {
                        lost.extend(&entry.current);
                        stays = false;
                    }
                }
                has_changed = true;
            }
            if has_changed {
                self.changes.entry(key.clone()).or_default().extend(lost);
            }
            stays
        });
        self.recount();
    }
}

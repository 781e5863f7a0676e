//! Following the routes: which names are kept fresh, and what pods may still hold after an edit.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use byway_config::{
    Mode, Route, Server,
    matching::{self, FORMERLY_REAL, split_key},
};

use super::{Learned, MAX_LEARNED_PER_POD, Name, NameIndex, Names, Scope, entry::Mention};

impl Names {
    /// For what no pod has asked for.
    pub(super) fn unasked(&self, now: Duration) -> Learned {
        Learned {
            until: (now + self.grace).as_secs(),
            asker: 0,
        }
    }

    /// Keeps the names of the routes fresh. One that they no longer spell out lasts for the grace if
    /// they still match it, as when a wildcard has taken it over.
    pub fn track(&mut self, index: &NameIndex<'_>, now: Duration) {
        let mut wanted: BTreeMap<String, Mention> = BTreeMap::new();
        for route in &index.routes {
            let target = route
                .to_server()
                .and_then(Server::name)
                .map(|it| route.key_of(it));
            for key in route.keys() {
                let is_left_to_proxy = route.leaves_names_to_proxy() && !route.excepts(&key);
                let is_target = target.as_ref() == Some(&key);
                let mention = wanted.entry(key).or_insert(Mention {
                    is_only_teams: true,
                    is_left_to_proxies: true,
                    is_target: false,
                });
                mention.is_only_teams &= route.team.is_some();
                mention.is_left_to_proxies &= is_left_to_proxy;
                mention.is_target |= is_target;
            }
        }
        let leaving = self.unasked(now);
        let mut room = MAX_LEARNED_PER_POD.saturating_sub(self.counts.learned_by(0));
        self.entries.retain(|key, entry| {
            if entry.learned.is_some() || wanted.contains_key(key) {
                return true;
            }
            let name = split_key(key).0;
            let is_matched = index.matching(name).next().is_some();
            let is_kept = is_matched && (room > 0 || !entry.mention.is_only_teams);
            room = room.saturating_sub(is_kept.into());
            (entry.learned, entry.mention.is_target) = (Some(leaving), false);
            let changes = self.changes.entry(key.clone()).or_default();
            changes.extend(entry.routed().filter(|_| !is_kept));
            is_kept
        });
        self.due.clear();
        self.unsettled.clear();
        for (key, mention) in wanted {
            let is_new = self.get(&key).is_none_or(|it| it.learned.is_some());
            if is_new {
                self.note_change(&key, []);
            }
            let entry = self.entries.entry(key.clone()).or_default();
            (entry.learned, entry.mention) = (None, mention);
            if is_new || mention.is_target {
                entry.refresh_at = entry.fresh_until;
            }
            if mention.is_left_to_proxies {
                continue;
            }
            // Teams' names never count, or a team could hold up the administrator's edits.
            if !mention.is_only_teams && !entry.has_been_tried && entry.current.is_empty() {
                self.unsettled.insert(key.clone());
            }
            self.due.insert((entry.refresh_at, key));
        }
        self.recount();
    }

    /// Keeps routed the real addresses that the routes of `before` told pods, for the names that have
    /// lost such a route and now get virtual IPs.
    pub fn keep_real_addresses(
        &mut self,
        before: &[Route],
        routes: &[Route],
        scope: &Scope,
        now: Duration,
    ) {
        let is_real = |route: &Route| !route.is_virtual() && route.mode == Mode::Enforce;
        if !before.iter().any(is_real) || !routes.iter().any(Route::is_virtual) {
            return;
        }
        let [before, after] = [before, routes].map(|it| NameIndex::new(it, scope));
        let mut told: BTreeMap<String, Vec<IpAddr>> = BTreeMap::new();
        for (key, entry) in self.iter().filter(|(_, it)| it.address_count() > 0) {
            let name = split_key(key).0;
            let [before, after] = [&before, &after].map(|index| {
                Vec::from_iter(
                    index
                        .routes_for(name)
                        .into_iter()
                        .map(|it| index.routes[it]),
                )
            });
            let has_gone = |route: &&Route| {
                is_real(route) && !after.iter().any(|it| is_real(it) && it.id == route.id)
            };
            if before.iter().any(has_gone) && after.iter().any(|it| it.is_virtual()) {
                told.entry(matching::key(name, Some(FORMERLY_REAL)))
                    .or_default()
                    .extend(entry.routed());
            }
        }
        for (key, addresses) in told {
            self.retire(&key, addresses, now);
        }
        self.recount();
    }

    /// Has routes with virtual IPs take the addresses of `name` too, within the quota of `asker`.
    pub fn keep_as_real(&mut self, name: &str, asker: u32, now: Duration) {
        let mut told = Vec::from_iter(self.get(name).into_iter().flat_map(Name::routed));
        let key = matching::key(name, Some(FORMERLY_REAL));
        if !told.is_empty() {
            self.demand(&key, asker, false, now);
            self.note_told(&key, &mut told, now);
        }
    }

    /// Keeps `addresses` routed for the grace, under a key that is never looked up.
    pub(super) fn retire(&mut self, key: &str, addresses: Vec<IpAddr>, now: Duration) {
        let learned = self.unasked(now);
        let entry = self.entries.entry(key.to_owned()).or_default();
        entry.learned = Some(learned);
        entry
            .retired
            .extend(addresses.iter().map(|it| (*it, learned.until)));
        self.note_change(key, addresses);
    }

    /// Remembers where each `to` has led, so that an address which pods were told stays routed
    /// after an edit.
    pub fn follow_targets(&mut self, routes: &[Route], now: Duration) {
        for route in routes {
            let key = route.targets_key();
            let targets: Vec<IpAddr> =
                match route.to_server().filter(|_| route.tells_real_addresses()) {
                    Some(Server::Address(address)) => vec![*address],
                    Some(Server::Name(name)) => {
                        let entry = self.get(&route.key_of(name));
                        entry
                            .into_iter()
                            .flat_map(|it| it.current.clone())
                            .collect()
                    }
                    None if self.entries.contains_key(&key) => Vec::new(),
                    None => continue,
                };
            let learned = Some(self.unasked(now));
            let entry: &mut Name = self.entries.entry(key.clone()).or_default();
            entry.learned = learned;
            if !entry.current.iter().eq(&targets) {
                entry.replace(|_| true, &targets, now + self.grace);
                self.note_change(&key, targets);
            }
        }
    }
}

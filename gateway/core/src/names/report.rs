//! What `status` and readiness need to know of names.

use byway_config::{Host, Proxies, Route, matching::split_key, problem::Problem};

use super::Names;
use crate::codes;

impl Names {
    /// A name of the administrator's of which nothing is known yet, not even a failure.
    pub fn unsettled(&self) -> Option<&str> {
        self.unsettled.first().map(|key| split_key(key).0)
    }

    /// Whether a resolver has failed for a name of the administrator's that has no address.
    pub fn has_unresolved_name(&self) -> bool {
        let mut entries = self.entries.values();
        entries.any(|it| {
            it.learned.is_none()
                && !it.mention.is_only_teams
                && it.failure.is_some()
                && it.current.is_empty()
        })
    }

    pub fn problems(&self, routes: &[Route]) -> Vec<Problem> {
        let mentions = routes
            .iter()
            .flat_map(|route| route.keys().map(move |key| (route, key)));
        let problem = |(route, key): (&Route, String)| {
            let (name, exit) = split_key(&key);
            let is_for_proxies = route.lets_proxy_resolve() && route.proxies == Proxies::All;
            // With `to`, a matched name needs no record of its own.
            let is_needed = route.to_server().is_none_or(|to| to.name() == Some(name));
            let entry = self
                .get(&key)
                .filter(|entry| entry.has_been_tried && is_needed && !is_for_proxies)?;
            let resolver = match exit {
                Some(exit) => format!("the resolver of exit `{exit}`"),
                None if route.from.host == Host::No => "--resolver".to_owned(),
                None => "--resolver: with `from.host`, one that forwards by way of this node is \
                         given its own query back, so name the server that it forwards to"
                    .to_owned(),
            };
            let check = format!("check {resolver}");
            let (code, message, fix) = match (&entry.failure, entry.current.is_empty()) {
                (Some(why), true) => {
                    let message = format!("cannot resolve {name}: {why}");
                    (codes::NAME_UNRESOLVED, message, &*check)
                }
                (Some(why), false) => {
                    let message =
                        format!("cannot refresh {name}, so its last addresses stay in use: {why}");
                    (codes::NAME_STALE, message, &*check)
                }
                (None, true) => {
                    let message = format!("{name} has no address in DNS");
                    (
                        codes::NAME_NOT_FOUND,
                        message,
                        "check its spelling, or give `to`",
                    )
                }
                (None, false) => return None,
            };
            let message = format!("route `{}`: {message}", route.name);
            Some(Problem::warning(code, route.place.clone(), message).with_fix(fix))
        };
        mentions.filter_map(problem).collect()
    }
}

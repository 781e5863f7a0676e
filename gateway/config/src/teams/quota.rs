//! How much one namespace may ask for.
//!
//! Its share depends only on how many namespaces the administrator delegates to, and never on what the
//! others use.

use std::iter::Sum;

use crate::{
    Diagnostic, Route, Server, Service,
    limits::{
        FULL_TEAM_SHARES, MAX_TEAM_BYTES, MAX_TEAM_DESTINATIONS, MAX_TEAM_KEYS, MAX_TEAM_NAMES,
        MAX_TEAM_PORT_RANGES, MAX_TEAM_ROUTES,
    },
    read::TeamText,
};

#[derive(Clone, Copy, Default)]
pub struct Usage {
    keys: usize,
    bytes: usize,
    routes: usize,
    destinations: usize,
    names: usize,
    port_ranges: usize,
}

impl Usage {
    pub fn of_texts(texts: &[&TeamText]) -> Self {
        Self {
            keys: texts.len(),
            bytes: texts.iter().map(|each| each.text.len()).sum(),
            ..Self::default()
        }
    }

    pub fn of_services(services: &[&Service]) -> Self {
        let annotations = services.iter().flat_map(|service| &service.annotations);
        Self {
            routes: services.len(),
            bytes: annotations
                .map(|(key, value)| key.len() + value.len())
                .sum(),
            ..Self::default()
        }
    }

    pub fn of(route: &Route) -> Self {
        let listed = route.matches.iter().chain(&route.except);
        let names = listed.filter(|each| each.is_name());
        let to_names = route
            .to
            .iter()
            .filter(|to| matches!(to.server, Server::Name(_)));
        Self {
            routes: 1,
            destinations: route.matches.len() + route.except.len() + route.to.iter().len(),
            names: names.count() + to_names.count(),
            port_ranges: route.ports.len(),
            ..Self::default()
        }
    }
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |a, b| Self {
            keys: a.keys + b.keys,
            bytes: a.bytes + b.bytes,
            routes: a.routes + b.routes,
            destinations: a.destinations + b.destinations,
            names: a.names + b.names,
            port_ranges: a.port_ranges + b.port_ranges,
        })
    }
}

pub struct Quota {
    namespaces: usize,
}

impl Quota {
    pub fn shared_by(namespaces: usize) -> Self {
        Self { namespaces }
    }

    pub fn text_bytes(&self) -> usize {
        self.share(MAX_TEAM_BYTES)
    }

    pub fn check(&self, usage: Usage) -> Result<(), Diagnostic> {
        let kinds = [
            (usage.keys, MAX_TEAM_KEYS, "ConfigMap keys"),
            (usage.bytes, MAX_TEAM_BYTES, "bytes of text"),
            (usage.routes, MAX_TEAM_ROUTES, "routes"),
            (usage.destinations, MAX_TEAM_DESTINATIONS, "destinations"),
            (usage.names, MAX_TEAM_NAMES, "names"),
            (usage.port_ranges, MAX_TEAM_PORT_RANGES, "port ranges"),
        ];
        for (used, most, what) in kinds {
            let share = self.share(most);
            if used > share {
                let why = if share < most {
                    format!(
                        " (the total for teams, shared by {} namespaces)",
                        self.namespaces
                    )
                } else {
                    String::new()
                };
                return Err(diagnostic!(
                    OVER_QUOTA: "this namespace has {used} {what}, over its quota of {share}{why}";
                    "remove some, or ask byway's administrator to take routes over"
                ));
            }
        }
        Ok(())
    }

    fn share(&self, most: usize) -> usize {
        most * FULL_TEAM_SHARES / self.namespaces.max(FULL_TEAM_SHARES)
    }
}

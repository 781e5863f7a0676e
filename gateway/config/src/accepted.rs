//! How much of each ConfigMap is in force as written.

use std::collections::BTreeMap;

use crate::{Config, Standing, problem::Place, read::Written};

/// The entries of one ConfigMap that are in force as written, on a node with no history to fall back
/// on. A route counts whatever its `nodes`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Accepted {
    pub routes: usize,
    pub exits: usize,
}

/// `config` is what came of `written`. An exit counts in every ConfigMap that defines it.
pub fn count(written: &Written, config: &Config) -> BTreeMap<String, Accepted> {
    let configmaps = written.configmaps.iter().cloned();
    let mut accepted: BTreeMap<_, _> = configmaps.map(|name| (name, Accepted::default())).collect();
    let mut add = |place: &Place, routes, exits| {
        let name = place.configmap.as_ref();
        if let Some(counts) = name.and_then(|name| accepted.get_mut(name)) {
            counts.routes += routes;
            counts.exits += exits;
        }
    };
    for entry in &written.exits {
        if entry.exit.is_some() && config.exits.contains_key(&entry.name) {
            add(&entry.place, 0, 1);
        }
    }
    for route in &config.routes {
        if route.standing == Standing::Current {
            add(&route.place, 1, 0);
        }
    }
    accepted
}

//! How much of each ConfigMap is in force as written.

use std::collections::BTreeMap;

use super::{Config, Standing, read::Written};
use crate::problem::Place;

/// The entries of one ConfigMap that are in force as written. A route counts whatever its `nodes`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Accepted {
    pub routes: usize,
    pub exits: usize,
}

/// By `namespace/name`.
pub type ByConfigMap = BTreeMap<String, Accepted>;

/// An exit counts wherever it is sound and no other definition contradicts it. Which one is in force
/// after a contradiction depends on what a node saw before.
pub fn count_exits(written: &Written, accepted: &mut ByConfigMap) {
    let mut by_name: BTreeMap<&str, Vec<_>> = BTreeMap::new();
    for entry in &written.exits {
        by_name.entry(&entry.name).or_default().extend(&entry.exit);
    }
    for exits in by_name.values() {
        if exits.iter().all(|exit| exit.is_same(exits[0])) {
            for exit in exits {
                count(accepted, &exit.place, |each| each.exits += 1);
            }
        }
    }
}

pub fn count_routes(config: &Config, accepted: &mut ByConfigMap) {
    for route in &config.routes {
        if route.standing == Standing::Current {
            count(accepted, &route.place, |each| each.routes += 1);
        }
    }
}

pub fn count(accepted: &mut ByConfigMap, place: &Place, add: impl FnOnce(&mut Accepted)) {
    if let Some(configmap) = &place.configmap {
        add(accepted.entry(configmap.clone()).or_default());
    }
}

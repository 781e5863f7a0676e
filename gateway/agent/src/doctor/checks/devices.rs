//! Whether the CNI lays its devices out in a way that byway can follow.

use std::collections::BTreeSet;

use byway_api::text::some_of;
use byway_core::{codes, endpoints::devices::Role};

use crate::doctor::{checks::Findings, facts::Facts};

pub fn check(facts: &Facts, found: &mut Findings) {
    if facts.network.links.is_empty() {
        return found.skip("the node's network could not be read");
    }
    for problem in &facts.devices.problems {
        found.add(
            problem.clone(),
            "use a pod network of veth pairs that the node routes",
        );
    }
    if facts.devices.roles.values().all(|role| *role == Role::Pod) {
        found.error(
            codes::NO_UPLINK,
            "found no interface by which traffic leaves the node",
            "run in the node's own network (`hostNetwork: true`), or name the interface with the \
             agent's --uplink",
        );
    }
    let pods = facts.links(Role::Pod);
    let bridges = pods.filter_map(|pod| facts.network.links.get(&pod.controller?));
    let bridges = Vec::from_iter(BTreeSet::from_iter(bridges.map(|it| &it.name)));
    let pods = match (facts.links(Role::Pod).count(), &bridges[..]) {
        (0, _) => "no pod yet".to_owned(),
        (count, []) => format!("pods on routed veths: {count}"),
        (count, _) => format!("pods on {}: {count}", some_of(&bridges)),
    };
    let uplinks: Vec<_> = facts.links(Role::Uplink).map(|it| &it.name).collect();
    found.otherwise_ok(format!("{pods}; uplinks: {}", some_of(&uplinks)));
}

//! Whether the CNI lays its devices out in a way that byway can follow, and byway's programs run first on them.

use std::collections::{BTreeMap, BTreeSet};

use byway_api::text::some_of;
use byway_config::problem::Severity;
use byway_core::{
    codes,
    endpoints::devices::{Attach, Role},
};
use byway_datapath::Occupant;

use crate::doctor::{checks::Findings, facts::Facts};

pub fn cni(facts: &Facts, found: &mut Findings) {
    if facts.network.links.is_empty() {
        return found.skip("the node's network could not be read");
    }
    let fix = "use a pod network of veth pairs that the node routes";
    for problem in &facts.devices.problems {
        found.add(problem.clone(), fix);
    }
    if !facts.devices.has_way_out() {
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

/// A device of each CNI that deletes other programs' classic filters.
const CONFLICTS: [(&str, &str); 2] = [
    ("cilium_host", "Cilium"),
    ("bpfin.cali", "Calico's eBPF mode"),
];

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Flaw {
    Missing,
    BehindProgram,
    BehindFilter,
}

pub fn hooks(facts: &Facts, found: &mut Findings) {
    let attach = facts.agent.report.attach;
    let is_classic = attach.map_or(!facts.system.has_tcx, |it| it == Attach::Tc);
    for (device, cni) in CONFLICTS {
        if is_classic && facts.network.link_named(device).is_some() {
            found.warning(
                codes::TC_CONFLICT,
                format!(
                    "{cni} replaces classic tc filters, so pods' new routed connections wait, and \
                     the node's own go direct, until the agent has put its own back"
                ),
                "use Linux 6.6 or later, which has tcx, and leave out `--attach tc`",
            );
        }
    }
    if facts.hooks.is_empty() {
        return found.skip("found no installed programs to examine");
    }

    // One finding for each flaw, however many pods have it.
    let mut flawed: BTreeMap<(Severity, Flaw), Vec<String>> = BTreeMap::new();
    for hook in &facts.hooks {
        // What passes a pod's hook is still caught at the uplink.
        let severity = match hook.role {
            Role::Pod => Severity::Warning,
            _ => Severity::Error,
        };
        for (direction, occupants) in &hook.occupants {
            let (flaw, detail) = match occupants.first() {
                Some(Occupant::Ours) => continue,
                Some(Occupant::Program { id }) if occupants.contains(&Occupant::Ours) => {
                    (Flaw::BehindProgram, format!(" (id {id})"))
                }
                Some(Occupant::Filter { priority }) if occupants.contains(&Occupant::Ours) => {
                    (Flaw::BehindFilter, format!(" (priority {priority})"))
                }
                _ => (Flaw::Missing, String::new()),
            };
            let place = format!("{} {direction}{detail}", hook.interface);
            flawed.entry((severity, flaw)).or_default().push(place);
        }
    }
    for ((severity, flaw), places) in flawed {
        let what = match flaw {
            Flaw::Missing => "byway's program is missing",
            Flaw::BehindProgram => "another tcx program runs first and can keep packets from byway",
            Flaw::BehindFilter => "another tc filter runs first and can keep packets from byway",
        };
        let fix = match flaw {
            Flaw::BehindFilter if is_classic => {
                "give that filter a later priority; `tc filter show dev NAME ingress` lists them"
            }
            Flaw::BehindProgram if is_classic => {
                "leave out `--attach tc`, since tcx programs run before every classic filter"
            }
            _ if !facts.agent.is_running => "start the agent, which puts its programs first",
            _ => {
                "the agent fixes that within two seconds; if it lasts, see its problems here, and \
                 stop what changes the hooks (`bpftool net show` names the programs)"
            }
        };
        let message = format!("{what} on {}", some_of(&places));
        let code = match flaw {
            Flaw::Missing => codes::HOOK_MISSING,
            _ => codes::HOOK_NOT_FIRST,
        };
        match severity {
            Severity::Error => found.error(code, message, fix),
            Severity::Warning => found.warning(code, message, fix),
        }
    }
    found.otherwise_ok(format!(
        "byway runs first on all {} interfaces, by {}",
        facts.hooks.len(),
        if is_classic { "classic tc" } else { "tcx" }
    ));
}

//! From facts to findings. Nothing here reads a file, a clock or the kernel.

mod agent;
mod devices;
mod exits;
mod hooks;
mod mtu;
mod ranges;
mod system;
mod tunnels;

use byway_config::{Destination, Route, Via};
use ipnet::IpNet;

use super::{
    facts::Facts,
    finding::{Diagnosis, Notes},
};

type Check = fn(&Facts, &mut Notes);

/// The agent's own problems come last, so that those which a check tells better are left out.
const CHECKS: [(&str, Check); 11] = [
    ("kernel", system::kernel),
    ("capabilities", system::capabilities),
    ("bpffs", system::bpffs),
    ("cni", devices::check),
    ("hooks", hooks::check),
    ("mtu", mtu::check),
    ("tunnels", tunnels::check),
    ("ranges", ranges::check),
    ("exits", exits::check),
    ("config", agent::configuration),
    ("agent", agent::check),
];

pub fn diagnose(facts: &Facts) -> Diagnosis {
    let mut notes = Notes::default();
    for (name, check) in CHECKS {
        notes.check = name;
        check(facts, &mut notes);
    }
    let mut findings = notes.findings;
    findings.sort_by_key(|finding| finding.grade);
    Diagnosis {
        ok: !findings.iter().any(|finding| finding.grade.is_problem()),
        findings,
    }
}

/// The CIDRs that routes send to an exit.
fn routed(facts: &Facts) -> impl Iterator<Item = (&Route, IpNet)> {
    let routes = facts.defined.routes.iter();
    routes
        .filter(|route| route.via != Via::Direct)
        .flat_map(|route| cidrs(&route.matches).map(move |cidr| (route, cidr)))
}

/// Leaves out the names.
fn cidrs(destinations: &[Destination]) -> impl Iterator<Item = IpNet> {
    destinations.iter().filter_map(|it| match it {
        Destination::Cidr(cidr) => Some(*cidr),
        _ => None,
    })
}

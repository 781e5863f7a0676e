//! Whether each exit is up, and has the IP families that its routes match.

use std::collections::BTreeSet;

use byway_api::text::some_of;
use byway_config::{ExitKind, problem::Problem};
use byway_core::codes;

use super::routed;
use crate::doctor::{checks::Findings, facts::Facts};

pub fn check(facts: &Facts, found: &mut Findings) {
    if facts.exits.is_empty() && (facts.defined.exits.is_empty() || facts.config_problems.is_none())
    {
        return found.skip("there is no exit yet; give --config to try some");
    }
    let (mut up, mut untried) = (Vec::new(), Vec::new());
    for (name, exit) in &facts.defined.exits {
        match facts.exits.get(name) {
            Some(Ok(_)) => up.push(name),
            None => untried.push(name),
            Some(Err(cause)) => {
                let fix = match exit.kind {
                    _ if !facts.agent.is_running && facts.config_problems.is_none() => {
                        "start the agent, which checks the exits anew"
                    }
                    ExitKind::Interface(_) => {
                        "bring the tunnel up with an address, and check its far end and its `probe`"
                    }
                    ExitKind::WireGuard { .. } => "check its wg-quick file, and its peer",
                    ExitKind::Proxy(_) => "check the proxy, and the exit's `credentials` and `tls`",
                };
                let message = format!("exit `{name}` is down: {}", cause.message);
                let problem = Problem::error(cause.code.clone(), exit.place.clone(), message);
                found.add(problem, cause.fix.as_deref().unwrap_or(fix));
            }
        }
    }
    let mut reported = BTreeSet::new();
    for (route, cidr) in routed(facts) {
        let is_v4 = cidr.addr().is_ipv4();
        let lacks_family = |name: &String| {
            matches!(facts.exits.get(name), Some(Ok(own))
                if !own.is_empty() && own.iter().all(|it| it.is_ipv4() != is_v4))
        };
        let is_stranded = !route.exits().is_empty() && route.exits().iter().all(lacks_family);
        if is_stranded && route.to.is_none() && reported.insert((&route.id, is_v4)) {
            let family = if is_v4 { "IPv4" } else { "IPv6" };
            let id = &route.id;
            let message = format!(
                "route `{id}` matches {cidr}, and none of its exits has an {family} address"
            );
            let problem = Problem::warning(codes::EXIT_LACKS_FAMILY, route.place.clone(), message);
            let fix = "give the exit's device one (IPv6 also needs an MTU of 1280), or take that \
                       range out of `match`";
            found.add(problem, fix);
        }
    }
    if !up.is_empty() {
        found.otherwise_ok(format!("up: {}", some_of(&up)));
    }
    if !untried.is_empty() {
        found.skip(&format!("only an agent can try {}", some_of(&untried)));
    }
}

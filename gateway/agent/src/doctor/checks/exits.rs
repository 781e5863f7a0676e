//! Whether each exit is up, and carries what its routes match.

use std::collections::BTreeSet;

use byway_api::text::some_of;
use byway_config::problem::Problem;

use super::routed;
use crate::doctor::{
    facts::{Exit, ExitState, Facts},
    finding::{Grade, Notes},
};

pub fn check(facts: &Facts, notes: &mut Notes) {
    if facts.exits.is_empty() {
        return notes.skip("there is no exit yet; give --config to try some");
    }
    let (mut up, mut untried) = (Vec::new(), Vec::new());
    for Exit { name, place, state } in &facts.exits {
        match state {
            ExitState::Up(_) => up.push(name),
            ExitState::Untried => untried.push(name),
            ExitState::Down(why) => notes.adopt(
                &Problem::error(
                    Default::default(),
                    place.clone(),
                    format!("exit `{name}` is down: {why}"),
                ),
                match facts.agent.is_running || facts.config_problems.is_some() {
                    true => {
                        "bring the tunnel up with an address, and check its far end and its `probe`"
                    }
                    false => "start the agent, which judges the exits anew",
                },
            ),
        }
    }
    let mut told = BTreeSet::new();
    for (route, cidr) in routed(facts) {
        let is_v4 = cidr.addr().is_ipv4();
        let lacks_family = |name: &String| {
            let exit = facts.exits.iter().find(|exit| exit.name == *name);
            matches!(exit.map(|exit| &exit.state), Some(ExitState::Up(own))
                if !own.is_empty() && own.iter().all(|it| it.is_ipv4() != is_v4))
        };
        let is_stranded = !route.exits().is_empty() && route.exits().iter().all(lacks_family);
        if is_stranded && route.to.is_none() && told.insert((&route.id, is_v4)) {
            let family = if is_v4 { "IPv4" } else { "IPv6" };
            notes.problem(
                Grade::Warning,
                &route.place,
                format!(
                    "route `{}` matches {cidr}, and none of its exits has an {family} address",
                    route.id
                ),
                "give the exit's device one (IPv6 also needs an MTU of 1280), or take that range out \
                 of `match`",
            );
        }
    }
    if !up.is_empty() {
        notes.otherwise_ok(format!("up: {}", some_of(&up)));
    }
    if !untried.is_empty() {
        notes.skip(&format!("only an agent can try {}", some_of(&untried)));
    }
}

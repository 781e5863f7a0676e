//! Whether an agent is at work, and what it or the given files have to tell.

use byway_api::report::Report;
use byway_config::problem::{Place, Problem};

use crate::doctor::{facts::Facts, finding::Notes};

const SEE_LOG: &str = "see the agent's log, with `kubectl logs` in a cluster";

pub fn configuration(facts: &Facts, notes: &mut Notes) {
    let Some(problems) = &facts.config_problems else {
        return;
    };
    for problem in problems {
        notes.adopt(problem, "correct it, and run `byway check`");
    }
    let (routes, exits) = (facts.defined.routes.len(), facts.defined.exits.len());
    notes.otherwise_ok(format!("valid; routes: {routes}, exits: {exits}"));
}

pub fn check(Facts { agent, unread, .. }: &Facts, notes: &mut Notes) {
    for cause in unread {
        let problem = Problem::error(Default::default(), Place::default(), cause);
        notes.adopt(&problem, "run this as root, in the node's network");
    }
    let start = format!("start it; if it keeps stopping, {SEE_LOG}");
    if agent.is_running {
        for blocker in &agent.report.blockers {
            let problem = Problem::error(
                Default::default(),
                Place::default(),
                format!("not ready: {blocker}"),
            );
            notes.adopt(&problem, SEE_LOG);
        }
        for problem in &agent.report.problems {
            notes.adopt(problem, "check the configuration with `byway check`");
        }
        let revision = agent.report.revision;
        notes.otherwise_ok(format!(
            "ready, at revision {revision} of the configuration"
        ));
    } else if agent.is_in_force {
        notes.error(
            "no agent is running: the kernel carries on with its last routes, and follows no change",
            start,
        );
    } else if agent.report != Report::default() {
        notes.error("an agent has stopped, and nothing is captured", start);
    } else if unread.is_empty() {
        notes.skip("none has run on this node");
    }
}

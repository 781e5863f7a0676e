//! Whether an agent is running, and its problems or those of the given files.

use byway_api::report::Report;
use byway_core::codes;

use crate::doctor::{checks::Findings, facts::Facts};

const SEE_LOG: &str = "see the agent's log, with `kubectl logs` in a cluster";

pub fn configuration(facts: &Facts, found: &mut Findings) {
    let Some(problems) = &facts.config_problems else {
        return;
    };
    for problem in problems {
        found.add(problem.clone(), "correct it, and run `byway check`");
    }
    let (routes, exits) = (facts.defined.routes.len(), facts.defined.exits.len());
    found.otherwise_ok(format!("valid; routes: {routes}, exits: {exits}"));
}

pub fn check(Facts { agent, unread, .. }: &Facts, found: &mut Findings) {
    for error in unread {
        let (code, fix) = match error.is::<serde_json::Error>() {
            true => (codes::STATE_DAMAGED, "move it away"),
            false => (
                codes::NODE_UNREADABLE,
                "run this as root, in the node's network",
            ),
        };
        found.error(code, format!("{error:#}"), fix);
    }
    let start = &format!("start it; if it keeps stopping, {SEE_LOG}");
    if agent.is_running {
        for blocker in &agent.report.blockers {
            let message = format!("not ready: {blocker}");
            found.error(codes::AGENT_NOT_READY, message, SEE_LOG);
        }
        for problem in &agent.report.problems {
            found.add(problem.clone(), SEE_LOG);
        }
        let revision = agent.report.revision;
        found.otherwise_ok(format!(
            "ready, at revision {revision} of the configuration"
        ));
    } else if agent.is_in_force {
        found.error(codes::AGENT_STOPPED,
            "no agent is running: the kernel carries on with its last routes, and follows no change",
            start,
        );
    } else if agent.report != Report::default() {
        found.error(
            codes::AGENT_STOPPED,
            "an agent has stopped, and nothing is captured",
            start,
        );
    } else if unread.is_empty() {
        found.skip("none has run on this node");
    }
}

//! Whether the agent can run here, whether it does, and the problems that it reports.

use byway_api::report::Report;
use byway_config::problem::Problem;
use byway_core::codes;

use crate::doctor::{
    checks::Findings,
    facts::{Bpffs, Facts, Programs, System},
};

const OLDEST_TESTED: (u32, u32) = (6, 1);
/// Each with its bit, and whether `CAP_SYS_ADMIN` implies it.
const NEEDED: [(&str, u32, bool); 3] = [
    ("CAP_BPF", 39, true),
    ("CAP_NET_ADMIN", 12, false),
    ("CAP_PERFMON", 38, true),
];
const SYS_ADMIN: u32 = 21;
const VERDICT_LINES: usize = 4;

pub fn kernel(Facts { system, .. }: &Facts, found: &mut Findings) {
    let release = &system.kernel_release;
    let mut numbers = release.split(|it: char| !it.is_ascii_digit());
    let mut number = || numbers.next()?.parse().ok();
    if (number().zip(number())).is_some_and(|version| version < OLDEST_TESTED) {
        found.warning(
            codes::KERNEL_TOO_OLD,
            format!("Linux {release} is older than 6.1, the oldest that byway is tested on"),
            "use a node image with Linux 6.1 or later",
        );
    }
    match &system.programs {
        Programs::Refused(_) if system.is_in_user_namespace || !lacking(system).is_empty() => {
            found.skip("the programs cannot be tried without the capabilities");
        }
        Programs::Refused(cause) => {
            // The verifier's log follows the error, and ends in its verdict and its statistics.
            let mut lines: Vec<&str> = cause.lines().filter(|it| !it.is_empty()).collect();
            if lines.len() > VERDICT_LINES {
                lines.drain(1..lines.len() - VERDICT_LINES);
            }
            let cause = lines.join(" / ");
            found.error(
                codes::PROGRAMS_REFUSED,
                format!("Linux {release} refuses byway's programs: {cause}"),
                "let the container's seccomp and SELinux profiles allow bpf(), and use Linux 6.1 or \
                 later with CONFIG_BPF_SYSCALL and CONFIG_BPF_JIT; if all that holds, report it \
                 with `byway bugreport`",
            );
        }
        Programs::InUse | Programs::Accepted => found.otherwise_ok(format!(
            "Linux {release} accepts the programs, and has {}",
            if system.has_tcx { "tcx" } else { "no tcx" }
        )),
    }
}

pub fn capabilities(Facts { system, .. }: &Facts, found: &mut Findings) {
    let lacking = lacking(system);
    if !lacking.is_empty() {
        found.error(
            codes::CAPABILITIES_MISSING,
            format!("this process lacks {}", lacking.join(", ")),
            "run it as root on the node, or add that to the container's securityContext.capabilities",
        );
    } else if system.is_in_user_namespace && matches!(system.programs, Programs::Refused(_)) {
        found.error(
            codes::USER_NAMESPACE,
            "this process is in a user namespace, whose capabilities do not count for eBPF",
            "use a node that is not rootless, and do not give the pod `hostUsers: false`",
        );
    }
    found.otherwise_ok("this process may load programs and change the network");
}

fn lacking(system: &System) -> Vec<&'static str> {
    let has = |bit: u32| system.capabilities >> bit & 1 == 1;
    let lacking = (NEEDED.into_iter())
        .filter(|(_, bit, is_implied)| !(has(*bit) || (*is_implied && has(SYS_ADMIN))));
    lacking.map(|(name, ..)| name).collect()
}

pub fn bpffs(Facts { system, agent, .. }: &Facts, found: &mut Findings) {
    let pins = system.pin_dir.display();
    let other = (agent.used_pin_dir.as_ref()).filter(|used| **used != system.pin_dir);
    match (&system.bpffs, other) {
        (Bpffs::Absent, _) => found.error(
            codes::BPFFS_MISSING,
            format!("{pins} is not on a BPF filesystem"),
            "run `mount -t bpf bpf /sys/fs/bpf` on the node, set the chart's mountBpffs=true, or \
             point --pin-dir into one",
        ),
        (Bpffs::ReadOnly, _) => found.error(
            codes::BPFFS_READ_ONLY,
            format!("{pins} is on a BPF filesystem that is mounted read-only"),
            "mount it for writing; in a pod, take `readOnly` off its volumeMount",
        ),
        (Bpffs::Writable, Some(used)) if !agent.is_in_force => found.error(
            codes::PIN_DIR_MISMATCH,
            format!(
                "nothing is pinned in {pins}, and the agent uses {}",
                used.display()
            ),
            "give the --pin-dir at which the agent's directory is seen from here",
        ),
        (Bpffs::Writable, _) => found.otherwise_ok(format!("{pins} is on a BPF filesystem")),
    }
}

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

pub fn agent(Facts { agent, unread, .. }: &Facts, found: &mut Findings) {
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
        for blocker in &agent.report.blocked_by {
            let message = format!("not ready: {}", blocker.message);
            found.add(
                Problem {
                    message,
                    ..blocker.clone()
                },
                SEE_LOG,
            );
        }
        for problem in &agent.report.problems {
            found.add(problem.clone(), SEE_LOG);
        }
        let revision = agent.report.revision;
        found.otherwise_ok(format!(
            "ready, at revision {revision} of the configuration"
        ));
    } else if agent.is_in_force {
        found.error(codes::AGENT_STOPPED, "no agent is running: the kernel carries on with its last routes, and follows no change", start);
    } else if agent.report != Report::default() {
        let message = "an agent has stopped, and nothing is captured";
        found.error(codes::AGENT_STOPPED, message, start);
    } else if unread.is_empty() {
        found.skip("none has run on this node");
    }
}

//! From facts to findings. Nothing here reads a file, a clock or the kernel.

mod devices;
mod routes;
mod system;
mod tunnels;

use byway_api::doctor::{Diagnosis, Finding, Grade};
use byway_config::problem::{Code, Problem};
use byway_core::codes;

use super::facts::Facts;

type Check = fn(&Facts, &mut Findings);

/// The agent's own problems come last, so that those which a check words better are left out.
const CHECKS: [(&str, Check); 12] = [
    ("kernel", system::kernel),
    ("capabilities", system::capabilities),
    ("bpffs", system::bpffs),
    ("cni", devices::cni),
    ("hooks", devices::hooks),
    ("mtu", tunnels::sizes),
    ("tunnels", tunnels::check),
    ("ranges", routes::ranges),
    ("exits", routes::exits),
    ("policies", routes::policies),
    ("config", system::configuration),
    ("agent", system::agent),
];

/// The findings so far, and the check that is adding to them.
#[derive(Default)]
struct Findings {
    check: &'static str,
    all: Vec<Finding>,
}

impl Findings {
    fn error(&mut self, code: Code, message: impl Into<String>, fix: &str) {
        self.add(codes::error(code, message), fix);
    }

    fn warning(&mut self, code: Code, message: impl Into<String>, fix: &str) {
        self.add(codes::warning(code, message), fix);
    }

    /// `fix` is for a problem that has none of its own. What an earlier check has found is left out.
    fn add(&mut self, problem: Problem, fix: &str) {
        let is_same = |it: &Finding| it.message == problem.message && it.place == problem.place;
        if !self.all.iter().any(is_same) {
            self.all.push(Finding::of(self.check, problem, fix));
        }
    }

    /// Says what was seen, unless this check has found a problem.
    fn otherwise_ok(&mut self, message: impl Into<String>) {
        if self.all.iter().all(|it| it.check != self.check) {
            self.note(Grade::Ok, message.into());
        }
    }

    fn skip(&mut self, why: &str) {
        self.note(Grade::Skipped, why.to_owned());
    }

    fn note(&mut self, grade: Grade, message: String) {
        self.all.push(Finding::note(self.check, grade, message));
    }
}

pub fn diagnose(facts: &Facts) -> Diagnosis {
    let mut found = Findings::default();
    for (name, check) in CHECKS {
        found.check = name;
        check(facts, &mut found);
    }
    Diagnosis::of(found.all)
}

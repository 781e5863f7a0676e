//! Collects problems, and keeps one bad source from burying the rest.

use std::collections::BTreeMap;

use crate::{
    Diagnostic,
    limits::MAX_PROBLEMS,
    problem::{Place, Problem, Severity},
    source::source_of,
};

#[derive(Clone, Default)]
pub struct Report {
    problems: Vec<Problem>,
    counts: BTreeMap<(Severity, Place), usize>,
}

impl Report {
    pub fn error(&mut self, place: Place, why: Diagnostic) {
        self.add(why.error_at(place));
    }

    pub fn warning(&mut self, place: Place, why: Diagnostic) {
        self.add(Problem {
            severity: Severity::Warning,
            ..why.error_at(place)
        });
    }

    /// `other` is of other sources.
    pub fn add_all(&mut self, other: &Self) {
        self.problems.extend_from_slice(&other.problems);
        for (kind, count) in &other.counts {
            *self.counts.entry(kind.clone()).or_default() += count;
        }
    }

    fn add(&mut self, problem: Problem) {
        let kind = (problem.severity, source_of(&problem.place));
        let count = self.counts.entry(kind).or_default();
        *count += 1;
        if *count <= MAX_PROBLEMS {
            self.problems.push(problem);
        }
    }

    pub fn into_problems(mut self) -> Vec<Problem> {
        self.problems.sort();
        self.problems.dedup();
        for ((severity, place), count) in self.counts {
            if count > MAX_PROBLEMS {
                let more = count - MAX_PROBLEMS;
                let why = diagnostic!(
                    MORE_PROBLEMS: "{more} more not shown";
                    "fix the first {MAX_PROBLEMS} to see them"
                );
                self.problems.push(Problem {
                    severity,
                    ..why.error_at(place)
                });
            }
        }
        self.problems.sort_by_key(|problem| problem.severity);
        self.problems
    }
}

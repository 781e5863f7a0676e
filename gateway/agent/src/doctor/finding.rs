//! What the doctor says. It is JSON that users see: add fields, and rename or remove none.

use byway_config::problem::{Place, Problem, Severity};
use serde::Serialize;

#[derive(Serialize)]
pub struct Diagnosis {
    /// Whether there is no error and no warning.
    pub ok: bool,
    /// Errors first, then warnings.
    pub findings: Vec<Finding>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Grade {
    Error,
    Warning,
    /// There is nothing to judge yet, or another finding stands in the way.
    Skipped,
    Ok,
}

#[derive(Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub grade: Grade,
    #[serde(flatten)]
    pub place: Place,
    pub message: String,
    /// Every error and warning has one.
    pub fix: Option<String>,
}

impl Grade {
    pub fn is_problem(self) -> bool {
        self <= Self::Warning
    }
}

impl From<Severity> for Grade {
    fn from(severity: Severity) -> Self {
        match severity {
            Severity::Error => Self::Error,
            Severity::Warning => Self::Warning,
        }
    }
}

/// The findings so far, and the check that is adding to them.
#[derive(Default)]
pub struct Notes {
    pub check: &'static str,
    pub findings: Vec<Finding>,
}

impl Notes {
    pub fn error(&mut self, message: impl Into<String>, fix: impl Into<String>) {
        self.problem(Grade::Error, &Place::default(), message, fix);
    }

    pub fn warning(&mut self, message: impl Into<String>, fix: impl Into<String>) {
        self.problem(Grade::Warning, &Place::default(), message, fix);
    }

    pub fn problem(
        &mut self,
        grade: Grade,
        place: &Place,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) {
        self.add(grade, place.clone(), message.into(), Some(fix.into()));
    }

    /// Takes on a problem that is worded elsewhere, where the fix follows the last semicolon.
    /// One that an earlier check has told is left out.
    pub fn adopt(&mut self, problem: &Problem, fallback_fix: &str) {
        let text = &problem.text();
        let (message, fix) = text.rsplit_once("; ").unwrap_or((text, fallback_fix));
        let is_told = |it: &Finding| it.message == message && it.place == problem.place;
        if !self.findings.iter().any(is_told) {
            self.problem(problem.severity.into(), &problem.place, message, fix);
        }
    }

    /// Says what was seen, unless this check has found a problem.
    pub fn otherwise_ok(&mut self, message: impl Into<String>) {
        if self.findings.iter().all(|it| it.check != self.check) {
            self.add(Grade::Ok, Place::default(), message.into(), None);
        }
    }

    pub fn skip(&mut self, why: &str) {
        self.add(Grade::Skipped, Place::default(), why.to_owned(), None);
    }

    fn add(&mut self, grade: Grade, place: Place, message: String, fix: Option<String>) {
        self.findings.push(Finding {
            check: self.check,
            grade,
            place,
            message,
            fix,
        });
    }
}

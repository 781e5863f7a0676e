//! What `doctor` finds, and its text. It is JSON that users see: add fields, and rename or remove none.

use std::fmt;

use byway_config::problem::{Code, Place, Problem, Severity};
use serde::{Deserialize, Serialize};

use crate::text::{counted, plain};

#[derive(Serialize, Deserialize)]
pub struct Diagnosis {
    /// Whether there is no error and no warning.
    pub ok: bool,
    /// Errors first, then warnings.
    pub findings: Vec<Finding>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Grade {
    Error,
    Warning,
    /// There is nothing to judge yet, or another finding stands in the way.
    Skipped,
    Ok,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Finding {
    pub check: String,
    pub grade: Grade,
    /// Every error and warning has a code and a fix.
    pub code: Option<Code>,
    #[serde(flatten)]
    pub place: Place,
    pub message: String,
    pub fix: Option<String>,
}

impl Diagnosis {
    pub fn of(mut findings: Vec<Finding>) -> Self {
        findings.sort_by_key(|finding| finding.grade);
        Self {
            ok: !findings.iter().any(|finding| finding.grade.is_problem()),
            findings,
        }
    }
}

impl Finding {
    /// `fix` is for a problem that has none of its own.
    pub fn of(check: &str, problem: Problem, fix: &str) -> Self {
        Self {
            check: check.to_owned(),
            grade: match problem.severity {
                Severity::Error => Grade::Error,
                Severity::Warning => Grade::Warning,
            },
            code: Some(problem.code),
            place: problem.place,
            message: problem.message,
            fix: problem.fix.or(Some(fix.to_owned())),
        }
    }

    /// One that is no problem.
    pub fn note(check: &str, grade: Grade, message: String) -> Self {
        Self {
            check: check.to_owned(),
            grade,
            code: None,
            place: Place::default(),
            message,
            fix: None,
        }
    }
}

impl Grade {
    pub fn is_problem(self) -> bool {
        self <= Self::Warning
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for it in &self.findings {
            let grade = format!("{:?}", it.grade).to_lowercase();
            writeln!(
                f,
                "{grade:<9}{:<14}{}",
                plain(&it.check),
                plain(&it.message)
            )?;
            if it.place != Place::default() {
                writeln!(f, "{:23}in: {}", "", plain(&it.place.to_string()))?;
            }
            if let Some(fix) = &it.fix {
                writeln!(f, "{:23}fix: {}", "", plain(fix))?;
            }
        }
        let problems = self.findings.iter().filter(|it| it.grade.is_problem());
        match problems.count() {
            0 => f.write_str("found no problem"),
            count => write!(f, "found {}", counted(count, "problem")),
        }
    }
}

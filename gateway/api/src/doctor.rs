//! What `doctor` finds, and its text. It is JSON that users see: add fields, and rename or remove none.

use std::fmt;

use byway_config::problem::{Code, Place};
use serde::Serialize;

use crate::text::{counted, plain};

#[derive(Serialize)]
pub struct Diagnosis {
    /// Whether there is no error and no warning.
    pub ok: bool,
    /// Errors first, then warnings.
    pub findings: Vec<Finding>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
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
    /// Every error and warning has a code and a fix.
    pub code: Option<Code>,
    #[serde(flatten)]
    pub place: Place,
    pub message: String,
    pub fix: Option<String>,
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
            writeln!(f, "{grade:<9}{:<14}{}", it.check, plain(&it.message))?;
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

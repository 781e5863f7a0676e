//! A problem as a parser finds it, before it has a place and a severity.

use std::{error::Error, fmt};

use crate::problem::{Code, Place, Problem, Severity};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Diagnostic {
    pub code: Code,
    pub message: String,
    pub fix: Option<String>,
}

/// `diagnostic!(CODE: "message {}", argument; "fix {}", argument)`. The fix is optional.
#[macro_export]
macro_rules! diagnostic {
    ($code:ident: $message:literal $(, $argument:expr)* $(; $($fix:tt)+)?) => {
        $crate::Diagnostic {
            code: $crate::codes::$code,
            message: format!($message $(, $argument)*),
            fix: None$(.or(Some(format!($($fix)+))))?,
        }
    };
}

/// As [`diagnostic!`], for an invalid value.
macro_rules! invalid {
    ($($words:tt)+) => { diagnostic!(INVALID_VALUE: $($words)+) };
}

impl Diagnostic {
    /// Says first what the message is about.
    pub fn about(self, subject: impl fmt::Display) -> Self {
        let message = format!("{subject}: {}", self.message);
        Self { message, ..self }
    }

    /// Offers a likely spelling in place of the fix, if there is one.
    pub(crate) fn or_guess(mut self, guess: Option<&str>) -> Self {
        if let Some(guess) = guess {
            self.message += &format!(", did you mean `{guess}`?");
            self.fix = None;
        }
        self
    }

    /// For a problem that is in no file of the configuration.
    pub fn warning(self) -> Problem {
        Problem {
            severity: Severity::Warning,
            ..self.error_at(Place::default())
        }
    }

    pub fn error_at(self, place: Place) -> Problem {
        Problem {
            fix: self.fix,
            ..Problem::error(self.code, place, self.message)
        }
    }
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.clone().error_at(Place::default()).text())
    }
}

impl Error for Diagnostic {}

impl From<Diagnostic> for String {
    fn from(diagnostic: Diagnostic) -> Self {
        diagnostic.to_string()
    }
}

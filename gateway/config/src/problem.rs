//! Something that a user should know about, with where it is and how to fix it.

use std::{borrow::Cow, fmt};

use derive_more::Display;
use serde::{Deserialize, Serialize};

/// A RouteSet is read as a ConfigMap whose name starts so. No true one has a capital letter.
pub const ROUTE_SET_PREFIX: &str = "RouteSet.";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
#[serde(rename_all = "lowercase")]
#[display(rename_all = "lowercase")]
pub enum Severity {
    Error,
    Warning,
}

/// Where something was written.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub file: Option<String>,
    /// `namespace/name`, or the name alone in a manifest that has no namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub configmap: Option<String>,
    /// `namespace/name`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    /// The ConfigMap's key, or the Service's annotation.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// Counted from 1: in the file if there is one, else in the ConfigMap's key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub line: Option<usize>,
}

/// What kind of problem it is. Programs match on it, so a code keeps its name and its meaning.
///
/// It is no enum, since the plugin shows the codes of agents that are newer than itself.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display,
)]
pub struct Code(pub Cow<'static, str>);

/// Declares codes, and `ALL`, which lists each with its meaning for the manual.
#[macro_export]
macro_rules! codes {
    ($($name:ident = $code:literal: $meaning:literal,)*) => {
        $(
            #[doc = $meaning]
            pub const $name: $crate::problem::Code = $crate::problem::Code(::std::borrow::Cow::Borrowed($code));
        )*
        pub const ALL: &[(&str, &str)] = &[$(($code, $meaning),)*];
    };
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "Shown", into = "Shown")]
pub struct Problem {
    pub severity: Severity,
    pub place: Place,
    /// What is wrong.
    pub message: String,
    pub fix: Option<String>,
    pub code: Code,
}

/// In JSON, `message` ends with the fix.
#[derive(Serialize, Deserialize)]
struct Shown {
    severity: Severity,
    #[serde(default)]
    code: Code,
    #[serde(flatten)]
    place: Place,
    message: String,
    fix: Option<String>,
}

impl Problem {
    pub fn error(code: Code, place: Place, message: impl Into<String>) -> Self {
        Self {
            severity: Severity::Error,
            place,
            message: message.into(),
            fix: None,
            code,
        }
    }

    pub fn warning(code: Code, place: Place, message: impl Into<String>) -> Self {
        Self {
            severity: Severity::Warning,
            ..Self::error(code, place, message)
        }
    }

    pub fn is_error(&self) -> bool {
        self.severity == Severity::Error
    }

    pub fn with_fix(self, fix: impl Into<String>) -> Self {
        Self {
            fix: Some(fix.into()),
            ..self
        }
    }

    /// For a message that is [`text`](Self::text) already.
    pub fn ending_with_fix(mut self, fix: Option<String>) -> Self {
        let ending = fix.as_ref().map(|fix| format!("; {fix}"));
        if let Some(message) = ending.and_then(|it| self.message.strip_suffix(&it)) {
            self.message.truncate(message.len());
        }
        Self { fix, ..self }
    }

    /// The message and the fix, as one sentence.
    pub fn text(&self) -> String {
        match &self.fix {
            Some(fix) => format!("{}; {fix}", self.message),
            None => self.message.clone(),
        }
    }
}

impl From<Problem> for Shown {
    fn from(problem: Problem) -> Self {
        Self {
            message: problem.text(),
            severity: problem.severity,
            code: problem.code,
            place: problem.place,
            fix: problem.fix,
        }
    }
}

impl From<Shown> for Problem {
    fn from(shown: Shown) -> Self {
        let problem = Self::error(shown.code, shown.place, shown.message);
        Self {
            severity: shown.severity,
            ..problem.ending_with_fix(shown.fix)
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(id) = self
            .configmap
            .as_ref()
            .filter(|it| it.contains(ROUTE_SET_PREFIX))
        {
            let id = id.replace(ROUTE_SET_PREFIX, "");
            // An agent writes each field and each route on a line of its own.
            return match (&self.file, self.line) {
                (Some(file), Some(line)) => write!(f, "{file}, RouteSet {id}, line {line}"),
                (None, Some(1)) => write!(f, "RouteSet {id}, spec.cluster"),
                (None, Some(2)) => write!(f, "RouteSet {id}, spec.exits"),
                (None, Some(line @ 4..)) => write!(f, "RouteSet {id}, spec.routes[{}]", line - 4),
                _ => write!(f, "RouteSet {id}"),
            };
        }
        let key_word = self.service.as_ref().map_or("key", |_| "annotation");
        let named = |word, name: &Option<String>| Some(format!("{word} {}", name.as_ref()?));
        let parts = [
            self.file.clone(),
            named("ConfigMap", &self.configmap),
            named("Service", &self.service),
            named(key_word, &self.key),
            self.line.map(|line| format!("line {line}")),
        ];
        f.write_str(&parts.into_iter().flatten().collect::<Vec<_>>().join(", "))
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: ", self.severity)?;
        if self.place != Place::default() {
            write!(f, "{}: ", self.place)?;
        }
        f.write_str(&self.text())
    }
}

//! What became of each ConfigMap and Service, and which of those results have an Event already.

use std::collections::BTreeMap;

use byway_config::{Accepted, LabelSelector, ids::id_of, problem::Problem};
use serde::{Deserialize, Serialize};

/// Leaves room for the suffix in an object name's 253 characters.
const MAX_NAME_PREFIX: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Kind {
    ConfigMap,
    RouteSet,
    Service,
}

/// What the configuration reader made of one version of one object. The same on every node.
pub struct Verdict {
    pub kind: Kind,
    /// `namespace/name`.
    pub object: String,
    pub uid: String,
    /// A ConfigMap's resource version, a RouteSet's generation, or a digest of a Service's annotations.
    pub version: String,
    pub accepted: Accepted,
    /// Errors first.
    pub problems: Vec<Problem>,
    /// Of a RouteSet: the `nodes` of each of its routes.
    pub nodes: Vec<LabelSelector>,
}

/// The results that have an Event, by object. Stored, so that a restart sends nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Announced(pub BTreeMap<String, History>);

/// One version's results. There are several when it depends on another ConfigMap that changes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct History {
    version: String,
    latest: u64,
    /// How often each result has come up. An agent that joins late counts no higher than the
    /// others, so its names are among theirs.
    times: BTreeMap<u64, u32>,
}

impl Announced {
    /// The Event's name, if the verdict is news.
    pub fn note(&mut self, verdict: &Verdict) -> Option<String> {
        // Places and not words: those may differ with an agent's release and its last good routes.
        let errors: Vec<String> = verdict.errors().map(|it| it.place.to_string()).collect();
        let result = id_of(&errors.join("\n"));
        let version = format!("{}/{}", verdict.uid, verdict.version);
        let history = self.0.entry(verdict.key()).or_default();
        if history.version != version {
            *history = History {
                version,
                ..History::default()
            };
        }
        if std::mem::replace(&mut history.latest, result) == result {
            return None;
        }
        let times = history.times.entry(result).or_default();
        *times = times.saturating_add(1);
        let id = id_of(&format!("{} {result} {times}", history.version));
        let prefix: String = verdict.names().1.chars().take(MAX_NAME_PREFIX).collect();
        Some(format!("{}.{id:016x}", prefix.trim_end_matches(['.', '-'])))
    }
}

impl Verdict {
    /// In [`Announced`].
    pub fn key(&self) -> String {
        match self.kind {
            Kind::ConfigMap | Kind::RouteSet => self.object.clone(),
            Kind::Service => format!("Service/{}", self.object),
        }
    }

    pub fn names(&self) -> (&str, &str) {
        self.object.split_once('/').unwrap_or_default()
    }

    pub fn errors(&self) -> impl Iterator<Item = &Problem> {
        self.problems.iter().filter(|problem| problem.is_error())
    }
}

#[cfg(test)]
mod tests {

    use super::*;

    fn verdict(version: &str, errors: &[&str]) -> Verdict {
        let error =
            |message: &&str| crate::codes::error(byway_config::codes::INVALID_VALUE, *message);
        let mut problems: Vec<Problem> = errors.iter().map(error).collect();
        problems.iter_mut().for_each(|it| it.place.line = Some(1));
        Verdict {
            kind: Kind::ConfigMap,
            object: "a/b".to_owned(),
            uid: "uid".to_owned(),
            version: version.to_owned(),
            accepted: Accepted::default(),
            problems,
            nodes: Vec::new(),
        }
    }

    #[test]
    fn a_result_that_returns_gets_a_new_name_and_a_late_agent_makes_none() {
        let (good, bad) = (verdict("1", &[]), verdict("1", &["no such exit"]));
        let mut early = Announced::default();
        let names = [&good, &bad, &good].map(|verdict| early.note(verdict).unwrap());
        assert!(names[0] != names[1] && names[0] != names[2] && names[1] != names[2]);
        assert_eq!(early.note(&good), None);

        let mut late = Announced::default();
        for verdict in [&bad, &good] {
            assert!(names.contains(&late.note(verdict).unwrap()));
        }
        assert!(!names.contains(&late.note(&verdict("2", &[])).unwrap()));
    }
}

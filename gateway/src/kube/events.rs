//! Telling the author of a ConfigMap or a Service what became of it, once for the whole cluster.
//!
//! Every agent derives the same name for an Event, so the API server keeps only the first copy.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use byway_core::{
    config::Accepted,
    ids::id_of,
    problem::{Place, Problem, Severity},
};
use k8s_openapi::{api::core::v1::Event, jiff::Timestamp};
use kube::{Api, api::PostParams};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::{sync::mpsc::UnboundedReceiver, time::sleep};

use super::{
    Condition, Deliver, Subject, Update,
    backoff::{self, Backoff},
    client::{Connection, Failure},
};
use crate::text::{counted, plain};

/// The agents' requests for one edit are spread over this time.
const SPREAD: Duration = Duration::from_secs(5);
const PACE: Duration = Duration::from_millis(200);
/// The most Events of one object that wait to be sent. The oldest give way.
const MAX_WAITING: usize = 4;
/// The limit of the `events.k8s.io` API.
pub const MAX_MESSAGE_BYTES: usize = 1024;
/// Leaves room for the suffix in an object name's 253 characters.
const MAX_NAME_PREFIX: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Kind {
    ConfigMap,
    Service,
}

/// What the configuration reader made of one version of one object. The same on every node.
pub struct Verdict {
    pub kind: Kind,
    /// `namespace/name`.
    pub object: String,
    pub uid: String,
    /// A ConfigMap's resource version, or a digest of a Service's annotations.
    pub version: String,
    pub accepted: Accepted,
    /// Errors first.
    pub problems: Vec<Problem>,
}

/// The results that have an Event, by object. Stored, so that a restart sends nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Announced(BTreeMap<String, History>);

/// One version's results. There are several when it depends on another ConfigMap that changes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
struct History {
    version: String,
    latest: u64,
    /// How often each result has come up. An agent that joins late counts no higher than the
    /// others, so its names are among theirs.
    times: BTreeMap<u64, u32>,
}

impl Announced {
    /// The Event's name, if the verdict is news.
    fn note(&mut self, verdict: &Verdict) -> Option<String> {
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

pub async fn announce(
    mut announced: Announced,
    mut inbox: UnboundedReceiver<Vec<Verdict>>,
    deliver: Deliver<'_>,
) {
    while let Some(verdicts) = inbox.recv().await {
        let (before, mut waiting) = (announced.clone(), VecDeque::new());
        enqueue(verdicts, &mut announced, &mut waiting);
        if !waiting.is_empty() {
            sleep(backoff::between(Duration::ZERO, SPREAD)).await;
        }
        let (mut connection, mut backoff) = (Connection::default(), Backoff::default());
        while let Some((name, verdict)) = waiting.front() {
            match create(&mut connection, name, verdict).await {
                Err(failure) if is_worth_retrying(&failure) => {
                    deliver(Update::Condition(
                        Subject::Events,
                        Condition::from(&failure),
                    ));
                    backoff.wait_after(&failure).await;
                    // One namespace's quota or policy must not hold up the others' Events.
                    let namespace = verdict.names().0.to_owned();
                    waiting
                        .make_contiguous()
                        .sort_by_key(|(_, it)| it.names().0 == namespace);
                }
                _ => {
                    waiting.pop_front();
                    sleep(PACE).await;
                }
            }
            while let Ok(verdicts) = inbox.try_recv() {
                enqueue(verdicts, &mut announced, &mut waiting);
            }
        }
        if announced != before {
            deliver(Update::Announced(announced.clone()));
        }
        deliver(Update::Condition(Subject::Events, Condition::InSync));
    }
}

fn enqueue(
    verdicts: Vec<Verdict>,
    announced: &mut Announced,
    waiting: &mut VecDeque<(String, Verdict)>,
) {
    let present: BTreeMap<String, Verdict> = verdicts
        .into_iter()
        .map(|verdict| (verdict.key(), verdict))
        .collect();
    announced.0.retain(|id, _| present.contains_key(id));
    waiting.retain(|(_, verdict)| present.contains_key(&verdict.key()));
    for (id, verdict) in present {
        let Some(name) = announced.note(&verdict) else {
            continue;
        };
        let own: Vec<usize> = (0..waiting.len())
            .filter(|index| waiting[*index].1.key() == id)
            .collect();
        if own.len() >= MAX_WAITING {
            waiting.remove(own[0]);
        }
        waiting.push_back((name, verdict));
    }
}

/// Not if another agent was first, the namespace is gone, or the Event will never be valid.
fn is_worth_retrying(failure: &Failure) -> bool {
    !matches!(failure.code, Some(400 | 404 | 409 | 422))
}

async fn create(connection: &mut Connection, name: &str, verdict: &Verdict) -> Result<(), Failure> {
    let (namespace, object) = verdict.names();
    let (kind, reason) = match verdict.errors().next() {
        Some(_) => ("Warning", "Refused"),
        None => ("Normal", "Accepted"),
    };
    let now = Timestamp::now().strftime("%FT%TZ").to_string();
    let event = json!({
        "metadata": {"namespace": namespace, "name": name},
        "involvedObject": {
            "apiVersion": "v1",
            "kind": verdict.kind,
            "namespace": namespace,
            "name": object,
            "uid": verdict.uid,
            "resourceVersion": (verdict.kind == Kind::ConfigMap).then_some(&verdict.version),
        },
        "type": kind,
        "reason": reason,
        "message": verdict.message(),
        "source": {"component": "byway"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    });
    let event: Event = serde_json::from_value(event).map_err(kube::Error::SerdeError)?;
    let request = async |client| {
        let events = Api::<Event>::namespaced(client, namespace);
        events.create(&PostParams::default(), &event).await
    };
    connection.ask(request).await.map(drop)
}

impl Verdict {
    /// In [`Announced`].
    fn key(&self) -> String {
        match self.kind {
            Kind::ConfigMap => self.object.clone(),
            Kind::Service => format!("Service/{}", self.object),
        }
    }

    fn names(&self) -> (&str, &str) {
        self.object.split_once('/').unwrap_or_default()
    }

    fn errors(&self) -> impl Iterator<Item = &Problem> {
        let problems = self.problems.iter();
        problems.filter(|problem| problem.severity == Severity::Error)
    }

    fn message(&self) -> String {
        let (routes, exits) = (
            counted(self.accepted.routes, "route"),
            counted(self.accepted.exits, "exit"),
        );
        let (mut message, command) = match self.kind {
            Kind::ConfigMap => (format!("{routes} and {exits} accepted"), "check"),
            Kind::Service => (format!("{routes} accepted"), "status"),
        };
        for (shown, problem) in self.problems.iter().enumerate() {
            let mut problem = problem.clone();
            problem.place = Place {
                configmap: None,
                ..problem.place
            };
            let line = format!("\n{}", plain(&problem.to_string()));
            let rest = format!(
                "\n{} more: see `byway {command}`",
                self.problems.len() - shown
            );
            let room = MAX_MESSAGE_BYTES.saturating_sub(message.len() + rest.len());
            if line.len() > room {
                if shown == 0 {
                    message.push_str(&line[..line.floor_char_boundary(room)]);
                }
                return message + &rest;
            }
            message.push_str(&line);
        }
        message
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(version: &str, errors: &[&str]) -> Verdict {
        let error = |message: &&str| Problem::error(Place::default(), *message);
        let mut problems: Vec<Problem> = errors.iter().map(error).collect();
        problems.iter_mut().for_each(|it| it.place.line = Some(1));
        Verdict {
            kind: Kind::ConfigMap,
            object: "a/b".to_owned(),
            uid: "uid".to_owned(),
            version: version.to_owned(),
            accepted: Accepted::default(),
            problems,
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

    #[test]
    fn a_message_is_bounded_and_says_what_it_leaves_out() {
        for length in [10, 300, 5000] {
            let message = verdict("1", &[&*"é".repeat(length); 100]).message();
            assert!(message.len() <= MAX_MESSAGE_BYTES, "{message}");
            assert!(message.contains("line 1: éé") && message.contains(" more: "));
        }
    }
}

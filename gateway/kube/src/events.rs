//! Telling the author of a ConfigMap or a Service what became of it, once for the whole cluster.
//!
//! Every agent derives the same name for an Event, so the API server keeps only the first copy.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use byway_api::text::{counted, plain};
use byway_core::cluster::{Announced, Condition, Kind, Subject, Update, Verdict};
use k8s_openapi::{api::core::v1::Event, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::{Api, api::PostParams};
use serde_json::{Value, json};
use tokio::{sync::mpsc::UnboundedReceiver, time::sleep};

use crate::{
    Deliver,
    backoff::{self, Backoff},
    client::{Connection, Failure},
};

/// The agents' requests for one edit are spread over this time.
const SPREAD: Duration = Duration::from_secs(5);
const PACE: Duration = Duration::from_millis(200);
/// The most Events of one object that wait to be sent. The oldest give way.
const MAX_WAITING: usize = 4;
/// The limit of the `events.k8s.io` API.
pub const MAX_MESSAGE_BYTES: usize = 1024;

pub(crate) async fn announce(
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
                    deliver(Update::Condition(Subject::Events, (&failure).into()));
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
    let present: BTreeMap<_, _> = verdicts.into_iter().map(|it| (it.key(), it)).collect();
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
        "message": message_of(verdict),
        "source": {"component": "byway"},
    });
    post(connection, namespace, event).await
}

/// Creates an Event that has happened once, just now.
pub async fn post(
    connection: &mut Connection,
    namespace: &str,
    event: Value,
) -> Result<(), Failure> {
    let mut event: Event = serde_json::from_value(event).map_err(kube::Error::SerdeError)?;
    let now = Some(Time(Timestamp::now()));
    (event.first_timestamp, event.last_timestamp, event.count) = (now.clone(), now, Some(1));
    let create = async |api: Api<Event>| api.create(&PostParams::default(), &event).await;
    connection.ask_in(namespace, create).await.map(drop)
}

fn message_of(verdict: &Verdict) -> String {
    let routes = counted(verdict.accepted.routes, "route");
    let exits = counted(verdict.accepted.exits, "exit");
    let (accepted, command) = match verdict.kind {
        Kind::ConfigMap | Kind::RouteSet => (format!("{routes} and {exits} accepted"), "check"),
        Kind::Service => (format!("{routes} accepted"), "status"),
    };
    let (mut lines, mut length) = (Vec::new(), accepted.len());
    for (shown, problem) in verdict.problems.iter().enumerate() {
        let mut problem = problem.clone();
        problem.place.configmap = None;
        let line = plain(&problem.to_string());
        let rest = format!(
            "{} more: see `byway {command}`",
            verdict.problems.len() - shown
        );
        let room = MAX_MESSAGE_BYTES.saturating_sub(length + rest.len() + 2);
        if line.len() > room {
            lines.extend((shown == 0).then(|| line[..line.floor_char_boundary(room)].to_owned()));
            lines.push(rest);
            break;
        }
        length += line.len() + 1;
        lines.push(line);
    }
    // `kubectl get events` shows only the first line.
    let has_errors = verdict.errors().next().is_some();
    lines.insert(if has_errors { lines.len() } else { 0 }, accepted);
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use byway_config::problem::{Place, Problem};

    use super::*;

    #[test]
    fn a_message_is_bounded_and_says_what_it_leaves_out() {
        for length in [10, 300, 5000] {
            let place = Place {
                line: Some(1),
                ..Place::default()
            };
            let problem = Problem::error(
                byway_config::codes::INVALID_VALUE,
                place,
                "é".repeat(length),
            );
            let message = message_of(&Verdict {
                kind: Kind::ConfigMap,
                object: "a/b".to_owned(),
                uid: "uid".to_owned(),
                version: "1".to_owned(),
                accepted: Default::default(),
                problems: vec![problem; 100],
                nodes: Vec::new(),
            });
            assert!(message.len() <= MAX_MESSAGE_BYTES, "{message}");
            assert!(message.starts_with("error: line 1: éé") && message.contains(" more: "));
        }
    }
}

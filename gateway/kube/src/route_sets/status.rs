//! The leader's work. Each write of a status is sent to every agent, so it writes seldom.

use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use byway_api::text::plain;
use byway_config::ROUTE_SET_PREFIX;
use byway_core::cluster::{
    self, Subject, Update, Verdict,
    route_sets::{Condition, Digests, Node, NodeState, accepted},
};
use jiff::Timestamp;
use k8s_openapi::api::{coordination::v1::Lease, core::v1 as api};
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, DynamicObject, Patch, PatchParams},
    core::Request,
};
use serde_json::{Value, json};
use tokio::{
    sync::watch::Receiver,
    time::{Instant, sleep},
};

use super::{Own, id_of, leases, path};
use crate::{
    Deliver,
    client::{Connection, Failure},
    leases::Home,
    watch::Watch,
};

const BETWEEN_PASSES: Duration = Duration::from_millis(500);
const BETWEEN_WRITES: Duration = Duration::from_millis(200);
const AFTER_FAILURE: Duration = Duration::from_secs(5);
/// Before a write that changes only a message, as each node's report would.
const BETWEEN_REWORDINGS: Duration = Duration::from_secs(10);
/// So long may a new node wait for its agent, without making every ready RouteSet unready.
const NEW_NODE_SECONDS: i64 = 300;

#[derive(Clone, PartialEq)]
struct Written {
    uid: String,
    generation: i64,
    status: Value,
}

/// Each is `None` until it is listed.
#[derive(Default)]
struct Seen {
    nodes: Option<BTreeMap<String, Node>>,
    states: Option<BTreeMap<String, NodeState>>,
    sets: Option<BTreeMap<String, Written>>,
}

/// Never returns.
pub async fn keep(home: &Home, has_teams: bool, own: Receiver<Own>, deliver: Deliver<'_>) {
    let seen = RefCell::new(Seen::default());
    let report = |it| deliver(Update::Condition(Subject::RouteSetsStatus, it));
    let failing = |it| {
        if it != cluster::Condition::InSync {
            report(it);
        }
    };
    let node = |it: api::Node| {
        let created_at = it.creation_timestamp().map_or(0, |it| it.0.as_second());
        Some((
            it.name_any(),
            Node {
                labels: it.metadata.labels.unwrap_or_default(),
                created_at,
            },
        ))
    };
    let written = |it: DynamicObject| {
        let written = Written {
            uid: it.uid()?,
            generation: it.metadata.generation?,
            status: it.data["status"].clone(),
        };
        Some((id_of(&it)?, written))
    };
    let of_nodes = format!("{}={}", leases::LABEL, leases::OF_A_NODE);
    let write = async {
        let (mut digests, mut written_at) = (Digests::default(), BTreeMap::new());
        let mut connection = Connection::default();
        loop {
            sleep(BETWEEN_PASSES).await;
            let (due, gone) = plan(&own.borrow(), &seen.borrow(), &mut digests, &mut written_at);
            let mut outcome = Ok(());
            // What the others need may have changed by the time that these are written.
            for (id, patch) in due.into_iter().take(5) {
                written_at.insert(id.clone(), Instant::now());
                outcome = outcome.and(patch_status(&mut connection, &id, patch).await);
                sleep(BETWEEN_WRITES).await;
            }
            if let Some(node) = gone {
                let delete = async |api: Api<Lease>| {
                    api.delete(&leases::name_for(&node), &DeleteParams::default())
                        .await
                };
                outcome = outcome.and(connection.ask_in(&home.namespace, delete).await.map(drop));
            }
            match outcome {
                Err(failure) if !matches!(failure.code, Some(404 | 409)) => {
                    report((&failure).into());
                    sleep(AFTER_FAILURE).await;
                }
                _ => {}
            }
        }
    };
    tokio::join!(
        Watch::at("/api/v1/nodes", failing)
            .paged()
            .run(node, async |all, _| seen.borrow_mut().nodes =
                Some(all.values().cloned().collect())),
        Watch::at(Lease::url_path(&(), Some(&home.namespace)), failing)
            .labels(of_nodes)
            .run(leases::state_in, async |all, _| seen.borrow_mut().states =
                Some(all.values().cloned().collect())),
        Watch::at(path((!has_teams).then_some(&home.namespace)), report)
            .run(written, async |all, _| seen.borrow_mut().sets =
                Some(all.values().cloned().collect())),
        write,
    );
}

/// The patches that are due, the longest waiting first, and a node that has left its Lease behind.
fn plan(
    own: &Own,
    seen: &Seen,
    digests: &mut Digests,
    written_at: &mut BTreeMap<String, Instant>,
) -> (Vec<(String, Value)>, Option<String>) {
    digests.note(&own.verdicts);
    written_at.retain(|id, _| own.verdicts.contains_key(id));
    let Seen {
        nodes: Some(nodes),
        states: Some(states),
        sets: Some(sets),
    } = seen
    else {
        return Default::default();
    };
    let (suspects, now) = (
        digests.suspects(nodes, states),
        Timestamp::now().as_second(),
    );
    let patch = |(id, verdict): (&String, &Verdict)| {
        let old = sets
            .get(id)
            .filter(|it| it.uid == verdict.uid && it.generation.to_string() == verdict.version)?;
        let was_ready = old.status["observedGeneration"] == old.generation
            && condition_in(&old.status, "Ready")["status"] == "True";
        let excused_since = if was_ready {
            now - NEW_NODE_SECONDS
        } else {
            i64::MAX
        };
        let conditions = [
            ("Accepted", accepted(verdict)),
            ("Ready", digests.ready(verdict, &suspects, excused_since)),
        ];
        let conditions = conditions.map(|(kind, it)| as_json(kind, &it, old));
        let has_new = |field: &str| {
            conditions.iter().any(|it| {
                it[field]
                    != condition_in(&old.status, it["type"].as_str().unwrap_or_default())[field]
            })
        };
        let may_reword = written_at
            .get(id)
            .is_none_or(|at| at.elapsed() > BETWEEN_REWORDINGS);
        let is_due = has_new("observedGeneration")
            || has_new("reason")
            || (may_reword && has_new("message"));
        let status = json!({"observedGeneration": old.generation, "conditions": conditions});
        is_due.then(|| {
            (
                id.clone(),
                json!({"metadata": {"uid": old.uid}, "status": status}),
            )
        })
    };
    let mut due = Vec::from_iter(own.verdicts.iter().filter_map(patch));
    due.sort_by_key(|(id, _)| written_at.get(id).copied());
    (
        due,
        states.keys().find(|it| !nodes.contains_key(*it)).cloned(),
    )
}

fn condition_in<'a>(status: &'a Value, kind: &str) -> &'a Value {
    let mut all = status["conditions"].as_array().into_iter().flatten();
    all.find(|it| it["type"] == kind).unwrap_or(&Value::Null)
}

fn as_json(kind: &str, condition: &Condition, old: &Written) -> Value {
    let (status, before) = (
        if condition.holds { "True" } else { "False" },
        condition_in(&old.status, kind),
    );
    let since = match before["status"] == status {
        true => before["lastTransitionTime"].clone(),
        false => Timestamp::now().strftime("%FT%TZ").to_string().into(),
    };
    json!({
        "type": kind,
        "status": status,
        "reason": condition.reason,
        "message": plain(&condition.message),
        "observedGeneration": old.generation,
        "lastTransitionTime": since,
    })
}

async fn patch_status(connection: &mut Connection, id: &str, patch: Value) -> Result<(), Failure> {
    let (namespace, name) = id
        .split_once(&format!("/{ROUTE_SET_PREFIX}"))
        .unwrap_or_default();
    let request = Request::new(path(Some(namespace))).patch_subresource(
        "status",
        name,
        &PatchParams::default(),
        &Patch::Merge(patch),
    );
    let request = request.map_err(kube::Error::BuildRequest)?;
    connection
        .ask(async |client| client.request::<Value>(request).await.map(drop))
        .await
}

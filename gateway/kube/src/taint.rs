//! Letting pods onto a node that was held back until its agent is ready.

use byway_core::cluster::{Condition, Subject, Update};
use hyper::{Request, header::CONTENT_TYPE};
use serde_json::{Value, json};
use tokio::sync::watch::Receiver;

use crate::{
    Deliver, Settings,
    backoff::Backoff,
    client::{Connection, Failure},
};

/// `taint_keys` follows the Node's taints.
pub async fn remove_when_ready(
    settings: &Settings,
    mut taint_keys: Receiver<Vec<String>>,
    mut is_ready: Receiver<bool>,
    deliver: Deliver<'_>,
) {
    let (node_name, key) = (&settings.node_name, &settings.not_ready_taint);
    let (mut backoff, mut has_warned) = (Backoff::default(), false);
    loop {
        let patch = removal(key, &taint_keys.borrow_and_update());
        if *is_ready.borrow_and_update() && !patch.is_empty() {
            if let Err(failure) = send(node_name, patch).await {
                // A failed test means that the taints have changed, and the watch will say how.
                if failure.code != Some(422) {
                    deliver(Update::Condition(Subject::Taint, Condition::from(&failure)));
                    has_warned = true;
                }
                backoff.wait_after(&failure).await;
                continue;
            }
            tracing::info!("removed the taint {key} from this Node");
        }
        backoff = Backoff::default();
        if std::mem::take(&mut has_warned) {
            deliver(Update::Condition(Subject::Taint, Condition::InSync));
        }
        tokio::select! {
            Ok(()) = taint_keys.changed() => {}
            Ok(()) = is_ready.changed() => {}
            else => return,
        }
    }
}

/// A JSON patch goes by position, so it tests each one, and works from the last to the first.
fn removal(key: &str, taint_keys: &[String]) -> Vec<Value> {
    let ours = taint_keys.iter().enumerate().filter(|(_, it)| *it == key);
    ours.rev()
        .flat_map(|(index, _)| {
            [
                json!({"op": "test", "path": format!("/spec/taints/{index}/key"), "value": key}),
                json!({"op": "remove", "path": format!("/spec/taints/{index}")}),
            ]
        })
        .collect()
}

async fn send(node_name: &str, patch: Vec<Value>) -> Result<(), Failure> {
    let request = Request::patch(format!("/api/v1/nodes/{node_name}"))
        .header(CONTENT_TYPE, "application/json-patch+json")
        .body(Value::from(patch).to_string().into_bytes())
        .map_err(kube::Error::HttpError)?;
    Connection::default()
        .ask(async |client| client.request_text(request).await.map(drop))
        .await
}

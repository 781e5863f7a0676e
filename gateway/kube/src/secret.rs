//! Following one Secret by its name, which is all that a role with `resourceNames` allows.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    time::{Duration, Instant},
};

use byway_config::{Diagnostic, diagnostic};
use byway_core::cluster::Condition;
use k8s_openapi::api::core::v1::Secret;

use crate::watch::Watch;

/// An API server that has just started may forbid for a moment what it will allow.
const FORBIDDEN_FOR_GOOD: Duration = Duration::from_secs(10);

pub type Entries = BTreeMap<String, Vec<u8>>;

/// Never returns. Once the Secret has been listed, an outage publishes nothing.
pub async fn follow(namespace: &str, name: &str, publish: impl Fn(Result<Entries, Diagnostic>)) {
    let listed = RefCell::new(None::<Result<Entries, Diagnostic>>);
    let forbidden_since = Cell::new(None::<Instant>);
    let on_condition = |condition| {
        let listed = listed.borrow();
        match condition {
            Condition::InSync => {
                if let (Some(_), Some(listed)) = (forbidden_since.take(), &*listed) {
                    publish(listed.clone());
                }
            }
            Condition::Forbidden(_) => {
                let since = forbidden_since.get().unwrap_or_else(Instant::now);
                forbidden_since.set(Some(since));
                if listed.is_none() || since.elapsed() >= FORBIDDEN_FOR_GOOD {
                    publish(Err(
                        diagnostic!(SECRET_UNUSABLE: "the agent may not read Secret {name}"; "add it to the chart's `secrets`"),
                    ));
                }
            }
            Condition::Failing(cause) => {
                if listed.is_none() {
                    publish(Err(
                        diagnostic!(SECRET_UNUSABLE: "cannot read Secret {name}: {cause}"),
                    ));
                }
            }
        }
    };
    let take = async |found: &BTreeMap<_, Entries>, _| {
        let found = found
            .values()
            .next()
            .cloned()
            .ok_or_else(|| diagnostic!(SECRET_UNUSABLE: "Secret {name} does not exist"; "create it in the namespace {namespace}"));
        listed.replace(Some(found.clone()));
        publish(found);
    };
    let path = format!("/api/v1/namespaces/{namespace}/secrets");
    let watch = Watch::at(path, on_condition).fields(format!("metadata.name={name}"));
    watch.run(entries, take).await;
}

fn entries(secret: Secret) -> Option<Entries> {
    let entries = secret.data.into_iter().flatten();
    Some(entries.map(|(key, bytes)| (key, bytes.0)).collect())
}

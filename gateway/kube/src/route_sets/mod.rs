//! RouteSets: reading them, and telling their authors whether they are in force.
//!
//! Each agent writes one Lease when its own state changes. One elected agent watches those Leases and the Nodes,
//! and writes the RouteSets' status. With no RouteSet, nothing is written.

mod leases;
mod status;

use std::{cell::Cell, collections::BTreeMap, fmt::Write};

use byway_config::{ROUTE_SET_PREFIX, problem::Problem};
use byway_core::cluster::{
    ClusterView, Condition, ConfigMap, ConfigMaps, RouteSets, Subject, Update, route_sets::Verdicts,
};
use kube::api::DynamicObject;
use tokio::sync::watch::{Receiver, Sender};

pub use self::leases::LABEL as LEASE_LABEL;
use crate::{Deliver, leases::Home, watch::Watch};

const API: &str = "/apis/egress.byway/v1alpha1";

/// What this agent has made of them.
#[derive(Default)]
pub struct Own {
    pub verdicts: Verdicts,
    pub blocker: Option<String>,
    pub degraded_by: Vec<Problem>,
}

/// In one namespace, or in all.
fn path(namespace: Option<&str>) -> String {
    let scope = namespace.map(|it| format!("/namespaces/{it}"));
    format!("{API}{}/routesets", scope.unwrap_or_default())
}

/// The name under which the configuration knows it.
fn id_of(object: &DynamicObject) -> Option<String> {
    let (namespace, name) = (
        object.metadata.namespace.as_ref()?,
        object.metadata.name.as_ref()?,
    );
    Some(format!("{namespace}/{ROUTE_SET_PREFIX}{name}"))
}

/// `is_listed` becomes true at the first list, or when there is no hope of one.
pub async fn follow(
    namespace: &str,
    has_teams: bool,
    known: &ClusterView,
    is_listed: &Sender<bool>,
    deliver: Deliver<'_>,
) {
    let has_any = Cell::new(!known.route_sets.is_empty());
    let report = |condition| {
        let is_forbidden = matches!(condition, Condition::Forbidden(_));
        is_listed.send_modify(|it| *it |= is_forbidden);
        // RBAC rules that were written without RouteSets in mind are no fault.
        let condition = if is_forbidden && !has_any.get() {
            Condition::InSync
        } else {
            condition
        };
        deliver(Update::Condition(Subject::RouteSets, condition));
    };
    let publish = async |all: &BTreeMap<_, (String, ConfigMap)>, version| {
        let own = format!("{namespace}/");
        let (own, teams): (ConfigMaps, _) = all
            .values()
            .cloned()
            .partition(|(id, _)| id.starts_with(&own));
        if has_any.replace(!all.is_empty()) || !all.is_empty() {
            deliver(Update::RouteSets(RouteSets {
                own,
                teams,
                version,
            }));
        }
        is_listed.send_replace(true);
    };
    Watch::at(path((!has_teams).then_some(namespace)), report)
        .not_older_than(&known.route_sets.version)
        .may_be_missing()
        .run(digest, publish)
        .await;
}

/// A change of its status or labels leaves this the same.
fn digest(object: DynamicObject) -> Option<(String, ConfigMap)> {
    let (id, spec) = (id_of(&object)?, &object.data["spec"]);
    // `Place` turns these lines back into fields.
    let mut text = format!(
        "cluster: {}\nexits: {}\nroutes:\n",
        spec["cluster"], spec["exits"]
    );
    for route in spec["routes"].as_array().into_iter().flatten() {
        writeln!(text, "- {route}").ok()?;
    }
    let content = ConfigMap {
        uid: object.metadata.uid?,
        version: object.metadata.generation?.to_string(),
        keys: [("spec".to_owned(), text)].into(),
    };
    Some((id, content))
}

/// Returns when the agent has stepped down.
pub async fn report(home: &Home, has_teams: bool, own: Receiver<Own>, deliver: Deliver<'_>) {
    let lead = async || status::keep(home, has_teams, own.clone(), deliver).await;
    tokio::select! {
        () = leases::publish_own_state(home, own.clone(), deliver) => {}
        () = leases::run_for_election(home, own.clone(), lead, deliver) => {}
    }
}

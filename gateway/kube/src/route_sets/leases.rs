//! A Lease with each node's state, and one that names the leader.

use std::time::Duration;

use byway_config::ids::id_of;
use byway_core::cluster::{
    Condition, Subject, Update,
    route_sets::{NodeState, digest},
};
use jiff::Timestamp;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams, PostParams},
};
use serde_json::json;
use tokio::{sync::watch::Receiver, time::sleep};

use super::Own;
use crate::{
    Deliver,
    backoff::{Backoff, between},
    client::{Connection, Failure},
    leases::Home,
};

pub const LABEL: &str = "byway/route-sets";
/// The label's value on a node's Lease.
pub const OF_A_NODE: &str = "node";
const STATE_ANNOTATION: &str = "byway/state";
const LEADER: &str = "byway-route-sets";
const TERM: Duration = Duration::from_secs(15);
/// The agents' requests for one edit are spread over this time.
const SPREAD: Duration = Duration::from_secs(4);
/// An agent that starts, or an exit that is new, is no trouble yet.
const SETTLING: Duration = Duration::from_secs(3);
/// The others do not watch the leader's Lease, since each renewal would be sent to all of them.
const LOOK_AGAIN: Duration = Duration::from_secs(60);

pub fn name_for(node: &str) -> String {
    format!("{LEADER}-{:016x}", id_of(node))
}

/// With its node's name.
pub fn state_in(lease: Lease) -> Option<(String, NodeState)> {
    let state = serde_json::from_str(lease.annotations().get(STATE_ANNOTATION)?).ok()?;
    Some((lease.spec?.holder_identity?, state))
}

pub async fn publish_own_state(home: &Home, mut own: Receiver<Own>, deliver: Deliver<'_>) {
    let state_of = |it: &Own| {
        (!it.verdicts.is_empty())
            .then(|| NodeState::of(&it.verdicts, it.blocker.as_deref(), &it.degraded_by))
    };
    let (mut published, mut backoff) = (None, Backoff::default());
    loop {
        let is_news = |it: &Own| state_of(it).is_some_and(|it| Some(it) != published);
        let Ok(is_sound) = own
            .wait_for(is_news)
            .await
            .map(|it| state_of(&it).is_some_and(|it| it.is_sound()))
        else {
            return;
        };
        sleep(between(Duration::ZERO, SPREAD) + SETTLING * u32::from(!is_sound)).await;
        let state = state_of(&own.borrow());
        if state.is_none() || state == published {
            continue;
        }
        let name = name_for(&home.node_name);
        let lease = Patch::Apply(json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": name, "labels": {LABEL: OF_A_NODE}, "annotations": {STATE_ANNOTATION: json!(state).to_string()}},
            "spec": {"holderIdentity": home.node_name},
        }));
        let apply = async |api: Api<Lease>| {
            api.patch(&name, &PatchParams::apply("byway").force(), &lease)
                .await
        };
        let outcome = Connection::default().ask_in(&home.namespace, apply).await;
        let condition = outcome
            .as_ref()
            .map_or_else(Condition::from, |_| Condition::InSync);
        deliver(Update::Condition(Subject::RouteSetsState, condition));
        match outcome {
            Ok(_) => (published, backoff) = (state, Backoff::default()),
            Err(failure) => backoff.wait_after(&failure).await,
        }
    }
}

/// Runs `lead` while this agent is the leader, and there is a RouteSet.
pub async fn run_for_election(
    home: &Home,
    mut own: Receiver<Own>,
    lead: impl AsyncFn(),
    deliver: Deliver<'_>,
) {
    let mut seen = 0;
    while own.wait_for(|it| !it.verdicts.is_empty()).await.is_ok() {
        let now = digest(&own.borrow().verdicts);
        let is_after_edit = std::mem::replace(&mut seen, now) != now;
        sleep(between(Duration::ZERO, SPREAD)).await;
        let mut connection = Connection::default();
        if claim(home, &mut connection).await.unwrap_or(false) {
            let renew = async {
                while !own.borrow().verdicts.is_empty() {
                    sleep(TERM / 3).await;
                    if !claim(home, &mut connection).await.unwrap_or(false) {
                        break;
                    }
                }
            };
            tokio::select! {
                () = lead() => {}
                () = renew => {}
            }
            deliver(Update::Condition(
                Subject::RouteSetsStatus,
                Condition::InSync,
            ));
            seen = 0;
            continue;
        }
        drop(connection);
        // The leader may have died just before the edit.
        let wait = if is_after_edit {
            TERM
        } else {
            between(LOOK_AGAIN / 2, LOOK_AGAIN * 3 / 2)
        };
        tokio::select! {
            () = sleep(wait) => {}
            _ = own.wait_for(|it| digest(&it.verdicts) != seen) => {}
        }
    }
}

/// With clocks that differ, two may lead for a while. They write the same.
async fn claim(home: &Home, connection: &mut Connection) -> Result<bool, Failure> {
    let claim = async |api: Api<Lease>| {
        let found = api.get_opt(LEADER).await?;
        let mut lease = found.clone().unwrap_or_default();
        let (spec, now) = (lease.spec.get_or_insert_default(), Timestamp::now());
        let is_fresh = spec
            .renew_time
            .as_ref()
            .is_some_and(|at| now.duration_since(at.0).unsigned_abs() < TERM);
        if is_fresh && spec.holder_identity.as_ref() != Some(&home.node_name) {
            return Ok(false);
        }
        (spec.holder_identity, spec.renew_time) =
            (Some(home.node_name.clone()), Some(MicroTime(now)));
        spec.lease_duration_seconds = TERM.as_secs().try_into().ok();
        lease.metadata.name = Some(LEADER.to_owned());
        lease
            .labels_mut()
            .insert(LABEL.to_owned(), "leader".to_owned());
        let written = match found {
            Some(_) => api.replace(LEADER, &PostParams::default(), &lease).await,
            None => api.create(&PostParams::default(), &lease).await,
        };
        written.map(|_| true)
    };
    connection.ask_in(&home.namespace, claim).await
}

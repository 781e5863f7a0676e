//! The addresses and pod ranges of every node, which are never captured.
//!
//! A Node is large and is written every few minutes, so a watch on all of them from each one costs
//! the square of their number. In a small cluster that is little, and each agent has its own. In a
//! large one an elected agent has the only such watch, and publishes the ranges in Leases.

mod leader;
mod leases;
mod sources;

use std::cell::RefCell;

use byway_core::cluster::{Condition, Subject, Update};
use ipnet::IpNet;
use k8s_openapi::api::core::v1::Node;
use kube::{Api, api::ListParams};
use tokio::sync::watch::Sender;

pub use self::leases::LABEL as LEASE_LABEL;
use self::leases::Leases;
use crate::{Deliver, backoff::Backoff, client::Connection, leases::Home};

/// The most nodes at which each agent watches them all.
const SMALL_CLUSTER: usize = 100;

/// `is_known` becomes true at the first complete list, or when there is no hope of one.
pub async fn follow(home: &Home, known: &[IpNet], is_known: &Sender<bool>, deliver: Deliver<'_>) {
    let known = RefCell::new(known.to_vec());
    let publish = |ranges: Vec<IpNet>| {
        let ranges = IpNet::aggregate(&ranges);
        if known.replace(ranges.clone()) != ranges {
            deliver(Update::NodeRanges(ranges));
        }
        is_known.send_replace(true);
    };
    let deliver = |update| {
        if matches!(update, Update::Condition(_, Condition::Forbidden(_))) {
            is_known.send_replace(true);
        }
        deliver(update);
    };
    let mut nodes = count_nodes(&deliver).await;
    if nodes <= SMALL_CLUSTER {
        nodes = watch_while_small(&publish, &deliver).await;
    }
    tracing::info!("the cluster has {nodes} nodes, so one agent follows them for all");
    let leases = Leases::default();
    tokio::join!(
        leases.follow(&home.namespace, &publish, &deliver),
        leader::run_for_election(home, nodes, &leases, &deliver),
    );
}

/// Without listing them.
async fn count_nodes(deliver: Deliver<'_>) -> usize {
    let (params, mut backoff) = (ListParams::default().limit(1), Backoff::default());
    loop {
        let first = async |client| Api::<Node>::all(client).list_metadata(&params).await;
        match Connection::default().ask(first).await {
            Ok(list) => {
                deliver(Update::Condition(Subject::Nodes, Condition::InSync));
                let rest = list.metadata.remaining_item_count.unwrap_or(0);
                return list.items.len() + usize::try_from(rest).unwrap_or(0);
            }
            Err(failure) => {
                deliver(Update::Condition(Subject::Nodes, Condition::from(&failure)));
                backoff.wait_after(&failure).await;
            }
        }
    }
}

/// Returns the number of nodes once that is too great.
async fn watch_while_small(publish: &impl Fn(Vec<IpNet>), deliver: Deliver<'_>) -> usize {
    sources::follow(deliver, async |mut nodes| {
        loop {
            let now = nodes.borrow_and_update().clone();
            let count = now.len();
            publish(now.into_values().flatten().collect());
            if count > SMALL_CLUSTER || nodes.changed().await.is_err() {
                return count;
            }
        }
    })
    .await
}

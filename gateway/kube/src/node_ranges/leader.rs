//! Electing the agent that watches a large cluster's Nodes, and publishing what it sees.
//!
//! Candidates follow the Lease by a watch, where the usual libraries would poll it from every node.
//! Two leaders at once do no harm: both write what the Nodes say, and each write names a version.

use std::{convert::Infallible, time::Duration};

use byway_config::ids::id_of;
use byway_core::cluster::{Condition, Subject, Update};
use ipnet::IpNet;
use k8s_openapi::api::coordination::v1::Lease;
use kube::{Api, ResourceExt, api::PostParams};
use tokio::{sync::watch::Receiver, time::sleep};

use super::{
    leases::{self, Leases, SHARDS, TERM},
    sources::{self, Ranges},
};
use crate::{
    Deliver,
    backoff::{self, Backoff},
    client::Connection,
    leases::Home,
};

/// Spreads the candidates' claims, so that most hear of the winner before they send their own.
const SPREAD_PER_NODE: Duration = Duration::from_millis(2);
/// Bytes a second, to all agents together, that changes to shards may make the API servers send.
const FAN_OUT_LIMIT: f64 = 10e6;
/// About what a watch event holds beside the ranges.
const EVENT_BYTES: usize = 700;

/// Never returns.
pub async fn run_for_election(home: &Home, nodes: usize, leases: &Leases, deliver: Deliver<'_>) {
    let (mut leader, mut writer) = (leases.leader.subscribe(), Writer::new(home, deliver));
    let spread = SPREAD_PER_NODE.saturating_mul(nodes.try_into().unwrap_or(u32::MAX));
    while let Ok(Some(seen)) = leader.wait_for(Option::is_some).await.map(|it| it.clone()) {
        // A node's next agent carries on at once.
        if seen.holder.as_ref() != Some(&home.node_name) {
            tokio::select! {
                () = sleep(seen.time_left() + backoff::between(Duration::ZERO, spread)) => {}
                _ = leader.changed() => {
                    writer.report(Condition::InSync);
                    continue;
                }
            }
        }
        let claim = leases::leader(&home.node_name, seen.version);
        let Some(mut version) = writer.put(&claim).await else {
            continue;
        };
        tracing::info!("this agent now follows the Nodes for all");
        let renew = async {
            loop {
                sleep(TERM / 3).await;
                let renewal = leases::leader(&home.node_name, Some(version));
                match writer.put(&renewal).await {
                    Some(newer) => version = newer,
                    None => break,
                }
            }
        };
        let publish = async |nodes| publish(nodes, leases, Writer::new(home, deliver)).await;
        tokio::select! {
            () = renew => {}
            _ = sources::follow(deliver, publish) => {}
        }
    }
}

async fn publish(
    mut nodes: Receiver<Ranges>,
    leases: &Leases,
    mut writer: Writer<'_>,
) -> Infallible {
    let mut shards = leases.shards.subscribe();
    loop {
        nodes.mark_unchanged();
        shards.mark_unchanged();
        let mut has_failed = false;
        for index in 0..SHARDS {
            let wanted = ranges_of_shard(index, &nodes.borrow());
            let present = shards.borrow()[index].clone();
            let exists = present.version.is_some();
            if exists && present.ranges == wanted {
                continue;
            }
            let shard = leases::shard(index, &wanted, present.version);
            has_failed |= writer.put(&shard).await.is_none();
            // Agents use no shard until all exist.
            if exists {
                let pause = pause_after(&shard, nodes.borrow().len());
                sleep(pause).await;
            }
        }
        if !has_failed {
            tokio::select! {
                _ = nodes.changed() => {}
                _ = shards.changed() => {}
            }
        }
    }
}

fn ranges_of_shard(index: usize, nodes: &Ranges) -> Vec<IpNet> {
    let own = nodes
        .iter()
        .filter(|(node, _)| id_of(node) % SHARDS as u64 == index as u64);
    IpNet::aggregate(&own.flat_map(|(_, ranges)| ranges).copied().collect())
}

fn pause_after(shard: &Lease, agents: usize) -> Duration {
    let bytes = EVENT_BYTES + shard.annotations().values().map(String::len).sum::<usize>();
    Duration::from_secs_f64((bytes * agents) as f64 / FAN_OUT_LIMIT)
}

struct Writer<'a> {
    namespace: &'a str,
    connection: Connection,
    backoff: Backoff,
    has_warned: bool,
    deliver: Deliver<'a>,
}

impl<'a> Writer<'a> {
    fn new(home: &'a Home, deliver: Deliver<'a>) -> Self {
        Self {
            namespace: &home.namespace,
            connection: Connection::default(),
            backoff: Backoff::default(),
            has_warned: false,
            deliver,
        }
    }

    /// Returns the new version, or backs off. A PUT also makes a Lease, and unlike a POST it can be
    /// allowed for some names only.
    async fn put(&mut self, lease: &Lease) -> Option<String> {
        let (name, params) = (lease.name_any(), PostParams::default());
        let put = async |api: Api<Lease>| api.replace(&name, &params, lease).await;
        match self.connection.ask_in(self.namespace, put).await {
            Ok(written) => {
                self.backoff = Backoff::default();
                self.report(Condition::InSync);
                written.resource_version()
            }
            Err(failure) => {
                // A lost race: the Lease has another version, or exists where the write named none.
                if !matches!(failure.code, Some(409 | 422)) {
                    self.report(Condition::from(&failure));
                }
                self.backoff.wait_after(&failure).await;
                None
            }
        }
    }

    fn report(&mut self, condition: Condition) {
        let is_warning = condition != Condition::InSync;
        if std::mem::replace(&mut self.has_warned, is_warning) || is_warning {
            (self.deliver)(Update::Condition(Subject::NodeRangesLeader, condition));
        }
    }
}

impl Drop for Writer<'_> {
    fn drop(&mut self) {
        self.report(Condition::InSync);
    }
}

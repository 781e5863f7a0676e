//! The Leases of a large cluster: one that names the leader, and the shards of the ranges.
//!
//! They are not ConfigMaps, since an agent that may write one of those could write routes.

use std::{collections::BTreeMap, time::Duration};

use byway_core::cluster::{Subject, Update};
use byway_core::reconcile::update;
use ipnet::IpNet;
use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
};
use kube::{Resource, ResourceExt};
use tokio::sync::watch::Sender;

use crate::{Deliver, watch::Watch};

/// A node that joins changes one shard, and only that is sent to every agent. The chart's role names each.
pub const SHARDS: usize = 32;
pub const TERM: Duration = Duration::from_secs(60);
const LEADER: &str = "byway-nodes";
pub const LABEL: &str = "byway/node-ranges";
const RANGES_ANNOTATION: &str = "byway/ranges";

/// What matters of either kind of Lease. One that does not exist has no version.
#[derive(Clone, Default, PartialEq)]
pub struct Record {
    pub version: Option<String>,
    pub holder: Option<String>,
    renewed: Timestamp,
    pub ranges: Vec<IpNet>,
}

/// As the watch last saw them.
#[derive(Default)]
pub struct Leases {
    /// `None` until they are listed.
    pub leader: Sender<Option<Record>>,
    pub shards: Sender<[Record; SHARDS]>,
}

impl Leases {
    /// Publishes the ranges whenever all shards exist. Never returns.
    pub async fn follow(
        &self,
        namespace: &str,
        publish: &impl Fn(Vec<IpNet>),
        deliver: Deliver<'_>,
    ) {
        let take = async |all: &BTreeMap<String, Record>, _| {
            let record = |name: &str| {
                let record = all.get(&format!("{namespace}/{name}"));
                record.cloned().unwrap_or_default()
            };
            let shards = std::array::from_fn(|index| record(&shard_name(index)));
            if replace(&self.shards, shards) {
                let shards = self.shards.borrow();
                if shards.iter().all(|shard| shard.version.is_some()) {
                    publish(shards.iter().flat_map(|it| it.ranges.clone()).collect());
                }
            }
            replace(&self.leader, Some(record(LEADER)));
        };
        let report = |it| deliver(Update::Condition(Subject::NodeRanges, it));
        let watch = Watch::at(Lease::url_path(&(), Some(namespace)), report);
        watch.labels(LABEL.to_owned()).run(digest, take).await;
    }
}

impl Record {
    /// At most one term, however far ahead the leader's clock is.
    pub fn time_left(&self) -> Duration {
        let age = Timestamp::now().duration_since(self.renewed);
        TERM.saturating_sub(age.try_into().unwrap_or_default())
    }
}

fn replace<T: PartialEq>(sender: &Sender<T>, new: T) -> bool {
    sender.send_if_modified(|old| update(old, new))
}

fn shard_name(index: usize) -> String {
    format!("{LEADER}-{index}")
}

fn digest(lease: Lease) -> Option<Record> {
    let ranges = lease.annotations().get(RANGES_ANNOTATION);
    let ranges = ranges.iter().flat_map(|text| text.split(' '));
    let ranges = ranges.flat_map(str::parse).collect();
    let spec = lease.spec.unwrap_or_default();
    Some(Record {
        version: lease.metadata.resource_version,
        holder: spec.holder_identity,
        renewed: spec.renew_time.map(|time| time.0).unwrap_or_default(),
        ranges,
    })
}

/// Each of these replaces the Lease of that `version`.
pub fn leader(holder: &str, version: Option<String>) -> Lease {
    Lease {
        metadata: metadata(LEADER.to_owned(), version),
        spec: Some(LeaseSpec {
            holder_identity: Some(holder.to_owned()),
            lease_duration_seconds: TERM.as_secs().try_into().ok(),
            renew_time: Some(MicroTime(Timestamp::now())),
            ..LeaseSpec::default()
        }),
    }
}

pub fn shard(index: usize, ranges: &[IpNet], version: Option<String>) -> Lease {
    let ranges: Vec<_> = ranges.iter().map(IpNet::to_string).collect();
    let mut metadata = metadata(shard_name(index), version);
    metadata.annotations = Some([(RANGES_ANNOTATION.to_owned(), ranges.join(" "))].into());
    Lease {
        metadata,
        spec: None,
    }
}

fn metadata(name: String, version: Option<String>) -> ObjectMeta {
    ObjectMeta {
        name: Some(name),
        resource_version: version,
        labels: Some([(LABEL.to_owned(), "true".to_owned())].into()),
        ..ObjectMeta::default()
    }
}

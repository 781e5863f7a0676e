//! Running lookups, off the loop.

use std::{collections::BTreeMap, sync::Arc};

use byway_config::matching::split_key;
use byway_core::{
    names::Upstream,
    reconcile::{Event, Lane},
};
use byway_datapath::OwnSockets;
use futures::{StreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Events;
use crate::resolver::Resolver;

/// How many may run at once for one zone, through one exit, and in all. So those that wait for a
/// dead zone or resolver leave room for others. Each takes a few descriptors.
const AT_ONCE_FOR_ONE_POD: [usize; 3] = [32, 64, 96];
const AT_ONCE: [usize; 3] = [64, 128, 256];

pub struct Lookups {
    own_sockets: OwnSockets,
    /// By lane, or `None` for all pods together, and by what its lookups have in common.
    queues: BTreeMap<(Option<Lane>, String), Arc<Semaphore>>,
    events: Events,
}

impl Lookups {
    pub fn new(own_sockets: OwnSockets, events: Events) -> Self {
        Self {
            own_sockets,
            queues: BTreeMap::new(),
            events,
        }
    }

    pub fn resolve(&mut self, key: String, lane: Lane, upstream: Upstream) {
        let turn = self.turn(lane, split_key(&key).0, &upstream);
        let (resolver, events) = (self.resolver(upstream), self.events.clone());
        tokio::spawn(async move {
            let _turn = turn.await;
            let resolution = resolver.resolve(split_key(&key).0).await;
            let _ = events.send(Event::Resolved(key, resolution));
        });
    }

    pub fn tidy(&mut self) {
        self.queues.retain(|_, it| Arc::strong_count(it) > 1);
    }

    pub fn resolver(&self, upstream: Upstream) -> Resolver {
        Resolver::new(upstream, &self.own_sockets)
    }

    /// The lookup may run for as long as it holds what this gives.
    pub fn turn(
        &mut self,
        lane: Lane,
        name: &str,
        upstream: &Upstream,
    ) -> impl Future<Output = Vec<OwnedSemaphorePermit>> + use<> {
        let zone = name.split_once('.').map_or("", |(_, parent)| parent);
        let exit = upstream.interface.as_ref().map(|it| format!("@{it}"));
        let owners = match lane {
            Lane::Asker(_) => &[(Some(lane), AT_ONCE_FOR_ONE_POD), (None, AT_ONCE)][..],
            _ => &[(Some(lane), AT_ONCE)],
        };
        let mut queues = Vec::new();
        for (level, shared) in [Some(format!(".{zone}")), exit, Some(String::new())]
            .iter()
            .enumerate()
        {
            for (shared, (owner, limits)) in shared.iter().cycle().zip(owners) {
                let queue = self.queues.entry((*owner, shared.clone()));
                queues.push(
                    queue
                        .or_insert_with(|| Semaphore::new(limits[level]).into())
                        .clone(),
                );
            }
        }
        stream::iter(queues)
            .filter_map(async |queue| queue.acquire_owned().await.ok())
            .collect()
    }
}

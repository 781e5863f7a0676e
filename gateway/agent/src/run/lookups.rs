//! Running lookups, off the loop.

use std::{collections::BTreeMap, sync::Arc};

use byway_config::matching::split_key;
use byway_core::{
    names::Upstream,
    reconcile::{Event, Lane},
};
use byway_datapath::OwnSockets;
use tokio::sync::Semaphore;

use super::Events;
use crate::resolver::Resolver;

const AT_ONCE_PER_LANE: usize = 32;
/// Each takes two descriptors.
const AT_ONCE_FOR_PODS: usize = 256;

pub struct Lookups {
    own_sockets: OwnSockets,
    lanes: BTreeMap<Lane, Arc<Semaphore>>,
    all_pods: Arc<Semaphore>,
    events: Events,
}

impl Lookups {
    pub fn new(own_sockets: OwnSockets, events: Events) -> Self {
        Self {
            own_sockets,
            lanes: BTreeMap::new(),
            all_pods: Arc::new(Semaphore::new(AT_ONCE_FOR_PODS)),
            events,
        }
    }

    pub fn resolve(&mut self, key: String, lane: Lane, upstream: Upstream) {
        let (resolver, events) = (self.resolver(upstream), self.events.clone());
        self.spawn(lane, async move {
            let resolution = resolver.resolve(split_key(&key).0).await;
            let _ = events.send(Event::Resolved(key, resolution));
        });
    }

    pub fn tidy(&mut self) {
        self.lanes.retain(|_, lane| Arc::strong_count(lane) > 1);
    }

    pub fn resolver(&self, upstream: Upstream) -> Resolver {
        Resolver::new(upstream, &self.own_sockets)
    }

    pub fn spawn(&mut self, lane: Lane, lookup: impl Future<Output = ()> + Send + 'static) {
        let shared = matches!(lane, Lane::Asker(_)).then(|| self.all_pods.clone());
        let new = || Arc::new(Semaphore::new(AT_ONCE_PER_LANE));
        let own = self.lanes.entry(lane).or_insert_with(new).clone();
        tokio::spawn(async move {
            let _turn = own.acquire().await;
            let _shared_turn = match &shared {
                Some(shared) => shared.acquire().await.ok(),
                None => None,
            };
            lookup.await;
        });
    }
}

//! Running lookups, off the loop.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use byway_core::{config::Config, matching::split_key};
use tokio::sync::Semaphore;

use super::{Event, Events, queries::Query};
use crate::{
    datapath::OwnSockets,
    dns::{self, Resolver, Upstream},
};

const AT_ONCE_PER_LANE: usize = 32;
/// Each takes two descriptors.
const AT_ONCE_FOR_PODS: usize = 256;

/// Whose lookups share a queue, so that nobody's slow names hold up another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Operator,
    Teams,
    /// By generation.
    Asker(u32),
}

pub struct Lookups {
    /// From `--resolver`.
    chosen: Option<SocketAddr>,
    pub cluster_dns: Option<IpAddr>,
    own_sockets: OwnSockets,
    lanes: BTreeMap<Lane, Arc<Semaphore>>,
    all_pods: Arc<Semaphore>,
    events: Events,
}

impl Lookups {
    pub fn new(chosen: Option<SocketAddr>, own_sockets: OwnSockets, events: Events) -> Self {
        Self {
            chosen,
            cluster_dns: None,
            own_sockets,
            lanes: BTreeMap::new(),
            all_pods: Arc::new(Semaphore::new(AT_ONCE_FOR_PODS)),
            events,
        }
    }

    fn cluster_dns(&self) -> Option<SocketAddr> {
        self.cluster_dns
            .map(|address| SocketAddr::new(address, dns::PORT))
    }

    pub fn own_servers(&self) -> Vec<SocketAddr> {
        self.chosen
            .or(self.cluster_dns())
            .map_or_else(dns::servers_of_resolv_conf, |server| vec![server])
    }

    /// The resolver of `exit`, asked through it, or else the agent's own.
    pub fn upstream(&self, exit: Option<&str>, config: &Config) -> Upstream {
        let Some(name) = exit else {
            return Upstream {
                servers: self.own_servers(),
                interface: None,
            };
        };
        let exit = config.exits.get(name);
        Upstream {
            servers: exit.and_then(|exit| exit.resolver).into_iter().collect(),
            interface: exit.map(|exit| exit.interface.clone()),
        }
    }

    /// For questions that are the cluster's, and came to the agent all the same.
    pub fn clusters_upstream(&self) -> Upstream {
        Upstream {
            servers: self
                .cluster_dns()
                .map_or_else(|| self.own_servers(), |server| vec![server]),
            interface: None,
        }
    }

    pub fn resolve(&mut self, key: String, lane: Lane, config: &Config) {
        let resolver = self.resolver(self.upstream(split_key(&key).1, config));
        self.spawn(lane, async move {
            let resolution = resolver.resolve(split_key(&key).0).await;
            Event::Resolved(key, resolution)
        });
    }

    pub fn forward(&mut self, query: Query, upstream: Upstream) {
        let resolver = self.resolver(upstream);
        self.spawn(Lane::Asker(query.asker), async move {
            let response = resolver.forward(&query.question).await;
            Event::Forwarded(Box::new((query, response)))
        });
    }

    pub fn tidy(&mut self) {
        self.lanes.retain(|_, lane| Arc::strong_count(lane) > 1);
    }

    fn resolver(&self, upstream: Upstream) -> Resolver {
        Resolver {
            upstream,
            own_sockets: self.own_sockets.clone(),
        }
    }

    fn spawn(&mut self, lane: Lane, lookup: impl Future<Output = Event> + Send + 'static) {
        let shared = matches!(lane, Lane::Asker(_)).then(|| self.all_pods.clone());
        let own = self
            .lanes
            .entry(lane)
            .or_insert_with(|| Arc::new(Semaphore::new(AT_ONCE_PER_LANE)))
            .clone();
        let events = self.events.clone();
        tokio::spawn(async move {
            let _turn = own.acquire().await;
            let _shared_turn = match &shared {
                Some(shared) => shared.acquire().await.ok(),
                None => None,
            };
            let _ = events.send(lookup.await);
        });
    }
}

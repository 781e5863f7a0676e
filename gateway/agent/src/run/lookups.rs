//! Running lookups, off the loop.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use byway_config::{Config, Destination, Host, Route, matching::split_key};
use byway_core::{
    endpoints::network::Network,
    exits::Exits,
    names::{FailedOver, Upstream},
};
use byway_datapath::OwnSockets;
use tokio::sync::Semaphore;

use super::{Event, Events, queries::Query};
use crate::{resolver, resolver::Resolver};

/// Where NodeLocal DNSCache keeps its addresses.
const NODE_CACHE_DEVICE: &str = "nodelocaldns";
const AT_ONCE_PER_LANE: usize = 32;
/// Each takes two descriptors.
const AT_ONCE_FOR_PODS: usize = 256;

/// Whose lookups share a queue, so that nobody's slow names hold up another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    Administrator,
    /// Names that only teams spell out, and that a wildcard of the administrator's covers.
    Shared,
    Teams,
    /// By generation.
    Asker(u32),
}

pub struct Lookups {
    /// From `--resolver`.
    chosen: Option<SocketAddr>,
    pub cluster_dns: Option<IpAddr>,
    /// NodeLocal DNSCache's address, if it is to be asked first.
    node_cache: Option<IpAddr>,
    pub failed_over: FailedOver,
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
            node_cache: None,
            failed_over: FailedOver::default(),
            own_sockets,
            lanes: BTreeMap::new(),
            all_pods: Arc::new(Semaphore::new(AT_ONCE_FOR_PODS)),
            events,
        }
    }

    /// Pods hear the node's cache, which may have stub domains of its own. But it forwards as the
    /// node, so while byway answers the node's lookups, the agent's would come back to it.
    pub fn follow_node(&mut self, network: &Network, routes: &[Route]) {
        let answers_host = routes.iter().any(|route| {
            route.from.host != Host::No && route.matches.iter().any(Destination::is_name)
        });
        let device = network
            .link_named(NODE_CACHE_DEVICE)
            .filter(|_| !answers_host);
        let mut addresses = device.into_iter().flat_map(|link| &link.addresses);
        self.node_cache = addresses.find(|it| it.is_usable).map(|it| it.net.addr());
    }

    fn cluster_dns(&self) -> Option<Vec<SocketAddr>> {
        let addresses = self.node_cache.into_iter().chain([self.cluster_dns?]);
        Some(
            addresses
                .map(|it| SocketAddr::new(it, resolver::PORT))
                .collect(),
        )
    }

    pub fn own_servers(&self) -> Vec<SocketAddr> {
        (self.chosen.map(|server| vec![server]))
            .or_else(|| self.cluster_dns())
            .unwrap_or_else(resolver::servers_of_resolv_conf)
    }

    /// Notes the routes that have failed over to another exit with a resolver.
    pub fn follow_exits(&mut self, routes: &[Route], exits: &Exits, config: &Config) {
        let has_resolver = |name: &&String| {
            config
                .exits
                .get(*name)
                .is_some_and(|it| it.resolver.is_some())
        };
        let asked = routes.iter().filter_map(|route| {
            let own = route.resolver.as_ref()?;
            let serving = exits.serving(route.exits()).filter(has_resolver);
            Some((route, own, serving.unwrap_or(own)))
        });
        // A route that stays keeps its names from a wider one that has moved.
        let has_moved = asked.clone().any(|(_, own, serving)| own != serving);
        let asked = asked.filter(|_| has_moved);
        self.failed_over = FailedOver(
            asked
                .map(|(route, _, it)| (route.clone(), it.clone()))
                .collect(),
        );
    }

    pub fn upstream(&self, key: &str, config: &Config) -> Upstream {
        (self.failed_over).upstream(key, &config.exits, || self.own_servers())
    }

    /// For questions that are the cluster's, and came to the agent all the same.
    pub fn clusters_upstream(&self) -> Upstream {
        Upstream::plain(self.cluster_dns().unwrap_or_else(|| self.own_servers()))
    }

    pub fn resolve(&mut self, key: String, lane: Lane, config: &Config) {
        let resolver = self.resolver(self.upstream(&key, config));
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

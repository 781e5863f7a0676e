//! Which resolvers the agent asks.

use std::net::{IpAddr, SocketAddr};

use byway_config::{Config, Host, Route};
use byway_ebpf::dns::PORT;

use super::configuration::Configuration;
use crate::{
    cluster::ClusterView,
    endpoints::network::Network,
    exits::Exits,
    names::{FailedOver, Upstream},
};

/// Where NodeLocal DNSCache keeps its addresses.
const NODE_CACHE_DEVICE: &str = "nodelocaldns";

#[derive(Default)]
pub struct Resolvers {
    /// From `--resolver`.
    pub chosen: Option<SocketAddr>,
    /// From `resolv.conf`.
    pub of_node: Vec<SocketAddr>,
    /// NodeLocal DNSCache's address, if it is to be asked first.
    pub node_cache: Option<IpAddr>,
    pub failed_over: FailedOver,
}

impl Resolvers {
    /// Pods hear the node's cache, which may have stub domains of its own. But it forwards as the
    /// node, so while byway answers the node's lookups, the agent's would come back to it.
    pub fn follow_node(&mut self, network: &Network, routes: &[Route]) {
        let answers_host = routes
            .iter()
            .any(|it| it.from.host != Host::No && it.matches_names());
        let device = network
            .link_named(NODE_CACHE_DEVICE)
            .filter(|_| !answers_host);
        self.node_cache = device.and_then(|link| link.source_addresses().next());
    }

    /// Notes the routes that have failed over to another exit with a resolver.
    pub fn follow_exits(&mut self, configuration: &Configuration, exits: &Exits) {
        let defined = &configuration.config.exits;
        let has_resolver =
            |name: &&String| defined.get(*name).is_some_and(|it| it.resolver.is_some());
        let asked = configuration.routes.iter().filter_map(|route| {
            let own = route.resolver.as_ref()?;
            let serving = exits.serving(route.exits()).filter(has_resolver);
            Some((route, own, serving.unwrap_or(own)))
        });
        // A route that stays keeps its names from a wider one that has moved.
        let has_moved = asked.clone().any(|(_, own, serving)| own != serving);
        let asked = asked.filter(|_| has_moved);
        self.failed_over.0 = asked
            .map(|(route, _, it)| (route.clone(), it.clone()))
            .collect();
    }

    fn cluster_dns(&self, view: &ClusterView) -> Option<Vec<SocketAddr>> {
        let addresses = self
            .node_cache
            .into_iter()
            .chain([view.discovery.cluster_dns?]);
        Some(addresses.map(|it| SocketAddr::new(it, PORT)).collect())
    }

    pub fn own(&self, view: &ClusterView) -> Vec<SocketAddr> {
        let chosen = self.chosen.map(|server| vec![server]);
        chosen
            .or_else(|| self.cluster_dns(view))
            .unwrap_or_else(|| self.of_node.clone())
    }

    pub fn of_name(&self, key: &str, config: &Config, view: &ClusterView) -> Upstream {
        self.failed_over
            .upstream(key, &config.exits, || self.own(view))
    }

    /// For questions that are the cluster's, and came to the agent all the same.
    pub fn of_cluster(&self, view: &ClusterView) -> Upstream {
        Upstream::plain(self.cluster_dns(view).unwrap_or_else(|| self.own(view)))
    }
}

//! Which resolvers the agent asks.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use byway_config::{Config, Exit, Host, Route};
use byway_ebpf::dns::PORT;

use super::configuration::Configuration;
use crate::{
    cluster::ClusterView,
    endpoints::network::Network,
    exits::tailscale::split_dns::SplitDns,
    exits::{Exits, Health},
    names::{FailedOver, Upstream},
};

/// Where NodeLocal DNSCache keeps its addresses.
const NODE_CACHE_DEVICE: &str = "nodelocaldns";

/// The kernel's table has room for 4096 addresses.
const MOST_ENDPOINTS: usize = 4000;

#[derive(Default)]
pub struct Resolvers {
    /// From `--resolver`.
    pub chosen: Option<SocketAddr>,
    /// From `resolv.conf`.
    pub of_node: Vec<SocketAddr>,
    /// NodeLocal DNSCache's address, if it is to be asked first.
    pub node_cache: Option<IpAddr>,
    pub failed_over: FailedOver,
    pub split_dns: SplitDns,
    /// Those of the exits that are down, or whose tailscaled is not running yet.
    pub unready_devices: BTreeSet<String>,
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

    pub fn has_node_cache(&self, network: &Network) -> bool {
        network.link_named(NODE_CACHE_DEVICE).is_some()
    }

    /// Notes the routes that have failed over to another exit with a resolver.
    pub fn follow_exits(&mut self, configuration: &Configuration, exits: &Exits, health: &Health) {
        let defined = &configuration.config.exits;
        let is_starting = |name: &str| {
            health
                .results(name)
                .any(|it| it.facts.login.as_deref().is_some_and(|it| it != "Running"))
        };
        let unready = defined
            .iter()
            .filter(|(name, _)| exits.get(name, None).is_none() || is_starting(name));
        self.unready_devices = unready
            .filter_map(|(_, it)| it.device())
            .map(str::to_owned)
            .collect();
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

    pub fn follow_split_dns(&mut self, config: &Config, health: &Health, network: &Network) {
        self.split_dns = SplitDns::default();
        for (name, exit) in &config.exits {
            let Some(device) = exit.device() else {
                continue;
            };
            for result in health.results(name) {
                self.split_dns.add(device, &result.facts.split_dns, network);
            }
        }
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

    pub fn of_name(
        &self,
        key: &str,
        is_behind_exit: bool,
        config: &Config,
        view: &ClusterView,
    ) -> Upstream {
        let mut upstream = self
            .failed_over
            .upstream(key, &config.exits, || self.own(view));
        let is_unready = upstream
            .interface
            .as_ref()
            .is_some_and(|it| self.unready_devices.contains(it));
        upstream.may_not_know_yet = is_unready && !upstream.for_other_names.is_empty();
        upstream
            .for_other_names
            .retain(|_| !is_unready && !is_behind_exit);
        upstream.with_split_dns(&self.split_dns)
    }

    /// With no other resolver to fall back on, since that would be the leak.
    pub fn of_default_route(route: &Route, config: &Config, exits: &Exits) -> Upstream {
        let with_resolver =
            |name: &String| config.exits.get(name).filter(|it| it.resolver.is_some());
        let serving = exits.serving(route.exits()).and_then(with_resolver);
        let exit = serving.or_else(|| with_resolver(route.resolver.as_ref()?));
        Upstream {
            interface: exit.and_then(Exit::device).map(str::to_owned),
            ..Upstream::plain(exit.and_then(|it| it.resolver).into_iter().collect())
        }
    }

    /// The addresses at which pods reach the agent's own resolver.
    pub fn addresses_for_pods(&self, view: &ClusterView, network: &Network) -> BTreeSet<IpAddr> {
        let own = self.own(view).into_iter().filter(|it| it.port() == PORT);
        let mut addresses = BTreeSet::from_iter(own.map(|it| it.ip()));
        if view
            .discovery
            .cluster_dns
            .is_some_and(|it| addresses.contains(&it))
        {
            let cache = network
                .link_named(NODE_CACHE_DEVICE)
                .into_iter()
                .flat_map(|it| &it.addresses);
            addresses.extend(
                cache
                    .map(|it| it.net.addr())
                    .filter(|_| self.node_cache.is_some()),
            );
            addresses.extend(view.dns_endpoints.iter().take(MOST_ENDPOINTS));
        }
        addresses
    }

    /// For questions that are the cluster's, and came to the agent all the same.
    pub fn of_cluster(&self, view: &ClusterView) -> Upstream {
        Upstream::plain(self.cluster_dns(view).unwrap_or_else(|| self.own(view)))
    }
}

//! What a pod would be told for a name. It leaves the agent's names as they are.

use std::net::{IpAddr, SocketAddr};

use anyhow::Result;
use byway_config::{
    Route, Server,
    matching::{Sender, split_key},
};
use byway_core::names::{NameIndex, addresses_in};
use byway_ebpf::dns::rcode;

use super::{Dns, live::Live};
use crate::resolver::Resolver;

pub struct Lookup {
    pub dns: Dns,
    /// No pod has asked for the name yet, so the kernel has no route for its addresses.
    pub is_forecast: bool,
}

impl Live<'_> {
    /// The Service that a pod would mean by `name`, if there is one, or else `name` itself.
    pub(super) async fn search(&self, name: &str, sender: &Sender) -> Result<(String, Lookup)> {
        let domain = &self.bounds.scope.cluster_domain;
        let suffix = match (sender, name.matches('.').count()) {
            (Sender::KnownPod { namespace, .. }, 0) => Some(format!("{namespace}.svc.{domain}")),
            (Sender::KnownPod { .. }, 1 | 2) if name.ends_with(".svc") => Some(domain.clone()),
            (Sender::KnownPod { .. }, 1) => Some(format!("svc.{domain}")),
            _ => None,
        };
        if let Some(full) = suffix.map(|suffix| format!("{name}.{suffix}")) {
            let lookup = self.look_up(&full, sender).await?;
            if lookup.dns.error.is_none() {
                return Ok((full, lookup));
            }
        }
        Ok((name.to_owned(), self.look_up(name, sender).await?))
    }

    async fn look_up(&self, name: &str, sender: &Sender) -> Result<Lookup> {
        let mut here = self.definitions.routes.clone();
        here.retain(|route| route.nodes.matches(&self.bounds.node_labels));
        let index = NameIndex::new(&here, &[], &self.bounds.scope);
        let view = index.view_for(name, sender);
        let viewer = view.and_then(|view| index.viewer(name, view)).flatten();
        let mut is_forecast = false;
        let found = match view.zip(viewer) {
            None => self.resolve(name, &self.bounds.cluster_dns).await,
            Some((view, route)) => match self.kernel.answer(view, name)? {
                Some(answer) if answer.rcode == u64::from(rcode::NO_SUCH_NAME) => {
                    Err(no_such_name())
                }
                Some(answer) => some(addresses_in(&answer)),
                None if !self.is_agent_running => {
                    Err("the kernel holds no answer, and the agent is not running".to_owned())
                }
                None => {
                    is_forecast = true;
                    self.forecast(name, route).await
                }
            },
        };
        let dns = Dns {
            by_byway: viewer.is_some(),
            virtual_ip: viewer.is_some_and(Route::is_virtual),
            error: found.as_ref().err().cloned(),
            addresses: found.unwrap_or_default(),
        };
        Ok(Lookup { dns, is_forecast })
    }

    async fn forecast(&self, name: &str, route: &Route) -> Result<Vec<IpAddr>, String> {
        match route.to.as_ref().map(|to| &to.server) {
            Some(Server::Address(address)) => Ok(vec![*address]),
            _ if route.lets_proxy_resolve() => Ok(Vec::new()),
            Some(Server::Name(target)) => {
                let found = self
                    .resolve(&route.key_of(target), &self.bounds.resolvers)
                    .await;
                found.map_err(|why| format!("`to`, {target}: {why}"))
            }
            None => {
                self.resolve(&route.key_of(name), &self.bounds.resolvers)
                    .await
            }
        }
    }

    /// `servers` are asked unless the key names an exit.
    async fn resolve(&self, key: &str, servers: &[SocketAddr]) -> Result<Vec<IpAddr>, String> {
        let (name, own) = (split_key(key).0, || servers.to_vec());
        let resolver = Resolver {
            upstream: (self.bounds.failed_over).upstream(key, &self.definitions.exits, own),
            own_sockets: self.kernel.own_sockets().map_err(|it| format!("{it:#}"))?,
        };
        let resolution = resolver.resolve(name).await;
        let records = || resolution.iter().flatten();
        let addresses: Vec<IpAddr> = records().flat_map(|it| it.addresses.clone()).collect();
        match resolution.iter().find_map(|it| it.as_ref().err()) {
            Some(failure) if addresses.is_empty() => Err(failure.clone()),
            _ if records().all(|it| !it.exists) => Err(no_such_name()),
            _ => some(addresses),
        }
    }
}

fn no_such_name() -> String {
    "DNS has no such name; check its spelling, or give the route a `to`".to_owned()
}

fn some(addresses: Vec<IpAddr>) -> Result<Vec<IpAddr>, String> {
    if addresses.is_empty() {
        return Err("it has no address of a family that the exit carries".to_owned());
    }
    Ok(addresses)
}

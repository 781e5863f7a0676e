//! What a proxy is asked for on behalf of a flow.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use byway_config::{Proxies, Route, Server, ids::id_of};
use byway_ebpf::flow::{Flow, delivery};

use super::door::NameUpdate;

/// A connection that the kernel has handed to the relay.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Relayed {
    pub exit: String,
    pub route: String,
    /// One pod's hold on its address, or one of [`byway_ebpf::flow::generation`].
    pub generation: u32,
    pub source: SocketAddr,
    pub dialled: SocketAddr,
    /// What to ask the proxy for.
    pub server: Server,
    pub port: u16,
}

#[derive(Clone, Debug, Default)]
pub struct Directory {
    routes: BTreeMap<u64, Route>,
    virtual_ips: BTreeMap<IpAddr, String>,
}

impl Directory {
    /// Of two routes with one id, the later counts.
    pub fn follow_routes<'a>(&mut self, routes: impl IntoIterator<Item = &'a Route>) {
        let proxied = routes.into_iter().filter(|it| it.proxies != Proxies::None);
        self.routes = proxied.map(|it| (id_of(&it.id), it.clone())).collect();
    }

    pub fn follow_names(&mut self, update: &NameUpdate) {
        update.apply_to(&mut self.virtual_ips);
    }

    /// `None` if the flow's route no longer leads to its proxy.
    pub fn connection(&self, flow: &Flow) -> Option<Relayed> {
        let is_relayed = flow.delivery == delivery::RELAY;
        let route = self.routes.get(&flow.route).filter(|_| is_relayed)?;
        let exit = route.exits().iter().find(|it| id_of(it) == flow.exit)?;
        let dialled = flow.original.receiver();
        let is_matched = |name: &&String| route.matches.iter().any(|it| it.covers(name));
        let name = self.virtual_ips.get(&dialled.ip()).filter(is_matched);
        let address = flow.next_hop.to_ip(flow.original.family);
        let server = match (&route.to, name) {
            (Some(to), _) if route.lets_proxy_resolve() => to.server.clone(),
            (None, Some(name)) if route.lets_proxy_resolve() => Server::Name(name.clone()),
            _ if self.virtual_ips.contains_key(&address) => return None,
            _ => Server::Address(address),
        };
        Some(Relayed {
            exit: exit.clone(),
            route: route.id.clone(),
            generation: flow.origin.generation,
            source: flow.original.sender(),
            dialled,
            server,
            port: route.to_port().unwrap_or(dialled.port()),
        })
    }
}

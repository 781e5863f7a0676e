//! Running the lookups that are due, off the loop.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use tokio::sync::Semaphore;

use super::{Event, Events};
use crate::{
    datapath::OwnSockets,
    dns::{self, Resolver},
};

const AT_ONCE: usize = 64;

pub struct Lookups {
    /// From `--resolver`.
    chosen: Option<SocketAddr>,
    pub cluster_dns: Option<IpAddr>,
    own_sockets: OwnSockets,
    permits: Arc<Semaphore>,
    events: Events,
}

impl Lookups {
    pub fn new(chosen: Option<SocketAddr>, own_sockets: OwnSockets, events: Events) -> Self {
        Self {
            chosen,
            cluster_dns: None,
            own_sockets,
            permits: Arc::new(Semaphore::new(AT_ONCE)),
            events,
        }
    }

    pub fn start(&self, names: Vec<String>) {
        if names.is_empty() {
            return;
        }
        let server = self.chosen.or(self
            .cluster_dns
            .map(|address| SocketAddr::new(address, dns::PORT)));
        let servers = server.map_or_else(dns::servers_of_resolv_conf, |server| vec![server]);
        let resolver = Resolver {
            servers,
            own_sockets: self.own_sockets.clone(),
        };
        for name in names {
            let (resolver, permits, events) =
                (resolver.clone(), self.permits.clone(), self.events.clone());
            tokio::spawn(async move {
                let _permit = permits.acquire().await;
                let resolution = resolver.resolve(&name).await;
                let _ = events.send(Event::Resolved(name, resolution));
            });
        }
    }
}

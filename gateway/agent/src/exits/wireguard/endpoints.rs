//! Keeping the addresses of peers' names fresh.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use byway_config::{Server, problem::Problem};
use byway_core::{
    codes::{self, warning},
    exits::wireguard::Endpoint,
    names::Upstream,
};
use byway_datapath::OwnSockets;
use tokio::{sync::watch, time::sleep};

use crate::{resolver, resolver::Resolver};

const SOONEST: Duration = Duration::from_secs(2);
const LATEST: Duration = Duration::from_secs(30);
const AFTER_FAILURE: Duration = Duration::from_secs(5);

/// The node's resolver and not the cluster's, whose own way out may be this very tunnel.
#[derive(Clone)]
pub struct NodeResolver {
    /// From `--resolver`.
    pub chosen: Option<SocketAddr>,
    pub own_sockets: OwnSockets,
}

#[derive(Default)]
struct Answer {
    /// The last that was known, for IPv4 and IPv6.
    addresses: [Vec<IpAddr>; 2],
    failure: Option<String>,
}

#[derive(Default)]
pub struct Endpoints(BTreeMap<String, watch::Receiver<Answer>>);

impl Endpoints {
    pub fn follow(&mut self, names: BTreeSet<&str>, resolver: &NodeResolver) {
        self.0.retain(|name, _| names.contains(name.as_str()));
        for name in names {
            self.0.entry(name.to_owned()).or_insert_with(|| {
                let (answers, answer) = watch::channel(Answer::default());
                tokio::spawn(refresh(name.to_owned(), resolver.clone(), answers));
                answer
            });
        }
    }

    pub fn addresses_of(&self, endpoint: &Endpoint) -> Vec<SocketAddr> {
        let addresses = match &endpoint.server {
            Server::Address(address) => vec![*address],
            Server::Name(name) => {
                let answer = self.0.get(name);
                answer.map_or_else(Vec::new, |it| it.borrow().addresses.concat())
            }
        };
        let with_port = |address| SocketAddr::new(address, endpoint.port);
        addresses.into_iter().map(with_port).collect()
    }

    pub fn failures(&self) -> impl Iterator<Item = Problem> {
        self.0.iter().filter_map(|(name, answer)| {
            let failure = answer.borrow().failure.clone()?;
            let message = format!("cannot resolve the `Endpoint` {name}: {failure}");
            Some(warning(codes::WIREGUARD_ENDPOINT_UNRESOLVED, message))
        })
    }
}

async fn refresh(name: String, node: NodeResolver, answers: watch::Sender<Answer>) {
    while !answers.is_closed() {
        let servers = (node.chosen).map_or_else(resolver::servers_of_resolv_conf, |it| vec![it]);
        let resolver = Resolver::new(Upstream::plain(servers), &node.own_sockets);
        let resolution = resolver.resolve(&name).await;
        let found = resolution.iter().flatten();
        let found = found.filter(|records| !records.addresses.is_empty());
        let ttl = found.map(|records| records.ttl.unwrap_or(LATEST)).min();
        answers.send_modify(|answer| {
            if ttl.is_none() {
                let error = resolution.into_iter().find_map(Result::err);
                answer.failure = Some(error.unwrap_or_else(|| "it has no address".to_owned()));
                return;
            }
            answer.failure = None;
            for (known, records) in answer.addresses.iter_mut().zip(resolution) {
                if let Ok(records) = records {
                    *known = records.addresses;
                }
            }
        });
        sleep(ttl.map_or(AFTER_FAILURE, |ttl| ttl.clamp(SOONEST, LATEST))).await;
    }
}

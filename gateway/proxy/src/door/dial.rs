//! Authorising a destination, dialling it, and noticing when that is revoked.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use byway_api::relay::{Attempt, Failure};
use byway_config::{Server, matching::split_key};
use byway_core::policy::{
    door::{Halt, Refusal, Request, Way},
    evaluate::names_at,
};
use tokio::time::{Instant, timeout, timeout_at};

use super::{Policy, answer::Denial, session::Session};
use crate::{Endpoint, Hop, Stream};

/// A container runs a moment before its pod is known.
const IDENTITY_TIME: Duration = Duration::from_secs(5);
/// For the lookups and all addresses together.
const REACH_TIME: Duration = Duration::from_secs(30);

/// The request that was allowed, and the way that it took.
pub struct Admission {
    request: Request,
    pub way: Way,
}

impl Session {
    /// Tries each way that the rules allow, by `open`.
    pub async fn reach<T>(
        &self,
        to: &Endpoint,
        open: impl AsyncFn(&Self, &Way, &Endpoint) -> Result<T, Denial>,
    ) -> Result<(Admission, T), Denial> {
        let attempts = async {
            let (request, ways) = self.admit(to).await.map_err(Denial::Policy)?;
            let meant = Endpoint::new(request.server.clone(), to.port());
            let meant = meant.map_err(|_| Denial::BadDestination)?;
            let mut denial = Denial::Unreachable;
            for way in ways {
                match open(self, &way, &meant).await {
                    Ok(opened) => return Ok((Admission { request, way }, opened)),
                    Err(why) if denial != Denial::ServerRefused => denial = why,
                    Err(_) => {}
                }
            }
            Err(denial)
        };
        let reached = timeout(REACH_TIME, attempts).await;
        reached.unwrap_or(Err(Denial::Unreachable))
    }

    async fn admit(&self, to: &Endpoint) -> Result<(Request, Vec<Way>), Refusal> {
        let mut policy = self.door.policy.subscribe();
        let sender = |policy: &Policy| {
            let sender = policy.senders.get(&self.pod).cloned();
            sender.ok_or(Refusal::UnidentifiedPod)
        };
        let mut request = Request {
            sender: sender(&policy.borrow())?,
            server: to.server().clone(),
            port: to.port(),
            names: Default::default(),
            resolved: Default::default(),
        };
        if let Server::Address(address) = request.server {
            let known = self.door.names.borrow();
            match known.virtual_ips.get(&address) {
                Some(name) => request.server = Server::Name(name.clone()),
                None => request.names = names_at(address, &known.routed),
            }
        }
        let deadline = Instant::now() + IDENTITY_TIME;
        loop {
            let step = {
                let policy = policy.borrow_and_update();
                request.sender = sender(&policy)?;
                policy.rules.ways(&request)
            };
            match step {
                Ok(ways) => return Ok((request, ways)),
                Err(Halt::Resolve(key)) => self.resolve(key, &mut request).await,
                Err(Halt::Refuse(Refusal::UnidentifiedPod)) => {
                    let changed = timeout_at(deadline, policy.changed()).await;
                    changed.map_err(|_| Refusal::UnidentifiedPod).map(drop)?
                }
                Err(Halt::Refuse(refusal)) => return Err(refusal),
            }
        }
    }

    async fn resolve(&self, key: String, request: &mut Request) {
        let fresh = self.door.names.borrow().fresh.get(&key).cloned();
        let mut addresses: Vec<IpAddr> = fresh.into_iter().flatten().collect();
        if addresses.is_empty() {
            let _permit = self.permits.acquire().await;
            let upstream = {
                let policy = self.door.policy.borrow();
                let own = || policy.resolvers.clone();
                let upstream = policy.failed_over.upstream(&key, &policy.rules.exits, own);
                upstream.with_split_dns(&policy.split_dns)
            };
            let node = self.door.relay.node();
            addresses = node.resolve(upstream, split_key(&key).0).await;
        }
        let known = self.door.names.borrow();
        addresses.retain(|address| !known.virtual_ips.contains_key(address));
        request.learn(key, addresses, &known.routed);
    }

    pub async fn stream(&self, way: &Way, _meant: &Endpoint) -> Result<Stream, Denial> {
        if let Some((exit, to)) = proxied(way) {
            return self.or_denial(way, self.door.relay.open(exit, &to).await);
        }
        let Server::Address(address) = way.server else {
            return Err(Denial::BadDestination);
        };
        let (node, server) = (self.door.relay.node(), SocketAddr::new(address, way.port));
        let connected = node.connect(way.interface.as_deref(), server).await;
        (connected.and_then(Stream::upstream)).map_err(|error| match error.kind() {
            io::ErrorKind::ConnectionRefused => Denial::ServerRefused,
            _ => Denial::Unreachable,
        })
    }

    pub async fn hop(&self, way: &Way, meant: &Endpoint) -> Result<Hop, Denial> {
        let Some((exit, to)) = proxied(way) else {
            let stream = self.stream(way, meant).await?;
            return Ok(Hop::to_server(stream, meant.clone()));
        };
        let upstream = self.or_denial(way, self.door.relay.upstream(exit).await)?;
        self.or_denial(way, Hop::through(upstream, to).await)
    }

    fn or_denial<T>(&self, way: &Way, opened: Result<T, Failure>) -> Result<T, Denial> {
        opened.map_err(|failure| {
            self.record_failure(way, failure);
            Denial::Unreachable
        })
    }

    /// Records a proxy's failure beside those of the connections that the kernel hands over.
    pub fn record_failure(&self, way: &Way, failure: Failure) {
        if let (Some((exit, to)), Ok(door)) = (proxied(way), self.client.tcp().local_addr()) {
            let attempt = Attempt {
                exit: exit.to_owned(),
                route: way.route.clone(),
                source: self.peer,
                destination: SocketAddr::new(door.ip().to_canonical(), door.port()),
                target: to.to_string(),
            };
            self.door.relay.record(attempt, failure);
        }
    }

    /// Ready once the pod is gone, or no route lets it go that way.
    pub async fn revoked(&self, admission: &Admission) {
        let mut policy = self.door.policy.subscribe();
        let ended = policy.wait_for(|policy| {
            let sender = policy.senders.get(&self.pod);
            sender.is_none_or(|it| {
                !policy
                    .rules
                    .still_allows(it, &admission.request, &admission.way)
            })
        });
        drop(ended.await);
    }
}

fn proxied(way: &Way) -> Option<(&str, Endpoint)> {
    let exit = way.exit.as_deref().filter(|_| way.interface.is_none())?;
    Some((exit, Endpoint::new(way.server.clone(), way.port).ok()?))
}

//! Getting leave for a destination, connecting to it, and noticing when the leave ends.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::AsFd,
    time::Duration,
};

use byway_core::{
    config::Server,
    door::{Halt, Refusal, Request, Way},
    explain::names_at,
    matching::split_key,
};
use tokio::{
    net::{TcpSocket, TcpStream},
    time::{Instant, timeout, timeout_at},
};

use super::{answer::Denial, session::Session};
use crate::{
    datapath::OwnSockets,
    dns::Resolver,
    proxy::{Attempt, Endpoint, Failure, Hop, Stream},
};

/// A container runs a moment before its pod is known.
const IDENTITY_TIME: Duration = Duration::from_secs(5);
/// For each address.
const CONNECT_TIME: Duration = Duration::from_secs(5);
/// For the lookups and all addresses together.
const REACH_TIME: Duration = Duration::from_secs(30);

/// What a connection was let through on.
pub struct Pass {
    request: Request,
    pub way: Way,
}

impl Session {
    /// Tries each way that the rules allow, by `open`.
    pub async fn reach<T>(
        &self,
        to: &Endpoint,
        open: impl AsyncFn(&Self, &Way, &Endpoint) -> Result<T, Denial>,
    ) -> Result<(Pass, T), Denial> {
        let attempts = async {
            let (request, ways) = self.admit(to).await.map_err(Denial::Policy)?;
            let meant = Endpoint::new(request.server.clone(), to.port());
            let meant = meant.map_err(|_| Denial::BadDestination)?;
            let mut denial = Denial::Unreachable;
            for way in ways {
                match open(self, &way, &meant).await {
                    Ok(opened) => return Ok((Pass { request, way }, opened)),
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
        let sender = policy.borrow().senders.get(&self.pod).cloned();
        let mut request = Request {
            sender: sender.ok_or(Refusal::UnidentifiedPod)?,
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
        let patience = Instant::now() + IDENTITY_TIME;
        loop {
            let step = {
                let policy = policy.borrow_and_update();
                let sender = policy
                    .senders
                    .get(&self.pod)
                    .ok_or(Refusal::UnidentifiedPod)?;
                request.sender = sender.clone();
                policy.rules.ways(&request)
            };
            match step {
                Ok(ways) => return Ok((request, ways)),
                Err(Halt::Resolve(key)) => self.resolve(key, &mut request).await,
                Err(Halt::Refuse(Refusal::UnidentifiedPod)) => {
                    let changed = timeout_at(patience, policy.changed()).await;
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
            let _turn = self.turns.acquire().await;
            let resolver = {
                let policy = self.door.policy.borrow();
                let own = || policy.resolvers.clone();
                Resolver {
                    upstream: policy.failed_over.upstream(&key, &policy.rules.exits, own),
                    own_sockets: self.door.own_sockets.clone(),
                }
            };
            let resolution = resolver.resolve(split_key(&key).0).await;
            addresses.extend(resolution.into_iter().flatten().flat_map(|it| it.addresses));
        }
        let known = self.door.names.borrow();
        addresses.retain(|address| !known.virtual_ips.contains_key(address));
        request.learn(key, addresses, &known.routed);
    }

    pub async fn stream(&self, way: &Way, _meant: &Endpoint) -> Result<Stream, Denial> {
        if let Some((exit, to)) = proxied(way) {
            let opened = self.door.relay.open(exit, &to).await;
            return opened.map_err(|failure| self.blame(way, failure));
        }
        let Server::Address(address) = way.server else {
            return Err(Denial::BadDestination);
        };
        let server = SocketAddr::new(address, way.port);
        let connected = connect_by(way.interface.as_deref(), server, &self.door.own_sockets).await;
        connected
            .and_then(Stream::upstream)
            .map_err(|error| match error.kind() {
                io::ErrorKind::ConnectionRefused => Denial::ServerRefused,
                _ => Denial::Unreachable,
            })
    }

    pub async fn hop(&self, way: &Way, meant: &Endpoint) -> Result<Hop, Denial> {
        match proxied(way) {
            Some((exit, to)) => {
                let opened = self.door.relay.hop(exit, to).await;
                opened.map_err(|failure| self.blame(way, failure))
            }
            None => Ok(Hop::to_server(
                self.stream(way, meant).await?,
                meant.clone(),
            )),
        }
    }

    /// Enters a proxy's failure beside those of the connections that the kernel hands over.
    pub fn blame(&self, way: &Way, failure: Failure) -> Denial {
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
        Denial::Unreachable
    }

    /// Ready once the pod is gone, or no route lets it go that way.
    pub async fn revoked(&self, pass: &Pass) {
        let mut policy = self.door.policy.subscribe();
        let ended = policy.wait_for(|policy| {
            let sender = policy.senders.get(&self.pod);
            sender.is_none_or(|it| !policy.rules.still_allows(it, &pass.request, &pass.way))
        });
        drop(ended.await);
    }
}

fn proxied(way: &Way) -> Option<(&str, Endpoint)> {
    let exit = way.exit.as_deref().filter(|_| way.interface.is_none())?;
    Some((exit, Endpoint::new(way.server.clone(), way.port).ok()?))
}

/// Bound to a device, a socket leaves by it or not at all.
pub async fn connect_by(
    interface: Option<&str>,
    server: SocketAddr,
    own_sockets: &OwnSockets,
) -> io::Result<TcpStream> {
    let socket = match server {
        SocketAddr::V4(_) => TcpSocket::new_v4(),
        SocketAddr::V6(_) => TcpSocket::new_v6(),
    }?;
    let noted = match interface {
        Some(interface) => {
            crate::net::bind_to_exit(socket.as_fd(), interface, server.ip()).await?;
            own_sockets.add(socket.as_fd())
        }
        None => own_sockets.add_for_pod(socket.as_fd()),
    };
    noted.map_err(io::Error::other)?;
    let stream = timeout(CONNECT_TIME, socket.connect(server)).await??;
    // The node may have gained the address since the rules were made.
    if stream.local_addr()?.ip() == server.ip() {
        return Err(io::ErrorKind::AddrNotAvailable.into());
    }
    Ok(stream)
}

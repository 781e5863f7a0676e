//! One proxy: connecting to it, and what each connection shows of its health.

use std::{
    io,
    net::SocketAddr,
    pin::pin,
    sync::{Arc, Mutex, atomic::AtomicBool},
    time::{Duration, Instant},
};

use byway_api::relay::{Cause, Failure};
use byway_config::{Proxy, Scheme, Server};
use rustix::io::Errno;
use rustls::{ClientConfig, pki_types::ServerName};
use tokio::{
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use crate::{
    End, Endpoint, Fault, Node, Stream, connect, credentials::Credentials, dialler::Dialler,
    limits, lock, shares::Pool, socks,
};

const CONNECT_TIME: Duration = Duration::from_secs(5);
/// It includes the proxy's own lookup and connection.
const ANSWER_TIME: Duration = Duration::from_secs(10);
/// What the proxy answers this long after a silent request shows that it is the server that is silent.
const SILENCE: Duration = Duration::from_secs(2);
/// A proxy's address that takes longer over a check or a TLS handshake is no longer tried first.
const REACTION_TIME: Duration = Duration::from_millis(700);
/// A proxy that wants credentials only for some hosts must not make the warning flicker.
const SHORTEST_WARNING: Duration = Duration::from_secs(5);

/// All that it takes to use the proxy.
pub struct Access {
    pub addresses: Vec<SocketAddr>,
    pub credentials: Option<Arc<Credentials>>,
    pub tls: Option<Arc<ClientConfig>>,
}

/// A failure that only the administrator can fix.
#[derive(Clone)]
pub struct Warning {
    pub failure: Failure,
    /// Set once a later connection has succeeded.
    pub lapses_at: Option<Instant>,
    at: Instant,
}

pub struct Upstream {
    pub proxy: Proxy,
    /// `None` at first.
    pub access: watch::Sender<Option<Result<Arc<Access>, Failure>>>,
    pub warning: watch::Sender<Option<Warning>>,
    /// Asks for a health check.
    pub recheck: Notify,
    /// It has answered a check.
    pub answers_checks: AtomicBool,
    answered_at: Mutex<Option<Instant>>,
    /// When it was last checked because of a silent request.
    checked_at: Mutex<Option<Instant>>,
    dialler: Dialler,
    ports: Pool,
}

impl Upstream {
    pub(crate) fn new(proxy: Proxy, node: Arc<dyn Node>) -> Self {
        Self {
            proxy,
            access: watch::Sender::new(None),
            warning: watch::Sender::new(None),
            recheck: Notify::new(),
            answers_checks: AtomicBool::new(false),
            answered_at: Mutex::default(),
            checked_at: Mutex::default(),
            dialler: Dialler::new(node),
            ports: Pool::default(),
        }
    }

    pub(crate) async fn open(&self, to: &Endpoint) -> Result<Stream, Failure> {
        let opened = match self.dial().await {
            Ok(stream) => self.ask_for(&stream, to).await.map(|()| stream),
            failed => failed,
        };
        self.observe(opened.as_ref().err());
        opened
    }

    /// Records how a pod's connection fared.
    pub(crate) fn observe(&self, failure: Option<&Failure>) {
        let (now, cause) = (Instant::now(), failure.map(|it| it.cause));
        match cause {
            Some(
                Cause::ProxyUnreachable | Cause::ProxyStalled | Cause::ProxyTls | Cause::ProxyError,
            ) => self.recheck.notify_one(),
            Some(Cause::NoSlot | Cause::NoSecret) => {}
            Some(_) if failure == Some(&Failure::silent_server()) => {}
            _ => *lock(&self.answered_at) = Some(now),
        }
        self.warning.send_if_modified(|warning| match failure {
            Some(failure) if matches!(failure.cause, Cause::Proxy407 | Cause::ProxyTls) => {
                let new = Warning {
                    failure: failure.clone(),
                    lapses_at: None,
                    at: now,
                };
                (warning.replace(new))
                    .is_none_or(|old| old.lapses_at.is_some() || old.failure != *failure)
            }
            Some(_) => false,
            None => warning
                .as_mut()
                .is_some_and(|it| it.lapses_at.replace(it.at + SHORTEST_WARNING).is_none()),
        });
    }

    /// When it last answered a pod's request, or a health check on behalf of one.
    pub fn answered_at(&self) -> Option<Instant> {
        *lock(&self.answered_at)
    }

    pub(crate) fn credentials(&self) -> Option<Arc<Credentials>> {
        let access = self.access.borrow();
        access.as_ref()?.as_ref().ok()?.credentials.clone()
    }

    pub async fn ask_for(&self, stream: &Stream, to: &Endpoint) -> Result<(), Failure> {
        let credentials = self.credentials();
        let mut handshake = pin!(async {
            match self.proxy.scheme {
                Scheme::Socks5 => socks::connect(stream, to, credentials.as_deref()).await,
                _ => connect::connect(stream, to, credentials.as_deref()).await,
            }
        });
        if let Ok(answer) = timeout(SILENCE, &mut handshake).await {
            return answer;
        }
        tokio::select! {
            answer = handshake => answer,
            failure = Box::pin(self.give_up(stream)) => Err(failure),
        }
    }

    /// Waits out a request that has met with [`SILENCE`], and finds out meanwhile whose that is.
    async fn give_up(&self, silent: &Stream) -> Failure {
        let asked_at = Instant::now() - SILENCE;
        let (since, rest) = (Some(Instant::now()), ANSWER_TIME - SILENCE);
        let checking = async {
            sleep(rest / 2).await;
            let is_needed = self.answered_at() < since && *lock(&self.checked_at) < since;
            if is_needed {
                *lock(&self.checked_at) = Some(Instant::now());
                if let Ok(stream) = self.dial().await
                    && self.health_check(&stream).await.is_ok()
                {
                    *lock(&self.answered_at) = Some(Instant::now());
                }
            }
        };
        let _ = tokio::join!(sleep(rest), timeout(rest, checking));
        // Another address's answers say nothing of this one.
        let is_frozen = |peer| self.dialler.has_demoted(peer, asked_at);
        if self.answered_at() < since || silent.tcp().peer_addr().is_ok_and(is_frozen) {
            Failure::stalled()
        } else {
            Failure::silent_server()
        }
    }

    /// Asks what the proxy must answer by itself, and waits for the first byte of that.
    pub async fn health_check(&self, stream: &Stream) -> Result<(), Fault> {
        let health_check = match self.proxy.scheme {
            Scheme::Socks5 => socks::greeting(self.credentials().is_some()).to_vec(),
            _ => connect::health_check().into_bytes(),
        };
        stream.allow_orderly_close();
        stream.write_all(&health_check).await?;
        self.demote_if_slow(stream.tcp().peer_addr(), stream.has_data())
            .await
    }

    pub async fn demote_if_slow<T>(
        &self,
        peer: io::Result<SocketAddr>,
        reaction: impl Future<Output = T>,
    ) -> T {
        let mut reaction = pin!(reaction);
        if let Ok(in_time) = timeout(REACTION_TIME, &mut reaction).await {
            return in_time;
        }
        if let (Ok(peer), Some(Ok(access))) = (peer, &*self.access.borrow()) {
            self.dialler.demote(peer, &access.addresses);
        }
        reaction.await
    }

    /// A connection to the proxy itself, on which nothing has been asked yet.
    pub async fn dial(&self) -> Result<Stream, Failure> {
        let access = self.wait_for_access().await?;
        let port = limits::port(&self.ports, &access.addresses)?;
        let connected = timeout(CONNECT_TIME, self.dialler.connect(&access.addresses)).await;
        let tcp =
            (connected.map_err(|_| self.no_answer())?).map_err(|error| self.classify(&error))?;
        let stream = Stream::tuned(End::Upstream, tcp);
        stream.hold_port(port);
        let Some(config) = access.tls.clone() else {
            return Ok(stream);
        };
        let name = match &self.proxy.server {
            Server::Address(address) => ServerName::from(*address),
            Server::Name(name) => ServerName::try_from(name.clone()).map_err(|_| {
                Failure::new(Cause::ProxyTls, "no certificate can bear the proxy's name")
            })?,
        };
        let handshake = self.demote_if_slow(stream.tcp().peer_addr(), stream.secure(config, name));
        let secured = timeout(ANSWER_TIME, Box::pin(handshake)).await;
        secured
            .map_err(|_| Failure::stalled())?
            .map_err(Fault::in_handshake)
    }

    pub fn no_answer(&self) -> Failure {
        Failure::unreachable(format_args!("{} does not answer", self.proxy))
    }

    async fn wait_for_access(&self) -> Result<Arc<Access>, Failure> {
        if let Some(access) = self.access.borrow().clone() {
            return access;
        }
        let mut access = self.access.subscribe();
        let _ = timeout(CONNECT_TIME, access.wait_for(Option::is_some)).await;
        let access = access.borrow().clone();
        access.unwrap_or_else(|| Err(Failure::unreachable("its name has not been resolved yet")))
    }

    fn classify(&self, error: &io::Error) -> Failure {
        match Errno::from_io_error(error) {
            Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM) => Failure::new(
                Cause::NoSlot,
                format!("the agent cannot make a socket: {error}"),
            ),
            Some(Errno::ADDRNOTAVAIL) if self.answered_at().is_some() => {
                Failure::new(Cause::NoSlot, "the node has no port left towards the proxy")
            }
            _ => Failure::unreachable(format_args!("{}: {}", self.proxy, error.kind())),
        }
    }
}

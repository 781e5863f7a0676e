//! One proxy: connecting to it, and what each connection shows of its health.

use std::{
    io,
    net::SocketAddr,
    os::fd::AsFd,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering},
    },
    time::{Duration, Instant},
};

use byway_core::config::{Proxy, Scheme, Server};
use futures::{StreamExt, stream::FuturesUnordered};
use rustix::io::Errno;
use rustls::{ClientConfig, pki_types::ServerName};
use socket2::SockRef;
use tokio::{
    net::{TcpSocket, TcpStream},
    sync::{Notify, watch},
    time::{sleep, timeout},
};

use super::{
    Cause, End, Endpoint, Failure, Fault, Hop, Stream, connect, credentials::Credentials, lock,
    socks, stream::tune_for_now,
};
use crate::datapath::OwnSockets;

const CONNECT_TIME: Duration = Duration::from_secs(5);
/// It includes the proxy's own lookup and connection.
const ANSWER_TIME: Duration = Duration::from_secs(10);
/// Before the proxy's next address is tried as well.
const HEAD_START: Duration = Duration::from_millis(250);
/// A proxy that wants credentials only for some hosts must not make the warning flicker.
const SHORTEST_COMPLAINT: Duration = Duration::from_secs(5);

/// All that it takes to use the proxy.
pub(super) struct Access {
    pub addresses: Vec<SocketAddr>,
    pub credentials: Option<Arc<Credentials>>,
    pub tls: Option<Arc<ClientConfig>>,
}

/// A failure that only the operator can mend.
#[derive(Clone)]
pub(super) struct Complaint {
    pub message: String,
    /// Set once a later connection has succeeded.
    pub lapses_at: Option<Instant>,
    at: Instant,
}

pub(super) struct Upstream {
    pub proxy: Proxy,
    /// `None` at first.
    pub access: watch::Sender<Option<Result<Arc<Access>, Failure>>>,
    pub complaint: watch::Sender<Option<Complaint>>,
    /// Its health is in doubt.
    pub doubt: Notify,
    answered_at: Mutex<Option<Instant>>,
    /// Which of its addresses worked last.
    favourite: AtomicUsize,
    own_sockets: OwnSockets,
}

impl Upstream {
    pub fn new(proxy: Proxy, own_sockets: OwnSockets) -> Self {
        Self {
            proxy,
            access: watch::Sender::new(None),
            complaint: watch::Sender::new(None),
            doubt: Notify::new(),
            answered_at: Mutex::default(),
            favourite: AtomicUsize::new(0),
            own_sockets,
        }
    }

    pub async fn open(&self, to: &Endpoint) -> Result<Stream, Failure> {
        let opened = self.tunnel(to).await;
        self.note(opened.as_ref().err());
        opened
    }

    pub async fn hop(self: Arc<Self>, to: Endpoint) -> Result<Hop, Failure> {
        if self.proxy.scheme == Scheme::Socks5 {
            let stream = self.open(&to).await?;
            stream.keep_alive();
            return Ok(Hop::to_server(stream, to));
        }
        let dialled = self.dial().await;
        let stream = dialled.inspect_err(|failure| self.note(Some(failure)))?;
        stream.keep_alive();
        Ok(Hop::to_proxy(stream, to, self))
    }

    /// Takes in how a pod's connection fared.
    pub fn note(&self, failure: Option<&Failure>) {
        let (now, cause) = (Instant::now(), failure.map(|it| it.cause));
        match cause {
            Some(Cause::ProxyUnreachable | Cause::ProxyStalled | Cause::ProxyTls) => {
                self.doubt.notify_one();
            }
            Some(Cause::NoSlot | Cause::NoSecret) => {}
            _ => *lock(&self.answered_at) = Some(now),
        }
        self.complaint.send_if_modified(|complaint| match failure {
            Some(failure) if matches!(failure.cause, Cause::Proxy407 | Cause::ProxyTls) => {
                let new = Complaint {
                    message: failure.message.clone(),
                    lapses_at: None,
                    at: now,
                };
                (complaint.replace(new))
                    .is_none_or(|old| old.lapses_at.is_some() || old.message != failure.message)
            }
            Some(_) => false,
            None => complaint
                .as_mut()
                .is_some_and(|it| it.lapses_at.replace(it.at + SHORTEST_COMPLAINT).is_none()),
        });
    }

    /// When it last answered for a pod.
    pub fn answered_at(&self) -> Option<Instant> {
        *lock(&self.answered_at)
    }

    pub fn credentials(&self) -> Option<Arc<Credentials>> {
        self.access
            .borrow()
            .as_ref()?
            .as_ref()
            .ok()?
            .credentials
            .clone()
    }

    pub async fn tunnel(&self, to: &Endpoint) -> Result<Stream, Failure> {
        let stream = self.dial().await?;
        self.ask_for(&stream, to).await.map(|()| stream)
    }

    pub async fn ask_for(&self, stream: &Stream, to: &Endpoint) -> Result<(), Failure> {
        let credentials = self.credentials();
        let handshake = async {
            match self.proxy.scheme {
                Scheme::Socks5 => socks::connect(stream, to, credentials.as_deref()).await,
                _ => connect::connect(stream, to, credentials.as_deref()).await,
            }
        };
        let answer = timeout(ANSWER_TIME, handshake).await;
        answer.unwrap_or_else(|_| Err(Failure::stalled()))
    }

    /// A connection to the proxy itself, on which nothing has been asked yet.
    pub async fn dial(&self) -> Result<Stream, Failure> {
        let access = self.wait_for_access().await?;
        let connected = timeout(CONNECT_TIME, self.connect_to_any(&access.addresses)).await;
        let tcp = connected.map_err(|_| self.silence())??;
        let stream = Stream::tuned(End::Upstream, tcp);
        let Some(config) = access.tls.clone() else {
            return Ok(stream);
        };
        let name = match &self.proxy.server {
            Server::Address(address) => ServerName::from(*address),
            Server::Name(name) => ServerName::try_from(name.clone()).map_err(|_| {
                Failure::new(Cause::ProxyTls, "no certificate can bear the proxy's name")
            })?,
        };
        let secured = timeout(ANSWER_TIME, Box::pin(stream.secure(config, name))).await;
        secured
            .map_err(|_| Failure::stalled())?
            .map_err(Fault::in_handshake)
    }

    pub fn silence(&self) -> Failure {
        Failure::unreachable(format_args!("{} does not answer", self.proxy))
    }

    async fn wait_for_access(&self) -> Result<Arc<Access>, Failure> {
        if let Some(access) = self.access.borrow().clone() {
            return access;
        }
        let _ = timeout(
            CONNECT_TIME,
            self.access.subscribe().wait_for(Option::is_some),
        )
        .await;
        let access = self.access.borrow().clone();
        access.unwrap_or_else(|| Err(Failure::unreachable("its name has not been resolved yet")))
    }

    async fn connect_to_any(&self, addresses: &[SocketAddr]) -> Result<TcpStream, Failure> {
        let first = self.favourite.load(Ordering::Relaxed);
        let mut untried = (0..addresses.len()).map(|turn| (first + turn) % addresses.len());
        let (mut attempts, mut failure) = (FuturesUnordered::new(), None);
        loop {
            let attempt =
                |index: usize| async move { (index, self.connect_to(addresses[index]).await) };
            attempts.extend(untried.next().map(attempt));
            tokio::select! {
                ended = attempts.next() => match ended {
                    Some((index, Ok(tcp))) => {
                        self.favourite.store(index, Ordering::Relaxed);
                        return Ok(tcp);
                    }
                    Some((_, Err(error))) => failure = failure.or(Some(error)),
                    None => return Err(failure.map_or_else(|| self.silence(), |it| self.blame(&it))),
                },
                () = sleep(HEAD_START), if untried.len() > 0 => {}
            }
        }
    }

    async fn connect_to(&self, address: SocketAddr) -> io::Result<TcpStream> {
        let socket = match address {
            SocketAddr::V4(_) => TcpSocket::new_v4(),
            SocketAddr::V6(_) => TcpSocket::new_v6(),
        }?;
        tune_for_now(&SockRef::from(&socket))?;
        // We speak first, so the handshake's last ACK can go with our request.
        SockRef::from(&socket).set_tcp_quickack(false)?;
        self.own_sockets
            .add(socket.as_fd())
            .map_err(io::Error::other)?;
        socket.connect(address).await
    }

    fn blame(&self, error: &io::Error) -> Failure {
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

//! Connecting to one of a proxy's addresses.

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

use futures::{StreamExt, stream::FuturesUnordered};
use socket2::SockRef;
use tokio::{
    net::{TcpSocket, TcpStream},
    time::sleep,
};

use crate::{Node, lock, stream::tune_for_a_short_life};

/// Before the proxy's next address is tried as well.
const HEAD_START: Duration = Duration::from_millis(250);

pub(super) struct Dialler {
    /// Which of the addresses is tried first.
    preferred: AtomicUsize,
    last_demoted: Mutex<Option<(SocketAddr, Instant)>>,
    node: Arc<dyn Node>,
}

impl Dialler {
    pub fn new(node: Arc<dyn Node>) -> Self {
        Self {
            preferred: AtomicUsize::new(0),
            last_demoted: Mutex::default(),
            node,
        }
    }

    /// The error is that of the first address to fail.
    pub async fn connect(&self, addresses: &[SocketAddr]) -> io::Result<TcpStream> {
        match addresses {
            [only] => self.connect_to(*only).await,
            _ => Box::pin(self.race(addresses)).await,
        }
    }

    /// A frozen proxy's kernel still takes connections, so it would stay preferred.
    pub fn demote(&self, frozen: SocketAddr, addresses: &[SocketAddr]) {
        if let [_, _, ..] = addresses
            && let Some(index) = addresses.iter().position(|it| *it == frozen)
        {
            self.preferred.store(index + 1, Ordering::Relaxed);
            *lock(&self.last_demoted) = Some((frozen, Instant::now()));
        }
    }

    pub fn has_demoted(&self, address: SocketAddr, since: Instant) -> bool {
        lock(&self.last_demoted).is_some_and(|(demoted, at)| demoted == address && at >= since)
    }

    async fn race(&self, addresses: &[SocketAddr]) -> io::Result<TcpStream> {
        let first = self.preferred.load(Ordering::Relaxed);
        let mut untried = (0..addresses.len()).map(|turn| (first + turn) % addresses.len());
        let (mut attempts, mut failure) = (FuturesUnordered::new(), None);
        loop {
            let attempt =
                |index: usize| async move { (index, self.connect_to(addresses[index]).await) };
            attempts.extend(untried.next().map(attempt));
            tokio::select! {
                ended = attempts.next() => match ended {
                    Some((index, Ok(tcp))) => {
                        // Unless the preferred one has been demoted meanwhile.
                        let order = Ordering::Relaxed;
                        let _ = self.preferred.compare_exchange(first, index, order, order);
                        return Ok(tcp);
                    }
                    Some((_, Err(error))) => failure = failure.or(Some(error)),
                    None => return Err(failure.unwrap_or_else(|| io::ErrorKind::NotFound.into())),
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
        tune_for_a_short_life(&SockRef::from(&socket))?;
        // We speak first, so the handshake's last ACK can go with our request.
        SockRef::from(&socket).set_tcp_quickack(false)?;
        self.node.exempt(socket.as_fd())?;
        socket.connect(address).await
    }
}

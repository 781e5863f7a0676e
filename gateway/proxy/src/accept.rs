//! Taking connections from a listener, also when there are no descriptors left.

use std::{
    io,
    net::{Shutdown, SocketAddr, TcpListener},
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    net::{SocketFlags, acceptfrom_with},
};
use socket2::SockRef;
use tokio::{
    io::{Interest, unix::AsyncFd},
    net::TcpStream,
    time::sleep,
};

use crate::{End, Stream, stream::tune};

const RETRY: Duration = Duration::from_millis(100);
const LOG_INTERVAL: Duration = Duration::from_secs(60);
const BACKLOG: i32 = 4096;

pub struct Acceptor {
    listener: AsyncFd<TcpListener>,
    logged_at: Option<Instant>,
}

impl Acceptor {
    /// Call it on the thread that is to accept. The port must have been bound by its number, with
    /// `SO_REUSEADDR`, or it would be lost when connections are reset.
    pub fn new(listener: TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        tune(&SockRef::from(&listener))?;
        SockRef::from(&listener).listen(BACKLOG)?;
        // Our answer then carries the ACK of a client's first bytes. `listen` would undo this.
        SockRef::from(&listener).set_tcp_quickack(false)?;
        // SAFETY: the listener owns its descriptor, and keeps it for as long as it lives.
        let listener = unsafe { AsyncFd::register_with_interest(listener, Interest::READABLE) }?;
        Ok(Self {
            listener,
            logged_at: None,
        })
    }

    /// The next client, and its address.
    pub async fn next(&mut self) -> (Stream, SocketAddr) {
        loop {
            let error = match self.accept().await {
                Ok((tcp, peer)) => return (Stream::tuned(End::Client, tcp), peer),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(error) => error,
            };
            if self.logged_at.is_none_or(|at| at.elapsed() > LOG_INTERVAL) {
                self.logged_at = Some(Instant::now());
                tracing::warn!("the relay is refusing connections: {error}");
            }
            self.reset_backlog();
            sleep(RETRY).await;
        }
    }

    async fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        loop {
            let mut ready = self.listener.readable().await?;
            let Ok(accepted) = ready.try_io(|it| Ok(acceptfrom_with(it, flags)?)) else {
                continue;
            };
            let (socket, peer) = accepted?;
            // An `accept` that finds nobody has made a socket by then, and must destroy it. This is cheaper.
            let mut queue = [PollFd::new(&self.listener, PollFlags::IN)];
            if poll(&mut queue, Some(&Timespec::default())) == Ok(0) {
                ready.clear_ready();
            }
            let peer = peer.ok_or(io::ErrorKind::ConnectionAborted)?.try_into()?;
            return Ok((TcpStream::from_std(socket.into())?, peer));
        }
    }

    /// Resets the connections that wait. Unlike accepting them, it takes no descriptor.
    fn reset_backlog(&self) {
        let listener = SockRef::from(&self.listener);
        let _ = listener.shutdown(Shutdown::Read);
        // If this fails, so does the next `accept`, which leads back here.
        let _ = listener.listen(BACKLOG);
    }
}

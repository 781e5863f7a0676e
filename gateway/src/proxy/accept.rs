//! Taking connections from a listener, also when there are no descriptors left.

use std::{
    io,
    net::{Shutdown, SocketAddr},
    time::{Duration, Instant},
};

use socket2::SockRef;
use tokio::{net::TcpListener, time::sleep};

use super::{End, Stream, stream::tune};

const RETRY: Duration = Duration::from_millis(100);
const BETWEEN_LINES: Duration = Duration::from_secs(60);
const BACKLOG: i32 = 4096;

pub struct Acceptor {
    listener: TcpListener,
    logged_at: Option<Instant>,
}

impl Acceptor {
    /// Call it on the thread that is to accept. The port must have been bound by its number, with
    /// `SO_REUSEADDR`, or it would be lost when connections are turned away.
    pub fn new(listener: std::net::TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        tune(&SockRef::from(&listener))?;
        SockRef::from(&listener).listen(BACKLOG)?;
        Ok(Self {
            listener: TcpListener::from_std(listener)?,
            logged_at: None,
        })
    }

    /// The next client, and its address.
    pub async fn next(&mut self) -> (Stream, SocketAddr) {
        loop {
            let error = match self.listener.accept().await {
                Ok((tcp, peer)) => return (Stream::tuned(End::Client, tcp), peer),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => continue,
                Err(error) => error,
            };
            if self.logged_at.is_none_or(|at| at.elapsed() > BETWEEN_LINES) {
                self.logged_at = Some(Instant::now());
                tracing::warn!("the relay is refusing connections: {error}");
            }
            self.turn_away();
            sleep(RETRY).await;
        }
    }

    /// Resets the connections that wait. Unlike accepting them, it takes no descriptor.
    fn turn_away(&self) {
        let listener = SockRef::from(&self.listener);
        let _ = listener.shutdown(Shutdown::Read);
        // If this fails, so does the next `accept`, which leads back here.
        let _ = listener.listen(BACKLOG);
    }
}

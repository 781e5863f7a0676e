//! The sockets and lookups that the relay makes through the datapath.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use byway_core::names::Upstream;
use byway_datapath::{OwnSockets, net::bind_to_exit};
use byway_proxy::Node;
use futures::future::BoxFuture;
use tokio::{net::TcpStream, time::timeout};

use crate::resolver::{Resolver, socket_for};

/// For each address.
const CONNECT_TIME: Duration = Duration::from_secs(5);

pub struct Sockets(pub OwnSockets);

impl Node for Sockets {
    fn exempt(&self, socket: BorrowedFd<'_>) -> io::Result<()> {
        self.0.add(socket).map_err(io::Error::other)
    }

    /// Bound to a device, a socket leaves by it or not at all.
    fn connect<'a>(
        &'a self,
        interface: Option<&'a str>,
        server: SocketAddr,
    ) -> BoxFuture<'a, io::Result<TcpStream>> {
        Box::pin(async move {
            let socket = socket_for(server.ip())?;
            match interface {
                Some(interface) => {
                    bind_to_exit(socket.as_fd(), interface, server.ip()).await?;
                    self.exempt(socket.as_fd())?;
                }
                None => self
                    .0
                    .add_for_pod(socket.as_fd())
                    .map_err(io::Error::other)?,
            }
            let stream = timeout(CONNECT_TIME, socket.connect(server)).await??;
            // The node may have gained the address since the rules were made.
            if stream.local_addr()?.ip() == server.ip() {
                return Err(io::ErrorKind::AddrNotAvailable.into());
            }
            Ok(stream)
        })
    }

    fn resolve<'a>(&'a self, upstream: Upstream, name: &'a str) -> BoxFuture<'a, Vec<IpAddr>> {
        let resolver = Resolver::new(upstream, &self.0);
        Box::pin(async move {
            let found = resolver.resolve(name).await.into_iter().flatten();
            found.flat_map(|it| it.addresses).collect()
        })
    }
}

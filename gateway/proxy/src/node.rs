//! What the proxies need of the node that they run on.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::BorrowedFd,
};

use byway_core::names::Upstream;
use futures::future::BoxFuture;
use tokio::net::TcpStream;

pub trait Node: Send + Sync {
    /// Tells the datapath that a socket is the agent's, so that no route captures it.
    fn exempt(&self, socket: BorrowedFd<'_>) -> io::Result<()>;

    /// Connects for a pod, through `interface` or else by the node's own routing.
    fn connect<'a>(
        &'a self,
        interface: Option<&'a str>,
        server: SocketAddr,
    ) -> BoxFuture<'a, io::Result<TcpStream>>;

    /// Empty if the lookup fails.
    fn resolve<'a>(&'a self, upstream: Upstream, name: &'a str) -> BoxFuture<'a, Vec<IpAddr>>;
}

//! Passing open tunnels from one agent to the next, so that the old one need not outlast them.
//!
//! Each goes as its two sockets, its pod's generation, and the bytes that were read and not yet sent.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use byway_api::relay::Failure;
use byway_io::descriptors;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UnixStream},
};

use crate::{
    End, Relay, Stream, lock,
    pump::{pump, pump_until},
};

/// As [`pump`], until a successor takes the tunnel. The state of TLS cannot be passed on.
pub(crate) async fn pump_or_pass_on(
    relay: &Relay,
    client: &Stream,
    upstream: &Stream,
    pod: u32,
) -> Result<(), Failure> {
    let turn = async {
        match upstream.is_plain() {
            true => Box::pin(relay.successor()).await,
            false => std::future::pending().await,
        }
    };
    let Some(mut successor) = pump_until(client, upstream, turn).await? else {
        return Ok(());
    };
    if Box::pin(send(&mut successor, [client, upstream], pod))
        .await
        .is_ok()
    {
        return Ok(());
    }
    drop(successor);
    Box::pin(pump(client, upstream)).await
}

async fn send(successor: &mut UnixStream, ends: [&Stream; 2], pod: u32) -> io::Result<()> {
    let mut message = pod.to_be_bytes().to_vec();
    for end in ends {
        let unread = lock(&end.unread);
        message.extend((unread.len() as u32).to_be_bytes());
        message.extend(&*unread);
    }
    descriptors::send(successor, &ends.map(|it| it.tcp().as_fd())).await?;
    successor.write_all(&message).await
}

impl Relay {
    pub fn adopt_from(&self, predecessor: UnixStream) {
        let relay = self.clone();
        self.spawn(async { drop(adopt(relay, predecessor).await) });
    }
}

/// Serves the tunnels that the last agent sends, and returns when that has gone.
async fn adopt(relay: Relay, mut predecessor: UnixStream) -> io::Result<()> {
    loop {
        let sockets = <[OwnedFd; 2]>::try_from(descriptors::receive(&predecessor).await?);
        let pod = predecessor.read_u32().await?;
        let mut unread = [Vec::new(), Vec::new()];
        for bytes in &mut unread {
            let len = predecessor.read_u32().await?;
            (&mut predecessor)
                .take(len.into())
                .read_to_end(bytes)
                .await?;
        }
        let (Ok([client, upstream]), Ok(slot)) = (sockets, relay.limits().slot(pod)) else {
            tracing::warn!(
                "resetting a proxied connection of the last agent, for which there is no room"
            );
            continue;
        };
        let client = Stream::tuned(End::Client, TcpStream::from_std(client.into())?);
        let upstream = Stream::tuned(End::Upstream, TcpStream::from_std(upstream.into())?);
        [*lock(&client.unread), *lock(&upstream.unread)] = unread;
        let own = relay.clone();
        relay.limits().spawn_for(pod, async move {
            let _ = pump_or_pass_on(&own, &client, &upstream, pod).await;
            drop((client, slot));
        });
    }
}

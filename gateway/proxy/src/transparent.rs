//! A connection that the kernel has handed to the relay. Its pod knows of no proxy.

use std::time::Duration;

use byway_api::relay::{Attempt, Cause, Failure};
use byway_config::{Scheme, Target};
use byway_core::policy::relay::Relayed;
use tokio::time::timeout;

use crate::{
    Endpoint, Fault, Hop, Relay, Request, Stream, forward::read_request, transfer::pump_or_pass_on,
};

/// An HTTP client speaks at once. After this, it may be the server that speaks first.
const SNIFF_TIME: Duration = Duration::from_millis(300);
/// For a client that connects well ahead of its request, where the proxy gives no tunnel.
const LATE_SNIFF_TIME: Duration = Duration::from_secs(30);

/// Serves the connection in a task of its own, or resets it at once.
pub fn admit(relay: &Relay, client: Stream, relayed: Relayed) {
    let slot = match relay.limits().slot(relayed.generation) {
        Ok(slot) => slot,
        Err(failure) => return relay.record(attempt_of(relayed), failure),
    };
    let (limits, relay) = (relay.limits(), relay.clone());
    limits.spawn_for(relayed.generation, async move {
        let served = match Endpoint::new(relayed.server.clone(), relayed.port) {
            Ok(to) => serve(&relay, &client, &relayed, to).await,
            Err(failure) => Err(failure),
        };
        if let Err(failure) = served {
            relay.record(attempt_of(relayed), failure);
        }
        drop((client, slot));
    });
}

fn attempt_of(relayed: Relayed) -> Attempt {
    let target = Target {
        server: relayed.server,
        port: Some(relayed.port),
    };
    Attempt {
        exit: relayed.exit,
        route: relayed.route,
        source: relayed.source,
        destination: relayed.dialled,
        target: target.to_string(),
    }
}

async fn serve(
    relay: &Relay,
    client: &Stream,
    relayed: &Relayed,
    to: Endpoint,
) -> Result<(), Failure> {
    let exit = &relayed.exit;
    // Boxed, so that an idle connection does not keep the room that its handshake took.
    let tunnel = tokio::select! {
        tunnel = Box::pin(tunnel(relay, client, exit, &to)) => tunnel?,
        _ = client.broken() => return Ok(()),
    };
    match tunnel {
        Some(upstream) => pump_or_pass_on(relay, client, &upstream, relayed.generation).await,
        None => Box::pin(forward(relay, client, exit, to)).await,
    }
}

/// `None` if the client speaks plain HTTP, or has left.
async fn tunnel(
    relay: &Relay,
    client: &Stream,
    exit: &str,
    to: &Endpoint,
) -> Result<Option<Stream>, Failure> {
    let upstream = relay.upstream(exit).await?;
    let mut is_undecided = false;
    if to.port() == 80 && upstream.proxy.scheme != Scheme::Socks5 {
        // A client with Nagle's algorithm holds its body back until the head is acknowledged.
        client.acknowledge_at_once();
        match timeout(SNIFF_TIME, client.read(Request::sniff)).await {
            Ok(Ok(true) | Err(Fault::Broken(..))) => return Ok(None),
            Ok(_) => {}
            Err(_) => is_undecided = true,
        }
    }
    match upstream.open(to).await {
        Err(refusal)
            if is_undecided && matches!(refusal.cause, Cause::Proxy403 | Cause::ProxyError) =>
        {
            match timeout(LATE_SNIFF_TIME, client.read(Request::sniff)).await {
                Ok(Ok(true)) => Ok(None),
                _ => Err(refusal),
            }
        }
        opened => opened.map(Some),
    }
}

async fn forward(relay: &Relay, client: &Stream, exit: &str, to: Endpoint) -> Result<(), Failure> {
    let Some(request) = read_request(client).await? else {
        return Ok(());
    };
    let hop = Hop::through(relay.upstream(exit).await?, to).await?;
    let served = hop.serve(client, request, relay.stopping(), |_| true);
    served.await.map(drop)
}

//! One client, from its first byte to its last.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use byway_api::relay::Cause;
use tokio::{sync::Semaphore, time::timeout};

use super::{
    Door,
    answer::{Denial, Protocol, SOCKS_WELCOME},
    opening::{self, Command, socks_request},
};
use crate::{Endpoint, Fault, Request, Stream, pump};

/// For the whole request, however it trickles in.
const REQUEST_TIME: Duration = Duration::from_secs(10);

pub struct Session {
    pub door: Arc<Door>,
    pub client: Stream,
    pub peer: SocketAddr,
    /// Its generation.
    pub pod: u32,
    pub permits: Arc<Semaphore>,
}

impl Session {
    pub async fn serve(self) {
        match timeout(REQUEST_TIME, Box::pin(self.handshake())).await {
            Ok(Ok(Command::Tunnel(protocol, Ok(to)))) => self.tunnel(protocol, to).await,
            Ok(Ok(Command::Tunnel(protocol, Err(denial)))) => {
                self.refuse(protocol, denial, None).await
            }
            Ok(Ok(Command::Forward(request))) => Box::pin(self.forward(*request)).await,
            Ok(Err(_)) => {}
            Err(_) => self.door.report_refusal(Denial::TooSlow, self.peer, None),
        }
    }

    async fn handshake(&self) -> Result<Command, Fault> {
        // A connection that is opened ahead of its use takes no permit.
        let _ = self.client.tcp().peek(&mut [0]).await;
        let _permit = self.permits.acquire().await;
        let (protocol, read) = match self.client.read(opening::parse).await {
            Ok(Some(command)) => return Ok(command),
            Ok(None) => {
                self.client.write_all(&SOCKS_WELCOME).await?;
                (Protocol::Socks, self.client.read(socks_request).await)
            }
            Err(fault) => (Protocol::Http, Err(fault)),
        };
        match read {
            Err(Fault::Malformed(..)) => Ok(Command::Tunnel(protocol, Err(Denial::Malformed))),
            to => Ok(Command::Tunnel(protocol, to?)),
        }
    }

    async fn tunnel(&self, protocol: Protocol, to: Endpoint) {
        let (admission, upstream) = match Box::pin(self.reach(&to, Self::stream)).await {
            Ok(reached) => reached,
            Err(denial) => return self.refuse(protocol, denial, Some(&to)).await,
        };
        if self.client.write_all(&protocol.success()).await.is_err() {
            return;
        }
        tokio::select! {
            () = self.revoked(&admission) => {}
            ended = pump(&self.client, &upstream) => if let Err(failure) = ended {
                self.record_failure(&admission.way, failure);
            },
        }
    }

    /// A client sends the requests for all its servers on one connection, so each is judged anew.
    async fn forward(&self, mut request: Request) {
        loop {
            let to = match destination_of(&request) {
                Ok(to) => to,
                Err(denial) => return self.refuse(Protocol::Http, denial, None).await,
            };
            let (admission, hop) = match self.reach(&to, Self::hop).await {
                Ok(reached) => reached,
                Err(denial) => return self.refuse(Protocol::Http, denial, Some(&to)).await,
            };
            let is_ours = |next: &Request| destination_of(next).as_ref() == Ok(&to);
            let next = tokio::select! {
                () = self.revoked(&admission) => return,
                next = hop.serve(&self.client, request, self.door.relay.stopping(), is_ours) => next,
            };
            match next {
                Ok(Some(next)) => request = next,
                Ok(None) => return,
                Err(failure) if hop.has_answered() => {
                    return self.record_failure(&admission.way, failure);
                }
                Err(failure) if failure.cause == Cause::BadRequest => {
                    return self.refuse(Protocol::Http, Denial::Malformed, None).await;
                }
                Err(failure) => {
                    self.record_failure(&admission.way, failure);
                    return self
                        .refuse(Protocol::Http, Denial::Unreachable, Some(&to))
                        .await;
                }
            }
        }
    }

    async fn refuse(&self, protocol: Protocol, denial: Denial, to: Option<&Endpoint>) {
        self.door.report_refusal(denial, self.peer, to);
        let say = async {
            let sent = self.client.write_all(&protocol.refusal(denial)).await;
            if sent.is_ok() {
                self.client.close().await;
            }
        };
        let _ = Box::pin(timeout(REQUEST_TIME, say)).await;
    }
}

fn destination_of(request: &Request) -> Result<Endpoint, Denial> {
    let authority = request.authority.as_deref().ok_or(Denial::Malformed)?;
    opening::endpoint(authority, Some(80))
}

//! One client, from its first byte to its last.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use byway_api::relay::Cause;
use tokio::{sync::Semaphore, time::timeout};

use super::{
    Door,
    answer::{Denial, Dialect, SOCKS_WELCOME},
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
    pub turns: Arc<Semaphore>,
}

impl Session {
    pub async fn serve(self) {
        match timeout(REQUEST_TIME, Box::pin(self.hear())).await {
            Ok(Ok(Command::Tunnel(dialect, Ok(to)))) => self.tunnel(dialect, to).await,
            Ok(Ok(Command::Tunnel(dialect, Err(denial)))) => {
                self.refuse(dialect, denial, None).await
            }
            Ok(Ok(Command::Forward(request))) => Box::pin(self.forward(*request)).await,
            Ok(Err(_)) => {}
            Err(_) => self.door.note(Denial::TooSlow, self.peer, None),
        }
    }

    async fn hear(&self) -> Result<Command, Fault> {
        // A connection that is opened ahead of its use takes no turn.
        let _ = self.client.tcp().peek(&mut [0]).await;
        let _turn = self.turns.acquire().await;
        let (dialect, read) = match self.client.read(opening::parse).await {
            Ok(Some(command)) => return Ok(command),
            Ok(None) => {
                self.client.write_all(&SOCKS_WELCOME).await?;
                (Dialect::Socks, self.client.read(socks_request).await)
            }
            Err(fault) => (Dialect::Http, Err(fault)),
        };
        match read {
            Err(Fault::Garbled(..)) => Ok(Command::Tunnel(dialect, Err(Denial::Malformed))),
            to => Ok(Command::Tunnel(dialect, to?)),
        }
    }

    async fn tunnel(&self, dialect: Dialect, to: Endpoint) {
        let (pass, upstream) = match Box::pin(self.reach(&to, Self::stream)).await {
            Ok(reached) => reached,
            Err(denial) => return self.refuse(dialect, denial, Some(&to)).await,
        };
        if self.client.write_all(&dialect.success()).await.is_err() {
            return;
        }
        tokio::select! {
            () = self.revoked(&pass) => {}
            ended = pump(&self.client, &upstream) => if let Err(failure) = ended {
                self.blame(&pass.way, failure);
            },
        }
    }

    /// A client sends the requests for all its servers on one connection, so each is judged anew.
    async fn forward(&self, mut request: Request) {
        loop {
            let to = match destination_of(&request) {
                Ok(to) => to,
                Err(denial) => return self.refuse(Dialect::Http, denial, None).await,
            };
            let (pass, hop) = match self.reach(&to, Self::hop).await {
                Ok(reached) => reached,
                Err(denial) => return self.refuse(Dialect::Http, denial, Some(&to)).await,
            };
            let is_ours = |next: &Request| destination_of(next).as_ref() == Ok(&to);
            let next = tokio::select! {
                () = self.revoked(&pass) => return,
                next = hop.serve(&self.client, request, self.door.relay.stopping(), is_ours) => next,
            };
            match next {
                Ok(Some(next)) => request = next,
                Ok(None) => return,
                Err(failure) if hop.has_answered() => return self.blame(&pass.way, failure),
                Err(failure) if failure.cause == Cause::BadRequest => {
                    return self.refuse(Dialect::Http, Denial::Malformed, None).await;
                }
                Err(failure) => {
                    self.blame(&pass.way, failure);
                    return self
                        .refuse(Dialect::Http, Denial::Unreachable, Some(&to))
                        .await;
                }
            }
        }
    }

    async fn refuse(&self, dialect: Dialect, denial: Denial, to: Option<&Endpoint>) {
        self.door.note(denial, self.peer, to);
        let say = async {
            let sent = self.client.write_all(&dialect.refusal(denial)).await;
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

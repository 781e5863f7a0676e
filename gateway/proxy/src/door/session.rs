//! One client, from its first byte to its last.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use byway_api::relay::{Cause, Failure};
use tokio::{sync::Semaphore, time::timeout};

use super::{
    Door,
    answer::{Denial, Dialect, SOCKS_NO_METHOD, SOCKS_WELCOME},
    opening::{self, Opening},
    tally,
};
use crate::{Endpoint, Fault, Hop, Next, Request, Stream, pump};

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

enum Wish {
    Tunnel(Dialect, Result<Endpoint, Denial>),
    Http(Box<Request>),
}

impl Session {
    pub async fn serve(self) {
        match timeout(REQUEST_TIME, Box::pin(self.hear())).await {
            Ok(Ok(Wish::Tunnel(dialect, Ok(to)))) => self.tunnel(dialect, to).await,
            Ok(Ok(Wish::Tunnel(dialect, Err(denial)))) => self.refuse(dialect, denial, None).await,
            Ok(Ok(Wish::Http(request))) => Box::pin(self.forward(*request)).await,
            Ok(Err(_)) => {}
            Err(_) => self.door.note(tally::TOO_SLOW, self.peer, None),
        }
    }

    async fn hear(&self) -> Result<Wish, Fault> {
        // A connection that is opened ahead of its use takes no turn.
        let _ = self.client.tcp().peek(&mut [0]).await;
        let _turn = self.turns.acquire().await;
        let malformed = |dialect, fault| match fault {
            Fault::Garbled(..) => Ok(Wish::Tunnel(dialect, Err(Denial::Malformed))),
            fault => Err(fault),
        };
        match self.client.read(Opening::parse).await {
            Ok(Opening::Connect(to)) => Ok(Wish::Tunnel(Dialect::Http, to)),
            Ok(Opening::Http(request)) => Ok(Wish::Http(request)),
            Ok(Opening::Socks {
                needs_password: true,
            }) => {
                self.door.note(tally::PASSWORD, self.peer, None);
                self.client.write_all(&SOCKS_NO_METHOD).await?;
                self.client.close().await;
                Err(Fault::Ended(self.client.end))
            }
            Ok(Opening::Socks { .. }) => {
                self.client.write_all(&SOCKS_WELCOME).await?;
                match self.client.read(opening::socks_request).await {
                    Ok(to) => Ok(Wish::Tunnel(Dialect::Socks, to)),
                    Err(fault) => malformed(Dialect::Socks, fault),
                }
            }
            Err(fault) => malformed(Dialect::Http, fault),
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
            let (pass, mut hop) = match self.reach(&to, Self::hop).await {
                Ok(reached) => reached,
                Err(denial) => return self.refuse(Dialect::Http, denial, Some(&to)).await,
            };
            let next = tokio::select! {
                () = self.revoked(&pass) => return,
                next = self.converse(&mut hop, &to, request) => next,
            };
            match next {
                Ok(Some(next)) => {
                    hop.take_leave().await;
                    request = next;
                }
                Ok(None) => return,
                Err(failure) if failure.cause == Cause::BadRequest && !hop.has_answered() => {
                    return self.refuse(Dialect::Http, Denial::Malformed, None).await;
                }
                Err(failure) => {
                    self.blame(&pass.way, failure);
                    if !hop.has_answered() {
                        self.refuse(Dialect::Http, Denial::Unreachable, Some(&to))
                            .await;
                    }
                    return;
                }
            }
        }
    }

    /// Returns the first request that is for another server.
    async fn converse(
        &self,
        hop: &mut Hop,
        to: &Endpoint,
        mut request: Request,
    ) -> Result<Option<Request>, Failure> {
        while hop.exchange(&self.client, request).await? == Next::Request {
            match hop
                .next_request(&self.client, self.door.relay.stopping())
                .await?
            {
                Some(next) if destination_of(&next).as_ref() == Ok(to) => request = next,
                other => return Ok(other),
            }
        }
        Ok(None)
    }

    async fn refuse(&self, dialect: Dialect, denial: Denial, to: Option<&Endpoint>) {
        self.door.note(denial.reason(), self.peer, to);
        let say = async {
            if self
                .client
                .write_all(&dialect.refusal(denial))
                .await
                .is_ok()
            {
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

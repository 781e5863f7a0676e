//! Forwarding plain HTTP, one exchange at a time, for proxies that allow CONNECT only to 443.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use byway_api::relay::{Cause, Failure};
use byway_config::Scheme;
use tokio::time::timeout;

use crate::{
    Credentials, End, Endpoint, Fault, Stream,
    http::{Form, Framing, Request, Response, body},
    pump::{ALL, copy, copy_remainder, pump},
    stream::LONGEST_MESSAGE,
    upstream::Upstream,
};

/// From a head's first byte to its last.
const HEAD_TIME: Duration = Duration::from_secs(30);

/// A connection on which requests go to one endpoint, whatever they say themselves.
pub struct Hop {
    stream: Stream,
    to: Endpoint,
    /// `None` if the stream leads to the server itself.
    proxy: Option<Arc<Upstream>>,
    has_answered: AtomicBool,
}

enum Ending {
    Reusable,
    Close,
    /// Only the FIN said that the body was whole.
    Drained,
    Upgraded,
    Refused(Failure),
}

impl Hop {
    pub fn to_server(stream: Stream, to: Endpoint) -> Self {
        stream.keep_alive();
        Self {
            stream,
            to,
            proxy: None,
            has_answered: false.into(),
        }
    }

    pub async fn through(proxy: Arc<Upstream>, to: Endpoint) -> Result<Self, Failure> {
        if proxy.proxy.scheme == Scheme::Socks5 {
            return Ok(Self::to_server(Box::pin(proxy.open(&to)).await?, to));
        }
        let dialled = Box::pin(proxy.dial()).await;
        let stream = dialled.inspect_err(|failure| proxy.observe(Some(failure)))?;
        Ok(Self {
            proxy: Some(proxy),
            ..Self::to_server(stream, to)
        })
    }

    /// Whether the client has been sent any of the final response in the last exchange.
    pub fn has_answered(&self) -> bool {
        self.has_answered.load(Ordering::Relaxed)
    }

    /// Forwards `request` and those that follow it, and returns the first that `is_ours` declines.
    /// `None` once either end has closed, or `stop` is ready between two exchanges.
    pub async fn serve(
        &self,
        client: &Stream,
        mut request: Request,
        stop: impl Future<Output = ()>,
        is_ours: impl Fn(&Request) -> bool,
    ) -> Result<Option<Request>, Failure> {
        let (mut stop, mut is_first) = (pin!(stop), true);
        while self.exchange(client, request, is_first).await? {
            is_first = false;
            self.has_answered.store(false, Ordering::Relaxed);
            let next = tokio::select! {
                biased;
                _ = self.stream.has_data() => Err(Fault::Ended(End::Upstream)),
                next = client.has_data() => next,
                () = &mut stop => Err(Fault::Ended(End::Upstream)),
            };
            if let Err(fault) = next {
                if let Fault::Ended(_) = fault {
                    self.close(client).await;
                }
                break;
            }
            match read_request(client).await? {
                Some(next) if is_ours(&next) => request = next,
                Some(next) => {
                    self.shut_down().await;
                    return Ok(Some(next));
                }
                None => break,
            }
        }
        Ok(None)
    }

    /// Returns whether both connections can take another request. An upgrade lasts to their end.
    async fn exchange(
        &self,
        client: &Stream,
        request: Request,
        is_first: bool,
    ) -> Result<bool, Failure> {
        let ending = Box::pin(self.round_trip(client, request)).await;
        let has_answered = self.has_answered();
        match ending {
            Ok(Ending::Reusable) => return Ok(true),
            Ok(Ending::Close | Ending::Drained) => self.close(client).await,
            Ok(Ending::Upgraded) => pump(client, &self.stream).await?,
            Ok(Ending::Refused(failure)) => return Err(failure),
            // The framing shows that the body is short. Or it closed an idle connection just as the
            // request left, and clients know to try again.
            Err(Fault::Ended(End::Upstream)) if has_answered || !is_first => {
                self.close(client).await
            }
            Err(fault @ Fault::Broken(End::Upstream, _)) if !has_answered => {
                // A proxy would have answered 502 for a server's reset.
                let of_server = fault.failure().filter(|_| self.proxy.is_none());
                return Err(of_server.unwrap_or_else(|| fault.in_handshake()));
            }
            Err(fault) => {
                if let Fault::Broken(End::Upstream, _) = fault {
                    Box::pin(copy_remainder(&self.stream, client, false)).await;
                }
                fault.failure().map_or(Ok(()), Err)?;
            }
        }
        Ok(false)
    }

    /// The two directions run side by side: `Expect` and early answers depend on it.
    async fn round_trip(&self, client: &Stream, request: Request) -> Result<Ending, Fault> {
        let credentials = self.proxy.as_ref().map(|proxy| proxy.credentials());
        let form = match &credentials {
            Some(credentials) => Form::ForProxy(credentials.as_deref()),
            None => Form::ForServer,
        };
        let mut sending = pin!(async {
            let head = request.head_for(&self.to, form);
            self.stream.write_all(&head).await?;
            drop(head);
            body::forward(client, &self.stream, request.framing).await
        });
        let mut answering = pin!(self.forward_response(client, &request, form));
        let mut sent = None;
        let ending = loop {
            tokio::select! {
                biased;
                outcome = &mut sending, if sent.is_none() => match outcome {
                    // An answer may have come before the reset.
                    Ok(()) | Err(Fault::Broken(End::Upstream, _)) => sent = Some(outcome),
                    Err(fault) => return Err(fault),
                },
                ending = &mut answering => break ending,
                fault = client.broken() => return Err(fault),
            }
        };
        match (ending, sent) {
            // The write took the reset, so the read saw what looks like a FIN.
            (Err(Fault::Ended(End::Upstream)), Some(Err(fault))) => Err(fault),
            (Ok(Ending::Drained), Some(Err(fault))) if fault.failure().is_some() => Err(fault),
            (Ok(Ending::Reusable), Some(Err(_))) => Ok(Ending::Close),
            (Ok(ending @ (Ending::Reusable | Ending::Upgraded)), None) => tokio::select! {
                sent = sending => Ok(sent.map_or(Ending::Close, |()| ending)),
                _ = self.stream.has_data(), if matches!(ending, Ending::Reusable) => Ok(Ending::Close),
            },
            (ending, _) => ending,
        }
    }

    async fn forward_response(
        &self,
        client: &Stream,
        request: &Request,
        form: Form<'_>,
    ) -> Result<Ending, Fault> {
        let malformed = |what| Fault::Malformed(End::Upstream, what);
        let response = loop {
            let response = self.stream.read(Response::parse).await?;
            if response.status >= 200 || response.status == 101 {
                break response;
            }
            client.write_all(&response.head).await?;
        };
        if let (Some(proxy), Form::ForProxy(credentials)) = (&self.proxy, form) {
            // The pod asked no proxy, and an error page can quote our credentials.
            let refusal = match credentials {
                _ if response.is_refusal() => Some(response.refusal(credentials.is_some())),
                Some(credentials) => self.withhold(credentials, request, &response).await?,
                None => None,
            };
            proxy.observe(refusal.as_ref());
            if let Some(refusal) = refusal {
                return Ok(Ending::Refused(refusal));
            }
        }
        let framing = match response.status {
            101 if !request.wants_upgrade => {
                return Err(malformed("an upgrade that nobody asked for"));
            }
            101 | 204 | 304 => Framing::Length(0),
            _ if request.method == "HEAD" => Framing::Length(0),
            _ => response.framing.map_err(malformed)?,
        };
        self.has_answered.store(true, Ordering::Relaxed);
        client.write_all(&response.head).await?;
        if framing == Framing::Unstated {
            copy(&self.stream, client, ALL).await?;
            return Ok(Ending::Drained);
        }
        body::forward(&self.stream, client, framing).await?;
        Ok(match response.status {
            101 => Ending::Upgraded,
            _ if response.is_last || request.is_last => Ending::Close,
            _ => Ending::Reusable,
        })
    }

    /// A proxy's error page may lack the headers that mark it, so it is read before the pod is sent any.
    async fn withhold(
        &self,
        credentials: &Credentials,
        request: &Request,
        response: &Response,
    ) -> Result<Option<Failure>, Fault> {
        let length = match response.framing {
            Ok(Framing::Length(length @ 1..))
                if response.status >= 400 && request.method != "HEAD" =>
            {
                length
            }
            _ => return Ok(None),
        };
        if length > LONGEST_MESSAGE as u64 {
            let message = format!(
                "the proxy or the server answered {}: the page is withheld, since at over 64 KiB it cannot be searched for the exit's credentials",
                response.status
            );
            return Ok(Some(Failure::new(Cause::ProxyError, message)));
        }
        let search = |bytes: &[u8]| {
            Ok(bytes
                .get(..length as usize)
                .map(|page| (credentials.are_quoted_in(page), 0)))
        };
        let quotes_them = self.stream.read(search).await?;
        Ok(quotes_them.then(|| response.refusal(true)))
    }

    /// Between exchanges, so that dropping it sends no reset.
    async fn shut_down(&self) {
        if self.stream.finish_writing().await.is_ok() {
            self.stream.allow_orderly_close();
        }
    }

    async fn close(&self, client: &Stream) {
        self.shut_down().await;
        client.close().await;
    }
}

/// `None` if the client leaves first.
pub async fn read_request(client: &Stream) -> Result<Option<Request>, Failure> {
    let read = timeout(HEAD_TIME, client.read(Request::parse)).await;
    match read.unwrap_or(Err(Fault::Malformed(
        End::Client,
        "no whole request in 30 s",
    ))) {
        Ok(request) => Ok(Some(request)),
        Err(fault) => fault.failure().map_or(Ok(None), Err),
    }
}

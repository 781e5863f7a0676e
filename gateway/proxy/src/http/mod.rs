//! Forwarding plain HTTP, one exchange at a time, for proxies that allow CONNECT only to 443.

pub(super) mod body;
mod fields;
mod request;
mod response;

use std::{pin::pin, sync::Arc, time::Duration};

use byway_api::relay::{Cause, Failure};
use tokio::time::timeout;

use self::fields::Framing;
pub use self::request::Request;
pub(super) use self::{request::Form, response::Response};
use crate::{
    End, Endpoint, Fault, Stream,
    credentials::Credentials,
    pump::{ALL, carry, pass_last_words, pump},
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
    is_used: bool,
    has_answered: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// Both connections can take another request.
    Request,
    /// All has been said and closed: drop both.
    Nothing,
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
            is_used: false,
            has_answered: false,
        }
    }

    pub(super) fn to_proxy(stream: Stream, to: Endpoint, proxy: Arc<Upstream>) -> Self {
        Self {
            proxy: Some(proxy),
            ..Self::to_server(stream, to)
        }
    }

    /// Whether the client has been sent any of the final response in the last exchange.
    pub fn has_answered(&self) -> bool {
        self.has_answered
    }

    /// Waits between exchanges. `None` once either end has closed, or `stop` is ready: the
    /// other is then closed in the same way.
    pub async fn next_request(
        &mut self,
        client: &Stream,
        stop: impl Future<Output = ()>,
    ) -> Result<Option<Request>, Failure> {
        self.has_answered = false;
        let spoken = tokio::select! {
            biased;
            _ = self.stream.speaks() => Err(Fault::Ended(End::Upstream)),
            spoken = client.speaks() => spoken,
            () = stop => Err(Fault::Ended(End::Upstream)),
        };
        match spoken {
            Ok(()) => read_request(client).await,
            Err(Fault::Ended(_)) => {
                self.close(client).await;
                Ok(None)
            }
            Err(_) => Ok(None),
        }
    }

    /// Sends `request` and its body, and passes the response back. After an upgrade it carries
    /// the connection to its end.
    pub async fn exchange(&mut self, client: &Stream, request: Request) -> Result<Next, Failure> {
        let is_first = !std::mem::replace(&mut self.is_used, true);
        let mut has_answered = false;
        let ending = Box::pin(self.converse(client, request, &mut has_answered)).await;
        self.has_answered = has_answered;
        match ending {
            Ok(Ending::Reusable) => return Ok(Next::Request),
            Ok(Ending::Close | Ending::Drained) => self.close(client).await,
            Ok(Ending::Upgraded) => pump(client, &self.stream).await?,
            Ok(Ending::Refused(failure)) => return Err(failure),
            // It closed an idle connection just as the request left. Clients know to try again.
            Err(Fault::Ended(End::Upstream)) if !is_first && !has_answered => {
                self.close(client).await
            }
            // The client can tell from the framing that the body is short.
            Err(Fault::Ended(End::Upstream)) if has_answered => self.close(client).await,
            Err(fault @ Fault::Broken(End::Upstream, _)) if !has_answered => {
                // A proxy would have answered 502 for a server's reset.
                let of_server = fault.failure().filter(|_| self.proxy.is_none());
                return Err(of_server.unwrap_or_else(|| fault.in_handshake()));
            }
            Err(fault) => {
                if let Fault::Broken(End::Upstream, _) = fault {
                    Box::pin(pass_last_words(&self.stream, client, false)).await;
                }
                fault.failure().map_or(Ok(()), Err)?;
            }
        }
        Ok(Next::Nothing)
    }

    /// The two directions run side by side: `Expect` and early answers depend on it.
    async fn converse(
        &self,
        client: &Stream,
        request: Request,
        has_answered: &mut bool,
    ) -> Result<Ending, Fault> {
        let credentials = self.proxy.as_ref().map(|proxy| proxy.credentials());
        let form = match &credentials {
            Some(credentials) => Form::ForProxy(credentials.as_deref()),
            None => Form::ForServer,
        };
        let mut sending = pin!(async {
            self.stream
                .write_all(&request.head_for(&self.to, form))
                .await?;
            body::pass(client, &self.stream, request.framing).await
        });
        let mut answering = pin!(self.pass_response(client, &request, form, has_answered));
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
                _ = self.stream.speaks(), if matches!(ending, Ending::Reusable) => Ok(Ending::Close),
            },
            (ending, _) => ending,
        }
    }

    async fn pass_response(
        &self,
        client: &Stream,
        request: &Request,
        form: Form<'_>,
        has_answered: &mut bool,
    ) -> Result<Ending, Fault> {
        let garbled = |what| Fault::Garbled(End::Upstream, what);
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
            proxy.note(refusal.as_ref());
            if let Some(refusal) = refusal {
                return Ok(Ending::Refused(refusal));
            }
        }
        let framing = match response.status {
            101 if !request.wants_upgrade => {
                return Err(garbled("an upgrade that nobody asked for"));
            }
            101 | 204 | 304 => Framing::Length(0),
            _ if request.method == "HEAD" => Framing::Length(0),
            _ => response.framing.map_err(garbled)?,
        };
        *has_answered = true;
        client.write_all(&response.head).await?;
        if framing == Framing::Unstated {
            carry(&self.stream, client, ALL).await?;
            return Ok(Ending::Drained);
        }
        body::pass(&self.stream, client, framing).await?;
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
    pub async fn take_leave(&self) {
        if self.stream.finish_writing().await.is_ok() {
            self.stream.allow_orderly_close();
        }
    }

    async fn close(&self, client: &Stream) {
        self.take_leave().await;
        client.close().await;
    }
}

/// `None` if the client leaves first.
pub async fn read_request(client: &Stream) -> Result<Option<Request>, Failure> {
    let read = timeout(HEAD_TIME, client.read(Request::parse)).await;
    match read.unwrap_or(Err(Fault::Garbled(End::Client, "no whole request in 30 s"))) {
        Ok(request) => Ok(Some(request)),
        Err(fault) => fault.failure().map_or(Ok(None), Err),
    }
}

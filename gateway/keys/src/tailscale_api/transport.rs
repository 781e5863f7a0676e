//! One HTTP exchange, directly or through a proxy.

use anyhow::{Result, anyhow};
use byway_api::text::first_cause;
use byway_io::tls;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Request, Response, Uri, body::Bytes};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::{
        legacy::{
            Client,
            connect::{
                Connect, HttpConnector,
                proxy::{SocksV5, Tunnel},
            },
        },
        proxy::matcher::{Intercept, Matcher},
    },
    rt::TokioExecutor,
};
use rustls::ClientConfig;

const MAX_ANSWER_BYTES: usize = 1 << 20;

pub struct Transport {
    tls: ClientConfig,
    proxy: Option<Intercept>,
}

impl Transport {
    pub fn new(server: &Uri, proxy: Option<Uri>) -> Result<Self> {
        let tls = tls::public_client_config()?;
        // The matcher only takes the credentials out of the URL, which is never quoted.
        let split = |url: Uri| {
            let matcher = Matcher::builder().all(url.to_string()).build();
            let proxy = matcher.intercept(server);
            proxy.ok_or_else(|| anyhow!("HTTPS_PROXY is not an http, https or socks5 URL"))
        };
        let proxy = proxy.map(split).transpose()?;
        Ok(Self { tls, proxy })
    }

    /// On a connection of its own, so that nothing is ever sent twice. The error is its first cause.
    pub async fn exchange(&self, request: Request<Full<Bytes>>) -> Result<Response<Bytes>, String> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        let Some(proxy) = &self.proxy else {
            return send(self.secure(tcp), request).await;
        };
        let url = proxy.uri().clone();
        let outcome = if matches!(url.scheme_str(), Some("socks5" | "socks5h")) {
            let mut socks = SocksV5::new(url, tcp);
            if let Some((user, password)) = proxy.raw_auth() {
                socks = socks.with_auth(user.to_owned(), password.to_owned());
            }
            send(self.secure(socks), request).await
        } else {
            let mut tunnel = Tunnel::new(url, self.secure(tcp));
            if let Some(credentials) = proxy.basic_auth() {
                tunnel = tunnel.with_auth(credentials.clone());
            }
            send(self.secure(tunnel), request).await
        };
        outcome.map_err(|cause| format!("{cause}, through the proxy"))
    }

    fn secure<C>(&self, connector: C) -> HttpsConnector<C> {
        HttpsConnectorBuilder::new()
            .with_tls_config(self.tls.clone())
            .https_or_http()
            .enable_http1()
            .wrap_connector(connector)
    }
}

async fn send(
    connector: impl Connect + Clone + Send + Sync + 'static,
    request: Request<Full<Bytes>>,
) -> Result<Response<Bytes>, String> {
    let client = Client::builder(TokioExecutor::new()).build(connector);
    let answer = client.request(request).await;
    let (head, body) = answer.map_err(|error| first_cause(&error))?.into_parts();
    let body = Limited::new(body, MAX_ANSWER_BYTES).collect().await;
    let body = body.map_err(|error| first_cause(&*error))?;
    Ok(Response::from_parts(head, body.to_bytes()))
}

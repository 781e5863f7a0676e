//! Asking a tailscaled for its status, over its Unix socket.

use std::{net::IpAddr, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use byway_core::exits::TailscaleStatus;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{Request, body::Bytes, client::conn::http1, header::HOST};
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use serde::Deserialize;
use tokio::net::UnixStream;

/// Without peers, the answer is a few kilobytes in a tailnet of any size.
const STATUS: &str = "/localapi/v0/status?peers=false";
const LONGEST_ANSWER: usize = 4 << 20;

/// The login URL is in the answer too, and is never read.
#[derive(Deserialize)]
struct Answer {
    #[serde(rename = "BackendState")]
    state: String,
    #[serde(rename = "TUN", default)]
    has_device: bool,
    #[serde(rename = "TailscaleIPs")]
    addresses: Option<Vec<IpAddr>>,
    #[serde(rename = "Self")]
    node: Option<OwnNode>,
}

#[derive(Deserialize)]
struct OwnNode {
    #[serde(rename = "KeyExpiry")]
    key_expiry: Option<Timestamp>,
}

pub async fn status(socket: &Path) -> Result<TailscaleStatus> {
    let stream = TokioIo::new(UnixStream::connect(socket).await?);
    let (mut sender, connection) = http1::handshake(stream).await?;
    let exchange = async move {
        let request = Request::get(STATUS).header(HOST, "local-tailscaled.sock");
        let response = sender.send_request(request.body(Empty::<Bytes>::new())?);
        let (head, body) = response.await?.into_parts();
        ensure!(head.status.is_success(), "it answered {}", head.status);
        let body = Limited::new(body, LONGEST_ANSWER).collect().await;
        Ok(body.map_err(|error| anyhow!(error))?.to_bytes())
    };
    // The connection ends when the exchange drops its sender, and any error of it reaches the exchange.
    let (body, _) = tokio::join!(exchange, connection);
    parse(&body?)
}

fn parse(body: &[u8]) -> Result<TailscaleStatus> {
    // serde's own message could quote the answer.
    let answer: Answer = (serde_json::from_slice(body).ok()).context("its answer is no status")?;
    let expiry = answer.node.and_then(|node| node.key_expiry);
    Ok(TailscaleStatus {
        state: answer.state,
        has_device: answer.has_device,
        addresses: answer.addresses.unwrap_or_default(),
        // Go's zero time, in the year 1, means never.
        key_expires_at: expiry.map(Timestamp::as_second).filter(|at| *at > 0),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_zero_time_is_no_expiry() {
        let expiry = |time: &str| {
            let body = format!(r#"{{"BackendState":"Running","Self":{{"KeyExpiry":"{time}"}}}}"#);
            parse(body.as_bytes()).expect("a status").key_expires_at
        };
        assert_eq!(expiry("0001-01-01T00:00:00Z"), None);
        assert_eq!(expiry("2001-09-09T02:46:40.5+01:00"), Some(1_000_000_000));
    }

    #[test]
    fn an_error_does_not_quote_the_answer() {
        let body = br#"{"BackendState":"NeedsLogin","TUN":"https://login.example/a/secret"}"#;
        let error = parse(body).expect_err("a wrong type");
        assert_eq!(format!("{error:#}"), "its answer is no status");
    }
}

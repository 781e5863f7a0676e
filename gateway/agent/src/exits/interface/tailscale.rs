//! Asking a tailscaled for its status, over its Unix socket.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    path::Path,
};

use anyhow::{Context, Result, anyhow, ensure};
use byway_config::matching::is_below;
use byway_core::exits::{TailscaleStatus, tailscale::split_dns::Domains};
use byway_ebpf::dns::PORT;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::{Request, StatusCode, body::Bytes, client::conn::http1, header::HOST};
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use serde::Deserialize;
use tokio::net::UnixStream;

/// Without peers, the answer is a few kilobytes in a tailnet of any size.
const STATUS: &str = "/localapi/v0/status?peers=false";
const DNS_CONFIG: &str = "/localapi/v0/dns-config";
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
    #[serde(rename = "MagicDNSSuffix", default)]
    own_domain: String,
    #[serde(rename = "Health")]
    warnings: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct OwnNode {
    #[serde(rename = "KeyExpiry")]
    key_expiry: Option<Timestamp>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DnsConfig {
    routes: Option<BTreeMap<String, Option<Vec<DnsServer>>>>,
    extra_records: Option<Vec<DnsRecord>>,
}

#[derive(Deserialize)]
struct DnsServer {
    /// An address, with or without a port, or a URL.
    #[serde(rename = "Addr", default)]
    address: String,
}

#[derive(Deserialize)]
struct DnsRecord {
    #[serde(rename = "Name")]
    name: String,
}

pub async fn status(socket: &Path) -> Result<TailscaleStatus> {
    let status = get(socket, STATUS).await?;
    let (mut status, own_domain) = parse(&status.context("it has no status")?)?;
    if let Some(config) = get(socket, DNS_CONFIG).await? {
        status.split_dns = split_dns(&config, &own_domain)?;
    }
    Ok(status)
}

/// `None` for what an older tailscaled does not offer, or one that has not logged in does not know.
async fn get(socket: &Path, path: &'static str) -> Result<Option<Bytes>> {
    let stream = TokioIo::new(UnixStream::connect(socket).await?);
    let (mut sender, connection) = http1::handshake(stream).await?;
    let exchange = async move {
        let request = Request::get(path).header(HOST, "local-tailscaled.sock");
        let response = sender.send_request(request.body(Empty::<Bytes>::new())?);
        let (head, body) = response.await?.into_parts();
        if matches!(
            head.status,
            StatusCode::NOT_FOUND | StatusCode::SERVICE_UNAVAILABLE
        ) {
            return Ok(None);
        }
        ensure!(head.status.is_success(), "it answered {}", head.status);
        let body = Limited::new(body, LONGEST_ANSWER).collect().await;
        Ok(Some(body.map_err(|error| anyhow!(error))?.to_bytes()))
    };
    // The connection ends when the exchange drops its sender, and any error of it reaches the exchange.
    let (body, _) = tokio::join!(exchange, connection);
    body
}

fn split_dns(body: &[u8], own_domain: &str) -> Result<Domains> {
    let config: DnsConfig =
        serde_json::from_slice(body).context("its DNS settings are unreadable")?;
    let plain = |name: &str| name.trim_end_matches('.').to_ascii_lowercase();
    let server = |it: &DnsServer| {
        let with_port = it.address.parse().ok();
        with_port.or_else(|| Some(SocketAddr::new(it.address.parse().ok()?, PORT)))
    };
    let mut domains = Domains::new();
    for (domain, servers) in config.routes.into_iter().flatten() {
        domains.insert(
            plain(&domain),
            servers.iter().flatten().filter_map(server).collect(),
        );
    }
    let records = config.extra_records.iter().flatten().map(|it| &*it.name);
    for name in records.chain([own_domain]).map(plain) {
        if domains.keys().any(|domain| is_below(&name, domain)) {
            domains.insert(name, Vec::new());
        }
    }
    Ok(domains)
}

/// Also gives the domain of the tailnet's machines.
fn parse(body: &[u8]) -> Result<(TailscaleStatus, String)> {
    // serde's own message could quote the answer.
    let answer: Answer = (serde_json::from_slice(body).ok()).context("its answer is no status")?;
    let expiry = answer.node.and_then(|node| node.key_expiry);
    // With a stored identity that the server refuses, it stays in its first state.
    let is_refused = answer.state == "NoState"
        && answer
            .warnings
            .iter()
            .flatten()
            .any(|it| it.starts_with("You are logged out. The last login error"));
    let status = TailscaleStatus {
        state: if is_refused {
            "NeedsLogin".into()
        } else {
            answer.state
        },
        has_device: answer.has_device,
        addresses: answer.addresses.unwrap_or_default(),
        // Go's zero time, in the year 1, means never.
        key_expires_at: expiry.map(Timestamp::as_second).filter(|at| *at > 0),
        split_dns: Domains::new(),
    };
    Ok((status, answer.own_domain))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_zero_time_is_no_expiry() {
        let expiry = |time: &str| {
            let body = format!(r#"{{"BackendState":"Running","Self":{{"KeyExpiry":"{time}"}}}}"#);
            parse(body.as_bytes()).expect("a status").0.key_expires_at
        };
        assert_eq!(expiry("0001-01-01T00:00:00Z"), None);
        assert_eq!(expiry("2001-09-09T02:46:40.5+01:00"), Some(1_000_000_000));
    }

    #[test]
    fn what_magic_dns_answers_itself_is_left_to_it() {
        let body = br#"{
            "Routes": {
                "Corp.example.": [{"Addr": "10.0.0.53"}, {"Addr": "[fd00::53]:5353"}],
                "app.example": [{"Addr": "https://dns.example/query"}],
                "none.example": null
            },
            "ExtraRecords": [{"Name": "wiki.corp.example."}, {"Name": "elsewhere.example"}]
        }"#;
        let servers = ["10.0.0.53:53", "[fd00::53]:5353"].map(|it| it.parse().unwrap());
        let own = [
            "app.example",
            "none.example",
            "wiki.corp.example",
            "net.corp.example",
        ];
        let mut expected = Domains::from(own.map(|it| (it.to_owned(), Vec::new())));
        expected.insert("corp.example".into(), servers.into());
        assert_eq!(split_dns(body, "net.corp.example").unwrap(), expected);
    }

    #[test]
    fn an_error_does_not_quote_the_answer() {
        let body = br#"{"BackendState":"NeedsLogin","TUN":"https://login.example/a/secret"}"#;
        let error = parse(body).expect_err("a wrong type");
        assert_eq!(format!("{error:#}"), "its answer is no status");
    }
}

//! The client's side of HTTP CONNECT.

use byway_api::relay::Failure;

use crate::{Endpoint, Fault, Stream, credentials::Credentials, http::Response};

const USER_AGENT: &str = concat!("User-Agent: byway/", env!("CARGO_PKG_VERSION"));

pub(super) async fn connect(
    proxy: &Stream,
    to: &Endpoint,
    credentials: Option<&Credentials>,
) -> Result<(), Failure> {
    let sent = proxy.write_all(request(to, credentials).as_bytes()).await;
    sent.map_err(Fault::in_handshake)?;
    loop {
        let response = proxy.read(Response::parse).await;
        let response = response.map_err(Fault::in_handshake)?;
        match response.status {
            100..200 => {}
            // It has no body, whatever its head says.
            200..300 => return Ok(()),
            _ => return Err(response.refusal(credentials.is_some())),
        }
    }
}

pub(super) fn request(to: &Endpoint, credentials: Option<&Credentials>) -> String {
    let authorization = credentials.map_or_else(String::new, Credentials::header_line);
    format!("CONNECT {to} HTTP/1.1\r\nHost: {to}\r\n{USER_AGENT}\r\n{authorization}\r\n")
}

/// A request that the proxy must answer itself, with no lookup and no connection.
pub(super) fn health_check() -> String {
    format!(
        "OPTIONS * HTTP/1.1\r\nHost: byway.invalid\r\nMax-Forwards: 0\r\n{USER_AGENT}\r\nConnection: close\r\n\r\n"
    )
}

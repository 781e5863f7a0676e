//! Why a proxied connection failed.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Few and fixed, since each is a label in the metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cause {
    #[serde(rename = "proxy_407")]
    Proxy407,
    #[serde(rename = "proxy_403")]
    Proxy403,
    ProxyUnreachable,
    ProxyStalled,
    ProxyTls,
    ServerUnreachable,
    ServerReset,
    BadRequest,
    NoSlot,
    NoSecret,
    /// Also any cause that only a later version knows.
    #[serde(other)]
    ProxyError,
}

impl Cause {
    pub fn name(self) -> &'static str {
        match self {
            Self::Proxy407 => "proxy_407",
            Self::Proxy403 => "proxy_403",
            Self::ProxyUnreachable => "proxy_unreachable",
            Self::ProxyStalled => "proxy_stalled",
            Self::ProxyTls => "proxy_tls",
            Self::ProxyError => "proxy_error",
            Self::ServerUnreachable => "server_unreachable",
            Self::ServerReset => "server_reset",
            Self::BadRequest => "bad_request",
            Self::NoSlot => "no_slot",
            Self::NoSecret => "no_secret",
        }
    }
}

/// It is stored and shown, so it quotes nothing that the proxy sent: that could be our credentials.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub cause: Cause,
    pub message: String,
}

impl Failure {
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self {
            cause,
            message: message.into(),
        }
    }

    /// The message without its details and advice.
    pub fn headline(&self) -> &str {
        let mut parts = self.message.split([':', ';']);
        parts.next().unwrap_or_default()
    }

    pub fn unreachable(why: impl fmt::Display) -> Self {
        let message = format!("the proxy is unreachable: {why}");
        Self::new(Cause::ProxyUnreachable, message)
    }

    pub fn stalled() -> Self {
        let message = "the proxy took the connection, and does not answer";
        Self::new(Cause::ProxyStalled, message)
    }

    pub fn silent_server() -> Self {
        let message = "the server does not answer the proxy, which itself is alive";
        Self::new(Cause::ServerUnreachable, message)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

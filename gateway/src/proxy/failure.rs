//! Why a relayed connection failed, and whose doing it was.

use std::{fmt, io};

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

    pub(super) fn unreachable(why: impl fmt::Display) -> Self {
        let message = format!("the proxy is unreachable: {why}");
        Self::new(Cause::ProxyUnreachable, message)
    }

    pub(super) fn stalled() -> Self {
        let message = "the proxy took the connection, and does not answer";
        Self::new(Cause::ProxyStalled, message)
    }

    pub(super) fn silent_server() -> Self {
        let message = "the server does not answer the proxy, which itself is alive";
        Self::new(Cause::ServerUnreachable, message)
    }

    fn of_tls(error: &rustls::Error) -> Self {
        let fix = match error {
            rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer) => {
                "; give its CA as ca.crt in `tls`"
            }
            rustls::Error::AlertReceived(_) => {
                "; if it wants a client certificate, check tls.crt and tls.key in `tls`"
            }
            rustls::Error::InvalidMessage(_) => "; if it speaks no TLS, write http:// in `proxy`",
            _ => "",
        };
        let message = format!("TLS with the proxy failed: {error}{fix}");
        Self::new(Cause::ProxyTls, message)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Client,
    Upstream,
}

/// What went wrong on one stream.
#[derive(Debug)]
pub enum Fault {
    Broken(End, io::Error),
    /// A FIN where more was due.
    Ended(End),
    /// With words that complete "it sent".
    Garbled(End, &'static str),
}

impl Fault {
    /// `None` if it is the client that left, or if the other end had said all that it had to say.
    pub fn failure(&self) -> Option<Failure> {
        let (cause, message) = match self {
            Self::Broken(End::Client, _) | Self::Ended(End::Client) => return None,
            Self::Garbled(End::Client, what) => (Cause::BadRequest, format!("the pod sent {what}")),
            Self::Garbled(_, what) => (Cause::ProxyError, format!("the proxy sent {what}")),
            Self::Ended(_) => (
                Cause::ProxyError,
                "the proxy hung up before it had answered".to_owned(),
            ),
            Self::Broken(_, error) => {
                if let Some(error) = error.get_ref().and_then(|it| it.downcast_ref()) {
                    return Some(Failure::of_tls(error));
                }
                match error.kind() {
                    // Linux's word for a reset that follows a FIN.
                    io::ErrorKind::BrokenPipe => return None,
                    io::ErrorKind::ConnectionReset => (
                        Cause::ServerReset,
                        "the server reset the connection".to_owned(),
                    ),
                    kind => return Some(Failure::unreachable(kind)),
                }
            }
        };
        Some(Failure { cause, message })
    }

    /// Before the proxy has answered there is no server to blame.
    pub(super) fn in_handshake(self) -> Failure {
        let failure = self.failure().filter(|it| it.cause != Cause::ServerReset);
        failure.unwrap_or_else(|| {
            let message = "the proxy reset the connection before it had answered";
            Failure::new(Cause::ProxyError, message)
        })
    }
}

//! What went wrong on a stream, and whose doing it was.

use std::io;

use byway_api::relay::{Cause, Failure};

fn of_tls(error: &rustls::Error) -> Failure {
    let fix = match error {
        rustls::Error::InvalidCertificate(rustls::CertificateError::UnknownIssuer) => {
            Some("give its CA as ca.crt in `tls`")
        }
        rustls::Error::AlertReceived(_) => {
            Some("if it wants a client certificate, check tls.crt and tls.key in `tls`")
        }
        rustls::Error::InvalidMessage(_) => Some("if it speaks no TLS, write http:// in `proxy`"),
        _ => None,
    };
    let message = format!("TLS with the proxy failed: {error}");
    Failure::new(Cause::ProxyTls, message).with_fix(fix)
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
    Malformed(End, &'static str),
    /// Its message does not fit the pod's share of the relay's memory.
    NoRoom,
}

impl Fault {
    /// `None` if it is the client that left, or if the other end had said all that it had to say.
    pub(crate) fn failure(&self) -> Option<Failure> {
        let (cause, message) = match self {
            Self::Broken(End::Client, _) | Self::Ended(End::Client) => return None,
            Self::Malformed(End::Client, what) => {
                (Cause::BadRequest, format!("the pod sent {what}"))
            }
            Self::Malformed(_, what) => (Cause::ProxyError, format!("the proxy sent {what}")),
            Self::NoRoom => (
                Cause::NoSlot,
                "the pod has used up its share of the relay's memory for HTTP heads".to_owned(),
            ),
            Self::Ended(_) => (
                Cause::ProxyError,
                "the proxy hung up before it had answered".to_owned(),
            ),
            Self::Broken(_, error) => {
                if let Some(error) = error.get_ref().and_then(|it| it.downcast_ref()) {
                    return Some(of_tls(error));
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
        Some(Failure::new(cause, message))
    }

    /// Before the proxy has answered there is no server to blame.
    pub fn in_handshake(self) -> Failure {
        let failure = self.failure().filter(|it| it.cause != Cause::ServerReset);
        failure.unwrap_or_else(|| {
            let message = "the proxy reset the connection before it had answered";
            Failure::new(Cause::ProxyError, message)
        })
    }
}

//! What a client is answered, and why it may be refused.

use byway_core::policy::door::Refusal;

use crate::socks::{NO_AUTHENTICATION, VERSION};

pub const SOCKS_WELCOME: [u8; 2] = [VERSION, NO_AUTHENTICATION];
const SOCKS_NO_METHOD: [u8; 2] = [VERSION, 0xff];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Socks,
    Http,
}

/// The first three get a reset, and no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    NotAPod,
    NoSlot,
    TooSlow,
    NeedsPassword,
    Malformed,
    BadDestination,
    /// SOCKS's BIND and UDP ASSOCIATE.
    Unsupported,
    Policy(Refusal),
    ServerRefused,
    Unreachable,
}

impl Protocol {
    pub fn success(self) -> Vec<u8> {
        match self {
            Self::Socks => socks_reply(0),
            Self::Http => b"HTTP/1.1 200 Connection established\r\n\r\n".to_vec(),
        }
    }

    pub fn refusal(self, denial: Denial) -> Vec<u8> {
        let (code, status) = match denial {
            Denial::NeedsPassword => return SOCKS_NO_METHOD.to_vec(),
            Denial::Unsupported => (7, "400 Bad Request"),
            Denial::Policy(Refusal::NoRoute | Refusal::UnidentifiedPod) => (2, "403 Forbidden"),
            Denial::Policy(Refusal::ExitDown) => (3, "503 Service Unavailable"),
            Denial::Policy(Refusal::NoAddress) | Denial::Unreachable => (4, "502 Bad Gateway"),
            Denial::ServerRefused => (5, "502 Bad Gateway"),
            _ => (1, "400 Bad Request"),
        };
        if self == Self::Socks {
            return socks_reply(code);
        }
        let body = format!("byway: {}\n", denial.meaning());
        let (fields, length) = ("Content-Type: text/plain\r\nConnection: close", body.len());
        format!("HTTP/1.1 {status}\r\n{fields}\r\nContent-Length: {length}\r\n\r\n{body}").into()
    }
}

fn socks_reply(code: u8) -> Vec<u8> {
    vec![VERSION, code, 0, 1, 0, 0, 0, 0, 0, 0]
}

impl Denial {
    /// In the metrics and the stored stats.
    pub fn label(self) -> &'static str {
        match self {
            Self::NotAPod => "stranger",
            Self::NoSlot => "no_slot",
            Self::TooSlow => "too_slow",
            Self::NeedsPassword => "needs_password",
            Self::Malformed => "bad_request",
            Self::BadDestination => "bad_destination",
            Self::Unsupported => "unsupported",
            Self::Policy(Refusal::NoRoute) => "no_route",
            Self::Policy(Refusal::UnidentifiedPod) => "unidentified_pod",
            Self::Policy(Refusal::ExitDown) => "exit_down",
            Self::Policy(Refusal::NoAddress) => "name_unresolved",
            Self::ServerRefused => "server_refused",
            Self::Unreachable => "server_unreachable",
        }
    }

    pub fn meaning(self) -> &'static str {
        match self {
            Self::NotAPod => "it is no pod of this node",
            Self::NoSlot => "no slot of the relay is left for it",
            Self::TooSlow => "it sent no whole request in 10 s",
            Self::NeedsPassword => "it insists on a SOCKS password",
            Self::Malformed => "the request is neither SOCKS5 nor one for an HTTP proxy",
            Self::BadDestination => "the destination is not a plain name or address, with a port",
            Self::Unsupported => "only TCP connections can be made",
            Self::Policy(Refusal::NoRoute) => "no route with `door: true` takes this pod there",
            Self::Policy(Refusal::UnidentifiedPod) => "the pod is not identified yet",
            Self::Policy(Refusal::ExitDown) => "the route's exit is down",
            Self::Policy(Refusal::NoAddress) => "the name has no address",
            Self::ServerRefused => "the server refused the connection",
            Self::Unreachable => "the server cannot be reached through the exit",
        }
    }
}

//! What a client is answered.

use byway_core::policy::door::Refusal;

use super::{
    opening::{NO_AUTHENTICATION, SOCKS5},
    tally::Reason,
};

pub const SOCKS_WELCOME: [u8; 2] = [SOCKS5, NO_AUTHENTICATION];
pub const SOCKS_NO_METHOD: [u8; 2] = [SOCKS5, 0xff];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    Socks,
    Http,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Denial {
    Malformed,
    BadDestination,
    /// SOCKS's BIND and UDP ASSOCIATE.
    Unsupported,
    Policy(Refusal),
    ServerRefused,
    Unreachable,
}

impl Dialect {
    pub fn success(self) -> Vec<u8> {
        match self {
            Self::Socks => socks_reply(0),
            Self::Http => b"HTTP/1.1 200 Connection established\r\n\r\n".to_vec(),
        }
    }

    pub fn refusal(self, denial: Denial) -> Vec<u8> {
        let (code, status) = match denial {
            Denial::Malformed | Denial::BadDestination => (1, "400 Bad Request"),
            Denial::Unsupported => (7, "400 Bad Request"),
            Denial::Policy(Refusal::NoRoute | Refusal::UnidentifiedPod) => (2, "403 Forbidden"),
            Denial::Policy(Refusal::ExitDown) => (3, "503 Service Unavailable"),
            Denial::Policy(Refusal::NoAddress) | Denial::Unreachable => (4, "502 Bad Gateway"),
            Denial::ServerRefused => (5, "502 Bad Gateway"),
        };
        if self == Self::Socks {
            return socks_reply(code);
        }
        let body = format!("byway: {}\n", denial.reason().meaning);
        let fields = "Content-Type: text/plain\r\nConnection: close";
        format!(
            "HTTP/1.1 {status}\r\n{fields}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
        .into()
    }
}

fn socks_reply(code: u8) -> Vec<u8> {
    vec![SOCKS5, code, 0, 1, 0, 0, 0, 0, 0, 0]
}

impl Denial {
    pub fn reason(self) -> Reason {
        let (name, meaning) = match self {
            Self::Malformed => (
                "bad_request",
                "the request is neither SOCKS5 nor one for an HTTP proxy",
            ),
            Self::BadDestination => (
                "bad_destination",
                "the destination is not a plain name or address, with a port",
            ),
            Self::Unsupported => ("unsupported", "only TCP connections can be made"),
            Self::Policy(Refusal::NoRoute) => (
                "no_route",
                "no route with `door: true` takes this pod there",
            ),
            Self::Policy(Refusal::UnidentifiedPod) => {
                ("unidentified_pod", "the pod is not identified yet")
            }
            Self::Policy(Refusal::ExitDown) => ("exit_down", "the route's exit is down"),
            Self::Policy(Refusal::NoAddress) => ("name_unresolved", "the name has no address"),
            Self::ServerRefused => ("server_refused", "the server refused the connection"),
            Self::Unreachable => (
                "server_unreachable",
                "the server cannot be reached through the exit",
            ),
        };
        Reason { name, meaning }
    }
}

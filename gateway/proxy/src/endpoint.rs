//! What a proxy is asked for. Only what is validated here is ever written upstream.

use std::{fmt, net::IpAddr};

use byway_api::relay::{Cause, Failure};
use byway_config::Server;

const LONGEST_NAME: usize = 253;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    server: Server,
    port: u16,
}

impl Endpoint {
    pub fn new(server: Server, port: u16) -> Result<Self, Failure> {
        match &server {
            Server::Name(name) if !is_host_name(name) => Err(Failure::new(
                Cause::BadRequest,
                "the destination is not a host name",
            )),
            _ => Ok(Self { server, port }),
        }
    }

    pub(crate) fn server(&self) -> &Server {
        &self.server
    }

    pub(crate) fn port(&self) -> u16 {
        self.port
    }

    /// As in a URI, with no port.
    pub(super) fn host(&self) -> String {
        match &self.server {
            Server::Address(IpAddr::V6(address)) => format!("[{address}]"),
            Server::Address(address) => address.to_string(),
            Server::Name(name) => name.clone(),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host(), self.port)
    }
}

fn is_host_name(name: &str) -> bool {
    let is_label = |label: &str| {
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        !label.is_empty() && label.bytes().all(is_plain)
    };
    // A proxy would read `127.1` or `0x7f000001` as an address, which no route has been asked about.
    let is_number = |label: &str| match label.split_at_checked(2) {
        Some(("0x" | "0X", digits)) => digits.bytes().all(|byte| byte.is_ascii_hexdigit()),
        _ => label.bytes().all(|byte| byte.is_ascii_digit()),
    };
    name.len() <= LONGEST_NAME
        && name.split('.').all(is_label)
        && !name.rsplit('.').next().is_some_and(is_number)
}

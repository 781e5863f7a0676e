//! The client's side of SOCKS5 (RFC 1928).

use std::net::IpAddr;

use byway_api::relay::{Cause, Failure};
use byway_config::Server;

use crate::{Endpoint, Parsed, Stream, credentials::Credentials};

pub const VERSION: u8 = 5;
pub const NO_AUTHENTICATION: u8 = 0;
const PASSWORD: u8 = 2;
pub const CONNECT: u8 = 1;
pub const IPV4: u8 = 1;
pub const NAME: u8 = 3;
pub const IPV6: u8 = 4;
const NOT_SOCKS: &str = "an answer that is not SOCKS5; check the scheme and the port in `proxy`";
const BAD_PASSWORD: [&str; 2] = [
    "the proxy refused the user name and password",
    "check `credentials`",
];
const NO_CREDENTIALS: [&str; 2] = [
    "the proxy demands authentication",
    "give the exit `credentials` (Kerberos is not supported)",
];
const NO_PASSWORD: [&str; 2] = [
    "the proxy takes no password, so it may demand Kerberos (GSSAPI), which byway does not speak",
    "have it allow passwords",
];

pub(super) async fn connect(
    proxy: &Stream,
    to: &Endpoint,
    credentials: Option<&Credentials>,
) -> Result<(), Failure> {
    let refused =
        |[why, fix]: [&str; 2]| Err(Failure::new(Cause::Proxy407, why).with_fix(Some(fix)));
    let greeting = greeting(credentials.is_some());
    match (proxy.ask(greeting, parse_method).await?, credentials) {
        (NO_AUTHENTICATION, _) => {}
        (PASSWORD, Some(credentials)) => {
            let login = credentials.socks_message();
            if !proxy.ask(&login, parse_verdict).await? {
                return refused(BAD_PASSWORD);
            }
        }
        (_, None) => return refused(NO_CREDENTIALS),
        (_, Some(_)) => return refused(NO_PASSWORD),
    }
    match proxy.ask(&request(to), parse_reply).await? {
        0 => Ok(()),
        code => Err(refusal(code)),
    }
}

pub(super) fn greeting(has_credentials: bool) -> &'static [u8] {
    if has_credentials {
        &[VERSION, 2, NO_AUTHENTICATION, PASSWORD]
    } else {
        &[VERSION, 1, NO_AUTHENTICATION]
    }
}

pub(super) fn request(to: &Endpoint) -> Vec<u8> {
    let address = match to.server() {
        Server::Address(IpAddr::V4(address)) => [&[IPV4], &address.octets()[..]].concat(),
        Server::Address(IpAddr::V6(address)) => [&[IPV6], &address.octets()[..]].concat(),
        Server::Name(name) => [&[NAME, name.len() as u8], name.as_bytes()].concat(),
    };
    let port = to.port().to_be_bytes();
    [&[VERSION, CONNECT, 0], &address[..], &port].concat()
}

pub(super) fn parse_method(bytes: &[u8]) -> Parsed<u8> {
    match *bytes {
        [] | [VERSION] => Ok(None),
        [VERSION, method, ..] => Ok(Some((method, 2))),
        _ => Err(NOT_SOCKS),
    }
}

/// Servers disagree on the version in this one.
pub(super) fn parse_verdict(bytes: &[u8]) -> Parsed<bool> {
    Ok(bytes.get(1).map(|status| (*status == 0, 2)))
}

pub(super) fn parse_reply(bytes: &[u8]) -> Parsed<u8> {
    let address_length = match *bytes {
        // Some servers cut a refusal short.
        [VERSION, code @ 1..=u8::MAX, ..] => return Ok(Some((code, 2))),
        [VERSION, _, _, IPV4, ..] => 4,
        [VERSION, _, _, IPV6, ..] => 16,
        [VERSION, _, _, NAME, length, ..] => 1 + usize::from(length),
        [] | [VERSION] | [VERSION, _] | [VERSION, _, _] | [VERSION, _, _, NAME] => return Ok(None),
        _ => return Err(NOT_SOCKS),
    };
    let length = 4 + address_length + 2;
    Ok((bytes.len() >= length).then_some((0, length)))
}

fn refusal(code: u8) -> Failure {
    let (cause, meaning) = match code {
        2 => (Cause::Proxy403, "its rules do not allow this destination"),
        3 | 4 | 6 => (Cause::ServerUnreachable, "it cannot reach the server"),
        5 => (
            Cause::ServerUnreachable,
            "the server refused the connection",
        ),
        8 => (Cause::ProxyError, "it does not take this kind of address"),
        _ => (Cause::ProxyError, "it failed"),
    };
    Failure::new(cause, format!("the proxy answered SOCKS {code}: {meaning}"))
}

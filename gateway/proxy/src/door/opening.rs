//! What a client says first. No byte of it is ever sent on as it came.

use std::net::IpAddr;

use byway_config::Server;
use byway_core::policy::door::{server_at, server_named};
use httparse::{EMPTY_HEADER, Status};

use super::answer::{Denial, Protocol};
use crate::{Endpoint, Parsed, Request, socks};

const MAX_FIELDS: usize = 100;

#[derive(Debug, PartialEq, Eq)]
pub enum Command {
    Tunnel(Protocol, Result<Endpoint, Denial>),
    Forward(Box<Request>),
}

/// The message is `None` for an acceptable SOCKS greeting, which [`socks_request`] follows.
pub fn parse(bytes: &[u8]) -> Parsed<Option<Command>> {
    if let [socks::VERSION, rest @ ..] = bytes {
        return Ok(counted(rest).map(|methods| {
            let refusal = Command::Tunnel(Protocol::Socks, Err(Denial::NeedsPassword));
            let needs_password = !methods.contains(&socks::NO_AUTHENTICATION);
            (needs_password.then_some(refusal), 2 + methods.len())
        }));
    }
    if !bytes.starts_with(b"CONNECT ") {
        let request = Request::parse(bytes)?;
        return Ok(request.map(|(it, length)| (Some(Command::Forward(it.into())), length)));
    }
    let mut room = [EMPTY_HEADER; MAX_FIELDS];
    let mut head = httparse::Request::new(&mut room);
    let Status::Complete(length) = head.parse(bytes).map_err(|_| "a malformed request")? else {
        return Ok(None);
    };
    let to = endpoint(head.path.unwrap_or_default(), None);
    Ok(Some((Some(Command::Tunnel(Protocol::Http, to)), length)))
}

/// The bytes that follow their count, once all have come.
fn counted(bytes: &[u8]) -> Option<&[u8]> {
    let (count, rest) = bytes.split_first()?;
    rest.get(..usize::from(*count))
}

pub fn socks_request(bytes: &[u8]) -> Parsed<Result<Endpoint, Denial>> {
    let Some((&[version, command, _, kind], rest)) = bytes.split_first_chunk() else {
        return Ok(None);
    };
    let at = |address: IpAddr| Some(server_at(address));
    let named = |name| str::from_utf8(name).ok().and_then(server_named);
    let host = match (version == socks::VERSION).then_some(kind) {
        Some(socks::IPV4) => rest.first_chunk::<4>().map(|it| (at((*it).into()), 4)),
        Some(socks::IPV6) => rest.first_chunk::<16>().map(|it| (at((*it).into()), 16)),
        Some(socks::NAME) => counted(rest).map(|it| (named(it), 1 + it.len())),
        _ => return Err("a malformed SOCKS request"),
    };
    Ok(host.and_then(|(server, length)| {
        let port = u16::from_be_bytes(*rest[length..].first_chunk()?);
        let to = match command {
            socks::CONNECT => checked(server, Some(port)),
            _ => Err(Denial::Unsupported),
        };
        Some((to, 4 + length + 2))
    }))
}

/// From `host:port`, as in a URI.
pub fn endpoint(authority: &str, default_port: Option<u16>) -> Result<Endpoint, Denial> {
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !authority.ends_with(']') => {
            let is_decimal = port.bytes().all(|byte| byte.is_ascii_digit());
            (host, port.parse().ok().filter(|_| is_decimal))
        }
        _ => (authority, default_port),
    };
    checked(server_named(host), port)
}

fn checked(server: Option<Server>, port: Option<u16>) -> Result<Endpoint, Denial> {
    let both = server.zip(port.filter(|port| *port != 0));
    both.and_then(|(server, port)| Endpoint::new(server, port).ok())
        .ok_or(Denial::BadDestination)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*, sample::select};

    use super::*;
    use crate::fuzz::{Samples, assert_steady, mangled};

    fn shown(to: Result<Endpoint, Denial>) -> String {
        to.map_or_else(|denial| format!("{denial:?}"), |to| to.to_string())
    }

    fn socks_to(name: &[u8]) -> Vec<u8> {
        [&[5, 1, 0, 3, name.len() as u8], name, &[0, 22]].concat()
    }

    #[test]
    fn authorities_have_one_spelling_or_none() {
        for (written, meant) in [
            ("Git.Example.com.:22", "git.example.com:22"),
            ("git.example.com", "git.example.com:80"),
            ("[fd00::1]", "[fd00::1]:80"),
            ("[::ffff:127.0.0.1]:22", "127.0.0.1:22"),
            ("[::FFFF:7f00:1]:22", "127.0.0.1:22"),
        ] {
            assert_eq!(shown(endpoint(written, Some(80))), meant);
        }
        for bad in [
            "",
            ":22",
            "a:",
            "a:0",
            "a:+22",
            "a:65536",
            "a..b:22",
            "a@b:22",
            "a b:22",
            "a/b:22",
            "2130706433:22",
            "127.1:22",
            "0177.0.0.1:22",
            "0x7f000001:22",
            "127.0.0.0X1:22",
            "127.0.0.1.:22",
            "[fe80::1%eth0]:22",
            "[a.example]:22",
            "a\r\nX-Evil:22",
            "ａ.example:22",
        ] {
            assert_eq!(
                endpoint(bad, Some(80)),
                Err(Denial::BadDestination),
                "{bad:?}"
            );
        }
        assert_eq!(endpoint("a.example", None), Err(Denial::BadDestination));
    }

    #[test]
    fn socks_requests_are_read_to_their_last_byte() {
        let mapped = [
            &[5, 1, 0, 4][..],
            &[0; 10],
            &[255, 255, 10, 0, 0, 1, 1, 187],
        ]
        .concat();
        for (request, meant) in [
            (vec![5, 1, 0, 1, 10, 0, 0, 1, 0, 22], "10.0.0.1:22"),
            (mapped, "10.0.0.1:443"),
            (socks_to(b"A.example"), "a.example:22"),
            (socks_to(b"fd00::1"), "[fd00::1]:22"),
            (socks_to(b""), "BadDestination"),
            (socks_to(b"a.example\0.b"), "BadDestination"),
            (vec![5, 3, 0, 1, 0, 0, 0, 0, 0, 0], "Unsupported"),
        ] {
            let (to, length) = socks_request(&[&request[..], b"SSH-"].concat())
                .unwrap()
                .unwrap();
            assert_eq!((&*shown(to), length), (meant, request.len()));
            assert!((0..length).all(|cut| socks_request(&request[..cut]) == Ok(None)));
        }
    }

    fn hostile_name() -> impl Strategy<Value = Vec<u8>> {
        let parts = [
            "a", "B", ".", "1", "0x", "-", ":", "[", "]", "\r\n", "\n", " ", "\0", "@", "/", "%0a",
            "é",
        ];
        vec(select(parts.to_vec()), 0..8).prop_map(|parts| parts.concat().into_bytes())
    }

    const OPENINGS: Samples = &[
        b"\x05\x02\x00\x02",
        b"\x05\x01\x00\x03\x0fgit.example.com\x00\x16",
        b"CONNECT [fd00::1]:22 HTTP/1.1\r\nHost: a\r\n\r\n",
        b"GET http://a.example/ HTTP/1.1\r\nHost: a\r\n\r\n",
    ];

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_bytes_get_one_verdict(bytes in prop_oneof![4 => mangled(OPENINGS), 1 => vec(any::<u8>(), 1..40)]) {
            assert_steady(parse, &bytes);
            assert_steady(socks_request, &bytes);
        }

        #[test]
        fn a_destination_is_one_plain_word_that_reads_back_the_same(name in hostile_name()) {
            let by_socks = socks_request(&socks_to(&name)).unwrap().unwrap().0.ok();
            let connect = [b"CONNECT ", &name[..], b":22 HTTP/1.1\r\n\r\n"].concat();
            let by_connect = match parse(&connect) {
                Ok(Some((Some(Command::Tunnel(_, to)), _))) => to.ok(),
                _ => None,
            };
            for to in by_socks.into_iter().chain(by_connect) {
                let text = to.to_string();
                prop_assert!(text.bytes().all(|it| it.is_ascii_alphanumeric() || b"-_.:[]".contains(&it)));
                prop_assert_eq!(endpoint(&text, None), Ok(to));
            }
        }
    }
}

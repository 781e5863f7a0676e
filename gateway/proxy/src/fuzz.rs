//! The parsers under mangled input, and what a hostile name or request can make us send.

use std::fmt::Debug;

use base64::{Engine, engine::general_purpose::STANDARD};
use byway_config::{Scheme, Server};
use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
    test_runner::Config,
};

use crate::{
    Endpoint, Parsed, Request, connect,
    credentials::Credentials,
    http::{Form, Response, body},
    socks,
};

pub type Samples = &'static [&'static [u8]];

const REQUESTS: Samples = &[
    b"GET /a?b HTTP/1.1\r\nHost: other.test\r\nAccept: */*\r\n\r\n",
    b"POST http://me@other.test:81/p HTTP/1.0\r\nContent-Length: 4\r\nA: b\r\n\r\nbody",
    b"PUT / HTTP/1.1\nTransfer-Encoding: chunked\nProxy-Authorization: mine\n\n0\r\n\r\n",
    b"OPTIONS * HTTP/1.1\r\nConnection: upgrade\r\nUpgrade: x\r\n\r\nGET / HTTP/1.1\r\n\r\n",
];
const RESPONSES: Samples = &[
    b"HTTP/1.1 200 Connection established\r\n\r\nSSH-2.0-x\r\n",
    b"HTTP/1.0 407 s3cret\r\nProxy-Authenticate: NTLM s3cret,\r\n Negotiate\r\n\r\ns3cret",
    b"HTTP/1.1 503 s3cret\nProxy-Status: a; error=s3cret\nContent-Length: 6\n\ns3cret",
];
const CHUNKS: Samples = &[
    b"1a;x=y\r\nabc",
    b"7fffffffffffffff\r\n",
    b"A: b\r\nHost: other.test\r\n\r\nGET",
];
const SOCKS_REPLIES: Samples = &[
    b"\x05\x00\x00\x01\x0a\x00\x00\x01\x00\x50SSH",
    b"\x05\x00\x00\x03\x02ab\x00\x50SSH",
    b"\x05\x00\x00\x04aaaabbbbccccdddd\x00\x50SSH",
    b"\x05\x02",
];
/// What random bytes would seldom hit.
const FRAGMENTS: Samples = &[
    b"",
    b"\r",
    b"\n",
    b"\r\n",
    b"\r\n ",
    b"\0",
    b" ",
    b":",
    b"@",
    b".",
    b"\r\nHost: other.test",
    b"\r\nContent-Length: 1",
    b"\r\nTransfer-Encoding: chunked",
    b"\r\n\r\nGET http://other.test/ HTTP/1.1\r\n",
];

pub fn mangled(samples: Samples) -> impl Strategy<Value = Vec<u8>> {
    let insert = prop_oneof![
        select(FRAGMENTS).prop_map(<[u8]>::to_vec),
        vec(any::<u8>(), 1..3)
    ];
    let edits = vec((any::<Index>(), 0..3_usize, insert), 0..4);
    (select(samples), edits).prop_map(|(sample, edits)| {
        let mut bytes = sample.to_vec();
        for (at, cut, insert) in edits {
            let at = at.index(bytes.len() + 1);
            bytes.splice(at..bytes.len().min(at + cut), insert);
        }
        bytes
    })
}

/// However TCP cuts the bytes up, the first verdict is the last, and it takes nothing that follows.
pub fn assert_steady<T: Debug + PartialEq>(parse: fn(&[u8]) -> Parsed<T>, bytes: &[u8]) {
    let whole = parse(bytes);
    let mut verdicts = (1..=bytes.len()).map(|seen| (seen, parse(&bytes[..seen])));
    match verdicts.find(|(_, verdict)| *verdict != Ok(None)) {
        Some((seen, Ok(Some((message, length))))) => {
            assert_eq!(length, seen);
            assert_eq!(whole, Ok(Some((message, length))));
        }
        Some(_) => assert!(whole.is_err(), "{whole:?}"),
        None => assert_eq!(whole, Ok(None)),
    }
}

/// Splits a head as the laxest reader would, at any CR or LF, and demands that each is a CRLF.
fn lines_of(head: &[u8]) -> Vec<String> {
    let head = String::from_utf8_lossy(head);
    let lines = head.strip_suffix("\r\n\r\n").expect("an empty last line");
    let lines: Vec<String> = lines.split("\r\n").map(str::to_owned).collect();
    for line in &lines {
        assert!(!line.contains(['\r', '\n', '\0']), "{head:?}");
        assert!(
            !line.is_empty() && !line.starts_with([' ', '\t']),
            "{head:?}"
        );
    }
    lines
}

fn values_of<'a>(lines: &'a [String], name: &str) -> Vec<&'a str> {
    let fields = lines[1..].iter().map(|it| it.split_once(':').unwrap());
    let named = fields.filter(|(it, _)| it.trim().eq_ignore_ascii_case(name));
    named.map(|(_, value)| value.trim()).collect()
}

fn api() -> Endpoint {
    Endpoint::new(Server::Name("api.example.net".to_owned()), 80).unwrap()
}

#[test]
fn the_samples_are_whole_messages() {
    fn is_whole<T>(parsed: Parsed<T>) -> bool {
        matches!(parsed, Ok(Some(_)))
    }
    assert!(REQUESTS.iter().all(|it| is_whole(Request::parse(it))));
    assert!(RESPONSES.iter().all(|it| is_whole(Response::parse(it))));
    let lengths = SOCKS_REPLIES.iter().map(|it| socks::parse_reply(it));
    let lengths: Vec<_> = lengths.map(|it| it.unwrap().unwrap()).collect();
    assert_eq!(lengths, [(0, 10), (0, 9), (0, 22), (2, 2)]);
}

proptest! {
    #![proptest_config(Config { cases: 2000, failure_persistence: None, ..Config::default() })]

    #[test]
    fn socks_replies_parse_steadily(bytes in prop_oneof![mangled(SOCKS_REPLIES), vec(any::<u8>(), 0..30)]) {
        assert_steady(socks::parse_method, &bytes);
        assert_steady(socks::parse_verdict, &bytes);
        assert_steady(socks::parse_reply, &bytes);
    }

    #[test]
    fn responses_parse_steadily_and_are_never_quoted(bytes in mangled(RESPONSES)) {
        assert_steady(Response::parse, &bytes);
        if let Ok(Some((response, _))) = Response::parse(&bytes) {
            let message = response.refusal(true).message;
            prop_assert!(!message.contains("s3cret") && !message.contains(char::is_control));
        }
    }

    #[test]
    fn chunks_parse_steadily_and_trailers_name_no_host(bytes in mangled(CHUNKS)) {
        assert_steady(body::parse_size, &bytes);
        assert_steady(body::parse_trailers, &bytes);
        if let Ok(Some((trailers, _))) = body::parse_trailers(&bytes) {
            let lines = lines_of(&[b"0\r\n", &trailers[..], b"\r\n"].concat());
            prop_assert!(values_of(&lines, "host").is_empty());
        }
    }

    #[test]
    fn a_request_goes_to_our_host_as_one_request_with_our_credentials(bytes in mangled(REQUESTS)) {
        assert_steady(Request::parse, &bytes);
        let sniffed = Request::sniff(&bytes);
        let Ok(Some((request, _))) = Request::parse(&bytes) else { return Ok(()) };
        prop_assert_eq!(sniffed, Ok(Some((true, 0))));

        let credentials = Credentials::new(b"user", b"pass", Scheme::Http).unwrap();
        let head = request.head_for(&api(), Form::ForProxy(Some(&credentials)));
        let lines = lines_of(&head);
        let words: Vec<_> = lines[0].split([' ', '\t']).collect();
        prop_assert_eq!(words.len(), 3);
        let path = words[1].strip_prefix("http://api.example.net").unwrap();
        prop_assert!(path.is_empty() || path.starts_with('/'), "{}", path);
        prop_assert_eq!(values_of(&lines, "host"), ["api.example.net"]);
        prop_assert_eq!(values_of(&lines, "proxy-authorization"), ["Basic dXNlcjpwYXNz"]);
        let framings = ["content-length", "transfer-encoding"].map(|it| values_of(&lines, it));
        prop_assert!(framings.concat().len() <= 1);

        let lines = lines_of(&request.head_for(&api(), Form::ForServer));
        prop_assert!(values_of(&lines, "proxy-authorization").is_empty());
    }

    #[test]
    fn a_name_and_credentials_add_nothing_to_a_handshake(
        name in prop_oneof![
            mangled(&[b"a_b-1.example.net"]).prop_map(|it| String::from_utf8_lossy(&it).into_owned()),
            "[a-z]{245,265}",
        ],
        port: u16,
        username in vec(any::<u8>(), 0..300),
        password in vec(any::<u8>(), 0..300),
    ) {
        let Ok(to) = Endpoint::new(Server::Name(name.clone()), port) else { return Ok(()) };
        prop_assert!(!name.contains([' ', ':', '/', '@', '#', '?', '%', '\\']));
        let credentials = Credentials::new(&username, &password, Scheme::Http).ok();
        let lines = lines_of(connect::request(&to, credentials.as_ref()).as_bytes());
        prop_assert_eq!(&lines[0], &format!("CONNECT {name}:{port} HTTP/1.1"));
        prop_assert_eq!(lines.len(), 3 + usize::from(credentials.is_some()));
        for value in values_of(&lines, "proxy-authorization") {
            let pair = STANDARD.decode(value.strip_prefix("Basic ").unwrap()).unwrap();
            let parts: Vec<_> = pair.splitn(2, |byte| *byte == b':').collect();
            prop_assert_eq!(parts, [&username[..], &password[..]]);
        }

        let request = socks::request(&to);
        let (sent, rest) = request[5..].split_at(request[4].into());
        prop_assert_eq!((sent, rest), (name.as_bytes(), &port.to_be_bytes()[..]));
        if let Ok(credentials) = Credentials::new(&username, &password, Scheme::Socks5) {
            let message = credentials.socks_message();
            let (sent, rest) = message[2..].split_at(message[1].into());
            prop_assert_eq!(sent, &username[..]);
            prop_assert_eq!((usize::from(rest[0]), &rest[1..]), (password.len(), &password[..]));
        }
    }
}

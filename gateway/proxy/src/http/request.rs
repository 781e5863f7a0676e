//! A client's request head: taken apart, and written anew for a destination of our choosing.

use httparse::{EMPTY_HEADER, Status};

use super::fields::{self, Framing, MAX_FIELDS, OURS};
use crate::{Endpoint, Parsed, credentials::Credentials};

#[derive(Debug, PartialEq, Eq)]
pub struct Request {
    /// The `host:port` of an absolute `http` URI, as the client wrote it. It is never sent on.
    pub authority: Option<String>,
    pub method: String,
    pub framing: Framing,
    pub wants_upgrade: bool,
    pub is_last: bool,
    /// Begins with `/`, or is empty for `OPTIONS *`.
    path: String,
    minor_version: u8,
    fields: Vec<u8>,
}

/// Who is to read a request.
#[derive(Clone, Copy)]
pub enum Form<'a> {
    ForServer,
    ForProxy(Option<&'a Credentials>),
}

impl Request {
    /// Whether these are the first bytes of a request that can be forwarded. It consumes none.
    pub fn sniff(bytes: &[u8]) -> Parsed<bool> {
        let mut head = httparse::Request::new(&mut []);
        let is_undecided = head.parse(bytes).is_ok() && head.version.is_none();
        let is_http = head.version.is_some() && head.method != Some("CONNECT");
        Ok((!is_undecided).then_some((is_http, 0)))
    }

    pub fn parse(bytes: &[u8]) -> Parsed<Self> {
        let mut room = [EMPTY_HEADER; MAX_FIELDS];
        let mut head = httparse::Request::new(&mut room);
        let Status::Complete(length) = head.parse(bytes).map_err(|_| "a malformed request")? else {
            return Ok(None);
        };
        let (method, minor_version) = (head.method.unwrap_or_default(), head.version.unwrap_or(0));
        let is = |name: &str| method.eq_ignore_ascii_case(name);
        if is("TRACE") || is("TRACK") {
            return Err("TRACE, whose answer would show it the proxy's credentials");
        }
        if is("CONNECT") {
            return Err("CONNECT after another request");
        }
        let framing = fields::framing(head.headers)?;
        if framing == Framing::Chunked && minor_version == 0 {
            return Err("a chunked body in HTTP/1.0");
        }
        // The proxy would drop such a field, and what lies behind it would frame the request anew.
        let is_named =
            |ours| ours != "proxy-connection" && fields::lists(head.headers, "connection", ours);
        if OURS.into_iter().any(is_named) {
            return Err("a Connection header that names an end-to-end field");
        }
        let (authority, path) = match head.path.unwrap_or_default() {
            "*" if method == "OPTIONS" => (None, String::new()),
            target => {
                split_target(target).ok_or("a request target that is not a path or an http URI")?
            }
        };
        let request = Self {
            authority,
            method: method.to_owned(),
            framing,
            wants_upgrade: fields::has(head.headers, "upgrade"),
            is_last: fields::is_last(head.headers, minor_version),
            path,
            minor_version,
            fields: fields::write_theirs(head.headers),
        };
        Ok(Some((request, length)))
    }

    pub fn head_for(&self, to: &Endpoint, form: Form<'_>) -> Vec<u8> {
        let host = match to.port() {
            80 => to.host(),
            _ => to.to_string(),
        };
        let (target, credentials) = match form {
            Form::ForProxy(credentials) => (format!("http://{host}{}", self.path), credentials),
            Form::ForServer if self.path.is_empty() => ("*".to_owned(), None),
            Form::ForServer => (self.path.clone(), None),
        };
        let authorization = credentials.map_or_else(String::new, Credentials::header_line);
        let framing = match self.framing {
            Framing::Unstated => String::new(),
            Framing::Length(length) => format!("Content-Length: {length}\r\n"),
            Framing::Chunked => "Transfer-Encoding: chunked\r\n".to_owned(),
        };
        let (method, minor) = (&self.method, self.minor_version);
        let ours =
            format!("{method} {target} HTTP/1.{minor}\r\nHost: {host}\r\n{authorization}{framing}");
        [ours.as_bytes(), &self.fields, b"\r\n"].concat()
    }
}

fn split_target(target: &str) -> Option<(Option<String>, String)> {
    if target.starts_with('/') {
        return Some((None, target.to_owned()));
    }
    let (scheme, rest) = target.split_once("://")?;
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let slash = if path.starts_with('/') { "" } else { "/" };
    (scheme.eq_ignore_ascii_case("http"))
        .then(|| (Some(authority.to_owned()), format!("{slash}{path}")))
}

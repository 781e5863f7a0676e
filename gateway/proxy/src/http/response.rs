//! A response head, and what it means when it is the proxy's own.

use std::mem::MaybeUninit;

use byway_api::relay::{Cause, Failure};
use httparse::{Header, ParserConfig, Status};

use super::fields::{self, Framing, MAX_FIELDS};
use crate::Parsed;

#[derive(Debug, PartialEq, Eq)]
pub struct Response {
    pub status: u16,
    pub head: Vec<u8>,
    pub framing: Result<Framing, &'static str>,
    pub is_last: bool,
    /// Whether the proxy says that it made this up itself. Not all do.
    is_marked_as_error: bool,
    /// Squid 5 answers a CONNECT with 500 when it cannot resolve the name.
    finds_no_server: bool,
    /// What the proxy demands, if it does not offer Basic.
    foreign_scheme: Option<&'static str>,
}

impl Response {
    pub fn parse(bytes: &[u8]) -> Parsed<Self> {
        let mut room = [MaybeUninit::uninit(); MAX_FIELDS];
        let mut head = httparse::Response::new(&mut []);
        let parsed = ParserConfig::default()
            .allow_multiple_spaces_in_response_status_delimiters(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .parse_response_with_uninit_headers(&mut head, bytes, &mut room)
            .map_err(|_| "an answer that is not HTTP; check the scheme and the port in `proxy`");
        let Status::Complete(length) = parsed? else {
            return Ok(None);
        };
        let mut statuses = fields::members(head.headers, "proxy-status");
        let response = Self {
            status: head.code.unwrap_or_default(),
            head: bytes[..length].to_vec(),
            framing: fields::framing(head.headers),
            is_last: fields::is_last(head.headers, head.version.unwrap_or(0)),
            is_marked_as_error: fields::has(head.headers, "x-squid-error")
                || statuses.any(|it| it.windows(6).any(|word| word == b"error=")),
            finds_no_server: fields::members(head.headers, "x-squid-error")
                .any(|it| it.starts_with(b"ERR_DNS_FAIL") || it.starts_with(b"ERR_CANNOT_FORWARD")),
            foreign_scheme: foreign_scheme(head.headers),
        };
        Ok(Some((response, length)))
    }

    /// For the answer to a forwarded request, which may as well be the server's.
    pub fn is_refusal(&self) -> bool {
        self.status == 407 || (self.status >= 400 && self.is_marked_as_error)
    }

    pub fn refusal(&self, had_credentials: bool) -> Failure {
        let answered = |cause, meaning: &str| {
            Failure::new(
                cause,
                format!("the proxy answered {}{meaning}", self.status),
            )
        };
        match (self.status, self.foreign_scheme) {
            (407, Some(scheme)) => {
                let meaning =
                    format!(": it demands {scheme}, and byway speaks only Basic authentication");
                let fix = "have it allow Basic, or put a proxy such as px or cntlm in between";
                answered(Cause::Proxy407, &meaning).with_fix(Some(fix))
            }
            (407, None) if had_credentials => {
                answered(Cause::Proxy407, ": it refused the user name and password")
                    .with_fix(Some("check `credentials`"))
            }
            (407, None) => {
                answered(Cause::Proxy407, "").with_fix(Some("give the exit `credentials`"))
            }
            (403, _) => answered(Cause::Proxy403, ": its rules do not allow this destination"),
            (status, _) if matches!(status, 502..=504) || self.finds_no_server => {
                answered(Cause::ServerUnreachable, ": it cannot reach the server")
            }
            _ => answered(Cause::ProxyError, ""),
        }
    }
}

fn foreign_scheme(headers: &[Header<'_>]) -> Option<&'static str> {
    let offers = |scheme: &str| {
        let challenges = fields::members(headers, "proxy-authenticate");
        let mut names = challenges.filter_map(|it| it.split(|byte| *byte == b' ').next());
        names.any(|name| name.eq_ignore_ascii_case(scheme.as_bytes()))
    };
    match (offers("Negotiate") || offers("Kerberos"), offers("NTLM")) {
        _ if offers("Basic") => None,
        (true, true) => Some("Kerberos (Negotiate) or NTLM"),
        (true, false) => Some("Kerberos (Negotiate)"),
        (false, true) => Some("NTLM"),
        (false, false) => offers("Digest").then_some("Digest"),
    }
}

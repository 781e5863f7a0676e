//! What went wrong with a request, in words that hold no secret.

use std::time::Duration;

use byway_api::text::plain;
use hyper::{Response, body::Bytes, header::RETRY_AFTER};
use jiff::{Timestamp, fmt::rfc2822};
use serde_json::Value;

const MAX_QUOTED_CHARACTERS: usize = 200;
/// Every key, token and client secret of Tailscale's starts so.
const SECRET_PREFIX: &str = "tskey-";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    /// The OAuth client cannot be read, or is not accepted.
    Credentials,
    /// This request is not allowed, or not valid.
    Refused,
    RateLimited,
    Unavailable,
}

#[derive(Debug)]
pub struct Failure {
    pub kind: FailureKind,
    /// What was seen, and the fix.
    pub message: String,
    pub retry_after: Option<Duration>,
}

impl Failure {
    pub(super) fn new(kind: FailureKind, message: String) -> Self {
        Self {
            kind,
            message,
            retry_after: None,
        }
    }

    pub(super) fn unreachable(cause: &str) -> Self {
        let fix = "check that this node reaches Tailscale's API, or set HTTPS_PROXY";
        Self::new(FailureKind::Unavailable, format!("{}; {fix}", plain(cause)))
    }

    /// A parser's error may quote the answer, and so a key.
    pub(super) fn unreadable() -> Self {
        let message = "the answer is not what Tailscale's API sends; check --api-url";
        Self::new(FailureKind::Unavailable, message.to_owned())
    }

    /// `refusal` is what a 4xx means for this request, with its fix.
    pub(super) fn of(
        answer: &Response<Bytes>,
        refusal: (FailureKind, &str),
        secrets: &[&str],
    ) -> Self {
        let status = answer.status();
        let (kind, fix) = match status.as_u16() {
            401 => (FailureKind::Credentials, super::CREDENTIALS_FIX),
            429 => (FailureKind::RateLimited, "byway waits, and tries again"),
            408 | 500.. => (FailureKind::Unavailable, "byway tries again"),
            400.. => refusal,
            _ => (FailureKind::Unavailable, "check --api-url"),
        };
        let body: Value = serde_json::from_slice(answer.body()).unwrap_or_default();
        let said = ["message", "error_description", "error"]
            .into_iter()
            .find_map(|field| body[field].as_str())
            .map(|text| format!(" ({})", quote(text, secrets)))
            .unwrap_or_default();
        let asked = answer.headers().get(RETRY_AFTER);
        Self {
            kind,
            message: format!("Tailscale answered {status}{said}; {fix}"),
            retry_after: asked.and_then(|it| retry_after(it.to_str().ok()?, Timestamp::now())),
        }
    }
}

fn quote(text: &str, secrets: &[&str]) -> String {
    let known = secrets.iter().filter(|secret| !secret.is_empty());
    let text = known.fold(text.to_owned(), |text, it| text.replace(it, SECRET_PREFIX));
    let words = text
        .split(' ')
        .map(|word| match word.contains(SECRET_PREFIX) {
            true => "[secret]",
            false => word,
        });
    let text = words.collect::<Vec<_>>().join(" ");
    plain(&text).chars().take(MAX_QUOTED_CHARACTERS).collect()
}

fn retry_after(header: &str, now: Timestamp) -> Option<Duration> {
    header.parse().map(Duration::from_secs).ok().or_else(|| {
        let date = rfc2822::DateTimeParser::new().parse_timestamp(header);
        date.ok()?.duration_since(now).try_into().ok()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quote_is_short_plain_and_holds_no_secret() {
        let said = "bad key=tskey-auth-k1-abc, \"hunter2\"\nand \u{1b}[2J";
        assert_eq!(
            quote(said, &["hunter2", ""]),
            "bad [secret] [secret] \\u{1b}[2J"
        );
        assert_eq!(quote(&"é".repeat(9000), &[]).chars().count(), 200);
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = "2026-01-02T10:00:00Z".parse().unwrap();
        for (header, seconds) in [
            ("7", Some(7)),
            ("Fri, 02 Jan 2026 10:01:30 GMT", Some(90)),
            ("Fri, 02 Jan 2026 09:00:00 GMT", None),
            ("-1", None),
        ] {
            assert_eq!(retry_after(header, now), seconds.map(Duration::from_secs));
        }
    }
}

//! Header fields, and how they frame a body.

use httparse::Header;

pub const MAX_FIELDS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    /// Neither header is there.
    Unstated,
    Length(u64),
    Chunked,
}

pub fn has(fields: &[Header<'_>], name: &str) -> bool {
    fields.iter().any(|it| it.name.eq_ignore_ascii_case(name))
}

/// The members of a list, over all the lines that have this name.
pub fn members<'a>(fields: &'a [Header<'a>], name: &'a str) -> impl Iterator<Item = &'a [u8]> {
    let lines = fields
        .iter()
        .filter(|it| it.name.eq_ignore_ascii_case(name));
    lines.flat_map(|it| it.value.split(|byte| *byte == b',').map(<[u8]>::trim_ascii))
}

pub fn lists(fields: &[Header<'_>], name: &str, member: &str) -> bool {
    members(fields, name).any(|it| it.eq_ignore_ascii_case(member.as_bytes()))
}

/// Whether the sender will close the connection after this exchange.
pub fn is_last(fields: &[Header<'_>], minor_version: u8) -> bool {
    let says = |word| lists(fields, "connection", word);
    says("close") || (minor_version == 0 && !says("keep-alive"))
}

/// Refuses whatever two readers could frame differently.
pub fn framing(fields: &[Header<'_>]) -> Result<Framing, &'static str> {
    let codings: Vec<_> = members(fields, "transfer-encoding").collect();
    let lengths: Vec<_> = members(fields, "content-length").map(number).collect();
    match (&codings[..], &lengths[..]) {
        ([], []) => Ok(Framing::Unstated),
        ([], [Some(length), others @ ..]) if others.iter().all(|it| *it == Some(*length)) => {
            Ok(Framing::Length(*length))
        }
        ([], _) => Err("a Content-Length that is not one number"),
        ([coding], []) if coding.eq_ignore_ascii_case(b"chunked") => Ok(Framing::Chunked),
        (_, []) => Err("a Transfer-Encoding other than `chunked`"),
        _ => Err("both Content-Length and Transfer-Encoding"),
    }
}

fn number(digits: &[u8]) -> Option<u64> {
    let text = str::from_utf8(digits)
        .ok()
        .filter(|it| !it.starts_with('+'))?;
    text.parse::<i64>().ok()?.try_into().ok()
}

/// The fields that only byway may write: they say where a request goes, as whom, and where it ends.
pub const OURS: [&str; 5] = [
    "host",
    "proxy-authorization",
    "proxy-connection",
    "content-length",
    "transfer-encoding",
];

/// Writes the others anew, one to a line. The parser has let no line break into them.
pub fn write_theirs(fields: &[Header<'_>]) -> Vec<u8> {
    let is_ours = |name: &str| OURS.iter().any(|ours| name.eq_ignore_ascii_case(ours));
    let theirs = fields.iter().filter(|field| !is_ours(field.name));
    let parts = theirs.flat_map(|field| [field.name.as_bytes(), b": ", field.value, b"\r\n"]);
    parts.collect::<Vec<_>>().concat()
}

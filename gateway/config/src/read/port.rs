//! Ports and ranges of ports.

use crate::{Diagnostic, PortRange, Protocol, wording::quote};

/// `22`, `443/tcp` or `8000-8100/udp`.
pub fn range(text: &str) -> Result<PortRange, Diagnostic> {
    if text.contains(':') {
        return Err(invalid!(
            "{} has a `:`", quote(text); "write a range as `8000-8100`, and change a port with `to`"
        ));
    }
    let (numbers, name) = text.split_once('/').unzip();
    let protocol = match name.map(|it| it.trim().to_ascii_lowercase()).as_deref() {
        None => None,
        Some("tcp") => Some(Protocol::Tcp),
        Some("udp") => Some(Protocol::Udp),
        Some(_) => return Err(malformed(text)),
    };
    let numbers = numbers.unwrap_or(text);
    let (first, last) = numbers.split_once('-').unwrap_or((numbers, numbers));
    let (first, last) = (first.trim(), last.trim());
    if !is_decimal(first) || !is_decimal(last) {
        return Err(malformed(text));
    }
    let (first, last) = (number(first)?, number(last)?);
    if first > last {
        return Err(invalid!("`{first}-{last}` runs backwards"; "write `{last}-{first}`"));
    }
    Ok(PortRange {
        protocol,
        first,
        last,
    })
}

pub fn number(text: &str) -> Result<u16, Diagnostic> {
    match text.parse() {
        Ok(port @ 1..) if text.starts_with('0') => Err(invalid!(
            "{} has a leading zero, which some programs read as octal", quote(text);
            "write `{port}`"
        )),
        Ok(port @ 1..) => Ok(port),
        _ => Err(invalid!("{} is not a port", quote(text); "write a number from 1 to 65535")),
    }
}

pub fn is_decimal(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_digit())
}

fn malformed(text: &str) -> Diagnostic {
    invalid!(
        "{} is not a port", quote(text);
        "write `22`, `443/tcp` or `8000-8100/udp`, and several as a list"
    )
}

//! Addresses, ranges and names. An error says what was probably meant, and never guesses it.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use idna::AsciiDenyList;
use ipnet::IpNet;

use super::{port, reader::boolean};
use crate::{Destination, Diagnostic, Server, Target, wording::quote};

const MAX_NAME_LEN: usize = 253;
const MAX_LABEL_LEN: usize = 63;
const DNS_PORT: u16 = 53;
const NO_SPACE: &str = "remove it, or write several values as a list: `[a, b]`";

pub fn destination(text: &str) -> Result<Destination, Diagnostic> {
    refuse_url(text)?;
    if text.starts_with('.') {
        return Err(invalid!(
            "{} starts with a dot", quote(text);
            "for every name below a domain, write `\"*.example.com\"`"
        ));
    }
    if let Some((host, port)) = split_port(text)
        && port::is_decimal(port)
    {
        let (whole, host) = (quote(text), quote(host));
        return Err(invalid!(
            "{whole} has a port"; "write {host} alone, and put the port in `ports`"
        ));
    }
    if text == "*" {
        Ok(Destination::Wildcard(String::new()))
    } else if looks_like_address(text) && !text.starts_with('*') {
        cidr(text).map(Destination::Cidr)
    } else if text.contains('*') {
        wildcard(text).map(Destination::Wildcard)
    } else {
        name(text).map(Destination::Name)
    }
}

/// The name after `*.`.
fn wildcard(text: &str) -> Result<String, Diagnostic> {
    match text.strip_prefix("*.") {
        Some(base) if !base.contains('*') => dns_name(base, text),
        _ => Err(invalid!(
            "{} has a `*` that is not the whole first part", quote(text);
            "write `\"*.example.com\"`, which matches every depth below `example.com`"
        )),
    }
}

/// An address with an optional port.
pub fn resolver(text: &str) -> Result<SocketAddr, Diagnostic> {
    if text.contains(['/', '*', ',']) {
        return Err(invalid!(
            "{} is not one resolver", quote(text); "write one address, with an optional `:port`"
        ));
    }
    let Target { server, port } = target(text)?;
    let Server::Address(address) = server else {
        return Err(invalid!(
            "{} is a name", quote(text);
            "write the resolver's address, as in `resolver: 100.100.100.100`"
        ));
    };
    refuse_local(address, "resolver")?;
    Ok(SocketAddr::new(address, port.unwrap_or(DNS_PORT)))
}

pub fn refuse_local(address: IpAddr, what: &str) -> Result<(), Diagnostic> {
    if address.is_loopback() || address.is_unspecified() || address.is_multicast() {
        return Err(invalid!(
            "`{address}` cannot be reached through an exit"; "name a {what} behind the exit"
        ));
    }
    Ok(())
}

pub fn target(text: &str) -> Result<Target, Diagnostic> {
    refuse_url(text)?;
    if text.contains(['/', '*', ',']) {
        return Err(invalid!(
            "{} is not one server", quote(text);
            "write one address or name, with an optional `:port`"
        ));
    }
    let (host, port) = match split_port(text) {
        Some((host, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => {
            (host, Some(port::number(port)?))
        }
        Some(_) => {
            return Err(
                invalid!("what follows the `:` is not a port"; "write a number from 1 to 65535"),
            );
        }
        None => (unbracket(text), None),
    };
    let server = if looks_like_address(host) {
        Server::Address(cidr(host)?.addr())
    } else {
        Server::Name(name(host)?)
    };
    Ok(Target { server, port })
}

/// A range, or a bare address as a range of one.
pub fn cidr(text: &str) -> Result<IpNet, Diagnostic> {
    let (host, length) = text.split_once('/').unzip();
    let host = host.unwrap_or(text);
    let address: IpAddr = host.parse().map_err(|_| not_an_address(text, host))?;
    let net = match length {
        None => IpNet::from(address),
        Some(length) => with_length(address, length).ok_or_else(|| {
            let longest = IpNet::from(address).max_prefix_len();
            invalid!(
                "{} has a bad prefix length", quote(text);
                "write a number from 0 to {longest} after the `/`"
            )
        })?,
    };
    if let IpAddr::V4(plain) = address.to_canonical()
        && address.is_ipv6()
        && let Some(length) = net.prefix_len().checked_sub(96)
    {
        return Err(invalid!(
            "`{text}` is an IPv4-mapped address, which no packet carries";
            "write `{plain}/{length}`"
        ));
    }
    if net != net.trunc() {
        let range = net.trunc();
        return Err(invalid!(
            "`{text}` has host bits set";
            "write `{range}` for the range, or `{address}` for the one address"
        ));
    }
    Ok(net)
}

fn with_length(address: IpAddr, length: &str) -> Option<IpNet> {
    IpNet::new(
        address,
        length.parse().ok().filter(|_| port::is_decimal(length))?,
    )
    .ok()
}

fn not_an_address(text: &str, host: &str) -> Diagnostic {
    let is_address = |text: &str| text.trim().parse::<IpAddr>().is_ok();
    let is_padded =
        |part: &str| part.len() > 1 && part.starts_with('0') && part.parse::<u16>().is_ok();
    if let Some((address, _)) = host.split_once('%')
        && is_address(address)
    {
        return invalid!("{} has a zone id", quote(address); "remove the `%` and what follows it");
    }
    let refuse = |why: &str, fix: &str| invalid!("{} {why}", quote(text); "{fix}");
    if is_address(unbracket(host)) && host.starts_with('[') {
        refuse("is in brackets", "remove them")
    } else if host.split('.').count() == 4 && host.split('.').any(is_padded) {
        let why = "has a leading zero, which some programs read as octal";
        refuse(why, "write the numbers without it")
    } else if host.split_once('-').is_some_and(|it| is_address(it.0)) {
        let fix = "write it as one or more CIDRs, such as `10.0.0.0/24`";
        refuse("is a span of addresses", fix)
    } else if text.contains([' ', '\t']) {
        refuse("has a space in it", NO_SPACE)
    } else {
        let fix = "write one in full, such as `10.0.0.7`, `10.0.0.0/8` or `fd00::/8`";
        refuse("is not an address or a CIDR", fix)
    }
}

pub fn name(text: &str) -> Result<String, Diagnostic> {
    if boolean(text).is_some() {
        return Err(invalid!(
            "{} reads as a YAML boolean", quote(text);
            "write a full name, or add a trailing dot if this is one"
        ));
    }
    dns_name(text, text)
}

/// Lower-case ASCII with no trailing dot, as it appears in a DNS query. Errors quote `written`.
fn dns_name(text: &str, written: &str) -> Result<String, Diagnostic> {
    let refuse = |why: &str, fix: &str| Err(invalid!("{} {why}", quote(written); "{fix}"));
    if text.contains([' ', '\t']) {
        return refuse("has a space in it", NO_SPACE);
    }
    if text.contains('/') {
        return Err(invalid!("found a name with a path, as in a URL"; "write the host name alone"));
    }
    let limit = "a name has at most 253 characters, and 63 between two dots";
    let too_long = || refuse("is too long", limit);
    // Punycode takes quadratic time, so refuse first what cannot possibly fit.
    if text.len() > 4 * MAX_NAME_LEN {
        return too_long();
    }
    let Ok(ascii) = idna::domain_to_ascii_cow(text.as_bytes(), AsciiDenyList::EMPTY) else {
        return refuse("is not a valid international name", "check its spelling");
    };
    let name = ascii.strip_suffix('.').unwrap_or(&ascii);
    if name.len() > MAX_NAME_LEN {
        return too_long();
    }
    for label in name.split('.') {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_';
        if label.is_empty() {
            return refuse("has a dot too many", "remove it");
        } else if label.len() > MAX_LABEL_LEN {
            return too_long();
        } else if !label.bytes().all(is_allowed) {
            return refuse(
                "is not a name, an address or a CIDR",
                "a name has only letters, digits, `-`, `_` and dots",
            );
        } else if label.starts_with('-') || label.ends_with('-') {
            return refuse(
                "has a part that starts or ends with `-`",
                "remove it, or put a space after a list's `-`",
            );
        }
    }
    if name.rsplit('.').next().is_some_and(port::is_decimal) {
        let why = "ends in a number, so it is neither a name nor an address";
        return refuse(why, "check it for a typo");
    }
    Ok(name.to_owned())
}

fn refuse_url(text: &str) -> Result<(), Diagnostic> {
    if text.contains('@') {
        return Err(invalid!("found a URL or a `user@host`"; "write the host name alone"));
    }
    let Some((_, rest)) = text.split_once("://") else {
        return Ok(());
    };
    let host = rest.split(['/', ':', '?', '#']).next().unwrap_or_default();
    let example = name(host).map_or(String::new(), |host| format!(", as in `{host}`"));
    Err(invalid!("found a URL"; "write the host name alone{example}"))
}

fn looks_like_address(text: &str) -> bool {
    let is_numeric = |byte: u8| byte.is_ascii_digit() || b"./-* ".contains(&byte);
    let host = text.split('/').next().unwrap_or(text);
    host.bytes().all(is_numeric) || host.matches(':').count() > 1
}

/// `host:port` or `[address]:port`.
fn split_port(text: &str) -> Option<(&str, &str)> {
    let (host, port) = text.rsplit_once(':')?;
    (!host.contains(':') || unbracket(host) != host).then(|| (unbracket(host), port))
}

fn unbracket(text: &str) -> &str {
    let inner = text.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    let is_address = |inner: &&str| inner.parse::<Ipv6Addr>().is_ok();
    inner.filter(is_address).unwrap_or(text)
}

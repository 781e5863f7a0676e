//! The values of a wg-quick file. An error completes the setting's name, and never quotes the value:
//! a key may have been pasted anywhere.

use std::net::{IpAddr, SocketAddr};

use byway_config::{Server, parse_name};
use ipnet::IpNet;

use super::{Endpoint, Key};

/// What is wrong, and the fix.
pub type Complaint = (&'static str, &'static str);
type Parsed<T> = Result<T, Complaint>;

pub fn key(text: &str) -> Parsed<Key> {
    Key::from_base64(text).ok_or((
        "is not a key",
        "a key is 44 characters of base64, and ends in `=`",
    ))
}

pub fn private_key(text: &str) -> Parsed<Key> {
    let key = Some(key(text)?).filter(|key| *key != Key::default());
    key.map(Key::clamped)
        .ok_or(("is all zeros", "make one with `wg genkey`"))
}

pub fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split([',', ' ', '\t']).filter(|it| !it.is_empty())
}

pub fn prefixes(text: &str) -> Parsed<Vec<IpNet>> {
    let prefix = |item: &str| {
        let bare = item.parse::<IpAddr>().map(IpNet::from);
        bare.or_else(|_| item.parse()).map_err(|_| {
            (
                "is not a list of addresses",
                "write it like `10.0.0.2/32, fd00::2/128`",
            )
        })
    };
    items(text).map(prefix).collect()
}

pub fn port(text: &str) -> Parsed<u16> {
    text.parse()
        .map_err(|_| ("is not a port from 0 to 65535", "correct it"))
}

pub fn mtu(text: &str) -> Parsed<u32> {
    let mtu = text.parse().ok().filter(|mtu| (576..=65_440).contains(mtu));
    mtu.ok_or(("is not a number from 576 to 65440", "correct it"))
}

pub fn seconds(text: &str) -> Parsed<u16> {
    let seconds = if is_off(text) { Ok(0) } else { text.parse() };
    seconds.map_err(|_| {
        (
            "is not `off` or a number of seconds up to 65535",
            "correct it",
        )
    })
}

pub fn mark(text: &str) -> Parsed<u32> {
    let mark = match text.to_ascii_lowercase().strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16),
        None if is_off(text) => Ok(0),
        None => text.parse(),
    };
    mark.map_err(|_| ("is not `off` or a 32-bit number", "correct it"))
}

pub fn is_off(text: &str) -> bool {
    text.eq_ignore_ascii_case("off")
}

pub fn endpoint(text: &str) -> Parsed<Endpoint> {
    let read = || {
        let (host, port) = text.rsplit_once(':')?;
        let server = match (text.parse::<SocketAddr>(), host.parse::<IpAddr>()) {
            (Ok(SocketAddr::V6(zoned)), _) if zoned.scope_id() != 0 => return None,
            (Ok(address), _) => Server::Address(address.ip()),
            // `wg` takes an IPv6 address without its brackets, too.
            (_, Ok(address)) => Server::Address(address),
            _ if host.contains([':', '[']) => return None,
            _ => Server::Name(parse_name(host).ok()?),
        };
        let port = port.parse().ok().filter(|port| *port != 0)?;
        Some(Endpoint { server, port })
    };
    read().ok_or((
        "is not a host and a port",
        "write it like `vpn.example.com:51820` or `[2001:db8::1]:51820`",
    ))
}

//! A proxy's URL. No error repeats any of it, since a password may be anywhere in a malformed one.

use super::address;
use crate::{Diagnostic, Proxy, Scheme, Server};

const EXAMPLE: &str = "as in `http://proxy.corp:3128`";

pub fn url(text: &str) -> Result<Proxy, Diagnostic> {
    if text.contains('@') {
        return Err(diagnostic!(
            INLINE_SECRET: "the URL holds a user name or a password, which all who read the \
             configuration would see";
            "remove them, and add `credentials: {{secret: NAME}}` for a Secret with the keys \
             `username` and `password`, or `credentials: {{file: PATH}}`"
        ));
    }
    let Some((scheme, rest)) = text.split_once("://") else {
        return Err(invalid!(
            "expected a URL"; "start it with `http://`, `https://` or `socks5://`, {EXAMPLE}"
        ));
    };
    let (scheme, default_port) = match scheme.to_ascii_lowercase().as_str() {
        "http" => (Scheme::Http, 80),
        "https" => (Scheme::Https, 443),
        // The proxy is given the name in either case.
        "socks5" | "socks5h" => (Scheme::Socks5, 1080),
        _ => {
            return Err(invalid!(
                "unknown kind of proxy"; "use `http://`, `https://` or `socks5://`"
            ));
        }
    };
    let authority = rest.strip_suffix('/').unwrap_or(rest);
    if authority.contains(['/', '?', '#']) {
        return Err(invalid!(
            "the URL has a path, and byway reads no PAC file"; "name the proxy itself, {EXAMPLE}"
        ));
    }
    if authority.matches(':').count() > 1 && !authority.starts_with('[') {
        return Err(invalid!(
            "the URL has more than one `:` after the host's start";
            "write `host:port`, with an IPv6 address in brackets, and put a password in \
             `credentials`"
        ));
    }
    let target = address::target(authority).map_err(|_| {
        invalid!(
            "the URL's host or port is not valid";
            "write a name or an address, and a port from 1 to 65535, {EXAMPLE}"
        )
    })?;
    if matches!(target.server, Server::Address(it) if it.is_unspecified() || it.is_multicast()) {
        return Err(invalid!(
            "no connection can be made to that address"; "write the proxy's own, {EXAMPLE}"
        ));
    }
    Ok(Proxy {
        scheme,
        server: target.server,
        port: target.port.unwrap_or(default_port),
        credentials: None,
        tls: None,
    })
}

//! Which proxy leads to the API server, by the rules of Go's `httpproxy`, which kubectl uses.
//!
//! kube has rules of its own, and applies none in a pod.

use std::{env, net::IpAddr};

use anyhow::{Context, Result};
use hyper::Uri;
use ipnet::IpNet;

/// `own` is the kubeconfig's `proxy-url`, which `NO_PROXY` does not override.
pub fn choose(own: Option<String>, server: &Uri) -> Result<Option<Uri>> {
    let from_environment = || {
        let name = match server.scheme_str() {
            Some("http") => "HTTP_PROXY",
            _ => "HTTPS_PROXY",
        };
        variable(name).filter(|_| !is_exempt(server, &variable("NO_PROXY").unwrap_or_default()))
    };
    let chosen = own.filter(|url| !url.is_empty()).or_else(from_environment);
    chosen.as_deref().map(parse).transpose()
}

/// Without the brackets of an IPv6 address.
pub(crate) fn host_of(url: &Uri) -> &str {
    url.host().unwrap_or_default().trim_matches(['[', ']'])
}

fn variable(name: &str) -> Option<String> {
    [name.to_owned(), name.to_lowercase()]
        .into_iter()
        .find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()))
}

/// The error does not quote the URL, which may hold a password.
fn parse(text: &str) -> Result<Uri> {
    let scheme = if text.contains("://") { "" } else { "http://" };
    let url = format!("{scheme}{text}").parse::<Uri>().ok();
    let schemes = ["http", "https", "socks5", "socks5h"].map(Some);
    url.filter(|url| schemes.contains(&url.scheme_str()))
        .context("HTTPS_PROXY or the kubeconfig's proxy-url is not an http, https or socks5 URL")
}

fn is_exempt(server: &Uri, no_proxy: &str) -> bool {
    let host = host_of(server).to_lowercase();
    let address = host.parse::<IpAddr>().ok();
    let default_port = match server.scheme_str() {
        Some("http") => 80,
        _ => 443,
    };
    let port = server.port_u16().unwrap_or(default_port).to_string();
    let covers = |entry: &str| {
        if let Ok(range) = entry.parse::<IpNet>() {
            return address.is_some_and(|address| range.contains(&address));
        }
        let name = match entry.rsplit_once(':') {
            Some((name, only)) if entry.parse::<IpAddr>().is_err() => {
                if only != port {
                    return false;
                }
                name.trim_matches(['[', ']'])
            }
            _ => entry,
        };
        if let Some(address) = address {
            return name.parse() == Ok(address);
        }
        match name.strip_prefix("*.").or(name.strip_prefix('.')) {
            Some(parent) => host.ends_with(&format!(".{parent}")),
            None => !name.is_empty() && (host == name || host.ends_with(&format!(".{name}"))),
        }
    };
    let no_proxy = no_proxy.to_lowercase();
    let mut entries = no_proxy.split(',').map(str::trim);
    host == "localhost"
        || address.is_some_and(|address| address.is_loopback())
        || entries.any(|entry| entry == "*" || covers(entry))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_read_as_kubectl_reads_it() {
        for (server, no_proxy, is_direct) in [
            ("10.96.0.1", "", false),
            ("10.96.0.1", "a.example, 10.96.0.0/12,", true),
            ("10.96.0.1", "10.97.0.0/16,.1", false),
            ("10.96.0.1", "10.96.0.1:443", true),
            ("10.96.0.1:6443", "10.96.0.1:443", false),
            ("10.96.0.1", "a.example,*", true),
            ("[fd00::1]:6443", "fd00::1", true),
            ("[fd00::1]:6443", "[fd00::1]:6443", true),
            ("[fd00::1]", "fd00::/64", true),
            ("api.example.com", "Example.com", true),
            ("api.example.com", "*.example.com:443", true),
            ("example.com", ".example.com", false),
            ("badexample.com", "example.com,,", false),
            ("localhost:6443", "", true),
            ("127.0.0.2", "", true),
        ] {
            let url = format!("https://{server}").parse().unwrap();
            assert_eq!(is_exempt(&url, no_proxy), is_direct, "{server} {no_proxy}");
        }
    }

    #[test]
    fn a_proxy_needs_no_scheme_and_a_refusal_hides_its_password() {
        assert_eq!(parse("proxy:3128").unwrap(), "http://proxy:3128");
        let refusal = format!("{:#}", parse("ftp://me:hunter2@proxy").unwrap_err());
        assert!(!refusal.contains("hunter2"), "{refusal}");
    }
}

//! Who may read what over HTTP. The agent shares the node's network, so every pod can dial it.

use std::net::IpAddr;

use derive_more::Display;
use ipnet::IpNet;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    Probe,
    Metrics,
    /// The page and the views, which show who talks to whom.
    Private,
}

#[derive(Clone, Debug, Default)]
pub struct Policy {
    /// Besides the node itself and the API server.
    pub readers: Vec<IpNet>,
    /// Besides `localhost` and addresses. In lower case.
    pub hosts: Vec<String>,
    pub api_servers: Vec<IpAddr>,
    pub needs_tls: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Visit<'a> {
    pub from: IpAddr,
    pub to: IpAddr,
    /// The `Host` header, with no port or brackets.
    pub host: Option<&'a str>,
    pub is_tls: bool,
    /// Whether the certificate that the client was shown is one for `host`.
    pub is_certified_host: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Display)]
pub enum Denial {
    #[display(
        "{_0} may not read this: use `kubectl byway`, or start the agent with --listen on the node's address and --allow-reader {_0} (page.expose and page.readers in the chart)"
    )]
    Stranger(IpAddr),
    #[display(
        "the Host header names another server: use localhost or an address, or start the agent with --allow-host {_0} (page.hosts in the chart)"
    )]
    UnknownHost(String),
    #[display("the request has no valid Host header")]
    NoHost,
    #[display("this is served only over TLS: use https")]
    NotTls,
}

impl Policy {
    pub fn admit(&self, content: Content, visit: &Visit) -> Result<(), Denial> {
        if content == Content::Probe {
            return Ok(());
        }
        let (from, to) = (visit.from.to_canonical(), visit.to.to_canonical());
        // kube-proxy sets `route_localnet`, with which others can reach a loopback address too.
        if to.is_loopback() && !from.is_loopback() {
            return Err(Denial::Stranger(from));
        }
        if content == Content::Private && !self.is_reader(visit) {
            return Err(Denial::Stranger(from));
        }
        // A port-forward arrives on loopback, and has had the API server's TLS.
        if self.needs_tls && !visit.is_tls && !from.is_loopback() {
            return Err(Denial::NotTls);
        }
        let is_public = content == Content::Metrics && !to.is_loopback();
        if !is_public && !self.knows_host(visit) {
            let host = visit.host.ok_or(Denial::NoHost)?;
            return Err(Denial::UnknownHost(host.to_owned()));
        }
        Ok(())
    }

    /// Whether it may learn who talks to whom.
    pub fn is_reader(&self, visit: &Visit) -> bool {
        let from = visit.from.to_canonical();
        from.is_loopback()
            || from == visit.to.to_canonical()
            || self.api_servers.contains(&from)
            || self.readers.iter().any(|net| net.contains(&from))
    }

    /// A web site can point a name of its own at the agent, but not an address or `localhost`.
    fn knows_host(&self, visit: &Visit) -> bool {
        visit.host.is_some_and(|host| {
            let name = host.strip_suffix('.').unwrap_or(host).to_ascii_lowercase();
            visit.is_certified_host
                || name == "localhost"
                || name.parse::<IpAddr>().is_ok()
                || self.hosts.contains(&name)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{Content::*, *};

    const NODE: &str = "192.0.2.2";
    const POD: &str = "10.244.1.2";

    fn visit<'a>(from: &str, to: &str, host: &'a str) -> Visit<'a> {
        Visit {
            from: from.parse().unwrap(),
            to: to.parse().unwrap(),
            host: Some(host),
            is_tls: false,
            is_certified_host: false,
        }
    }

    #[test]
    fn private_content_is_for_the_node_the_api_server_and_listed_readers() {
        let policy = Policy {
            readers: vec!["10.9.0.0/24".parse().unwrap()],
            api_servers: vec!["192.0.2.9".parse().unwrap()],
            ..Policy::default()
        };
        for (from, to, may_read, may_scrape) in [
            ("127.0.0.1", "127.0.0.1", true, true),
            ("::ffff:127.0.0.1", "::ffff:127.0.0.1", true, true),
            ("::1", "::1", true, true),
            (NODE, NODE, true, true),
            ("::ffff:192.0.2.9", "::ffff:192.0.2.2", true, true),
            ("10.9.0.3", NODE, true, true),
            (POD, NODE, false, true),
            (POD, "127.0.0.1", false, false),
            ("192.0.2.9", "127.0.0.1", false, false),
        ] {
            let admits = |content| policy.admit(content, &visit(from, to, NODE)).is_ok();
            assert_eq!(
                [Probe, Metrics, Private].map(admits),
                [true, may_scrape, may_read],
                "{from} to {to}"
            );
        }
    }

    #[test]
    fn a_name_must_be_listed_or_in_the_certificate() {
        let policy = Policy {
            hosts: vec!["api.example.com".to_owned()],
            ..Policy::default()
        };
        for (host, is_known) in [
            ("LocalHost", true),
            ("::1", true),
            ("api.example.com.", true),
            ("localhost.example.com", false),
            ("127.0.0.1.example.com", false),
            ("", false),
        ] {
            for content in [Metrics, Private] {
                let outcome = policy.admit(content, &visit("::1", "::1", host));
                assert_eq!(outcome.is_ok(), is_known, "{host}");
            }
        }
        let certified = Visit {
            is_certified_host: true,
            ..visit(NODE, NODE, "byway.example.com")
        };
        assert_eq!(policy.admit(Private, &certified), Ok(()));
    }

    #[test]
    fn only_probes_and_loopback_go_without_tls() {
        let policy = Policy {
            needs_tls: true,
            ..Policy::default()
        };
        let plain = visit(NODE, NODE, NODE);
        assert_eq!(policy.admit(Probe, &plain), Ok(()));
        assert_eq!(policy.admit(Metrics, &plain), Err(Denial::NotTls));
        assert_eq!(policy.admit(Private, &plain), Err(Denial::NotTls));
        assert_eq!(policy.admit(Private, &visit("::1", "::1", "::1")), Ok(()));
    }
}

//! The flags of `byway agent` that say what it serves over HTTP, and to whom.

use std::net::IpAddr;

use byway_agent::admin::{Listen, Settings};
use byway_config::SecretSource;
use ipnet::IpNet;

#[derive(clap::Args)]
#[group(id = "serving")]
pub struct Args {
    /// Serve /healthz, /readyz and /metrics at IP:PORT, or at :PORT on every address
    #[arg(long, value_name = "ADDR")]
    health_listen: Option<Listen>,
    /// Serve the status page, the JSON API, the probes and the metrics at this address [default: 127.0.0.1:9943]
    #[arg(long, value_name = "ADDR")]
    listen: Option<Listen>,
    /// A client that may read the page and the JSON API, besides this node and the API server; may be repeated
    #[arg(long, value_name = "CIDR", requires = "listen", value_parser = parse_reader)]
    allow_reader: Vec<IpNet>,
    /// A host name under which the page may be opened, besides localhost and the certificate's names; may be repeated
    #[arg(long, value_name = "NAME", value_parser = byway_config::parse_name)]
    allow_host: Vec<String>,
    /// Serve the metrics and the page over TLS, with this kubernetes.io/tls Secret
    #[arg(long, value_name = "NAME", conflicts_with = "config", value_parser = byway_config::parse_name)]
    tls_secret: Option<String>,
    /// Serve the metrics and the page over TLS, with tls.crt and tls.key from this directory
    #[arg(long, value_name = "PATH", conflicts_with = "tls_secret")]
    tls_dir: Option<String>,
}

impl Args {
    pub fn into_settings(self, node_name: String) -> Settings {
        Settings {
            node_name,
            health_listen: self.health_listen,
            listen: self.listen,
            readers: self.allow_reader,
            hosts: self.allow_host,
            tls: (self.tls_secret.map(SecretSource::Secret))
                .or(self.tls_dir.map(SecretSource::File)),
        }
    }
}

fn parse_reader(text: &str) -> Result<IpNet, &'static str> {
    let single = text.parse::<IpAddr>().map(IpNet::from);
    single
        .or_else(|_| text.parse())
        .map_err(|_| "give an address or a range, such as 10.0.0.7 or 10.0.0.0/28")
}

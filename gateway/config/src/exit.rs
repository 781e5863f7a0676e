//! An exit, after it has been read and checked.

use std::{fmt, net::SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{Server, Target, problem::Place};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// The user's device, or the one that byway makes for `wireguard`. Empty for a proxy.
    pub interface: String,
    pub place: Place,
    /// The namespaces whose teams may route through it. Sorted.
    #[serde(default)]
    pub delegate_to: Vec<String>,
    /// What those teams may reach. Sorted.
    #[serde(default)]
    pub allow: Vec<IpNet>,
    /// Whether their routes may say `door: true`.
    #[serde(default)]
    pub delegate_door: bool,
    /// Resolves the names of its routes, and is asked through it.
    #[serde(default)]
    pub resolver: Option<SocketAddr>,
    /// An address, pinged if it has no port. For a proxy: a name or an address, with a port.
    #[serde(default)]
    pub probe: Option<Target>,
    #[serde(default)]
    pub exclusive: bool,
    #[serde(default)]
    pub wireguard: Option<SecretSource>,
    #[serde(default)]
    pub proxy: Option<Proxy>,
}

/// Where something confidential is kept. The configuration never holds the thing itself.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SecretSource {
    /// In the agent's namespace.
    Secret(String),
    /// A file, or a directory with a file for each key.
    File(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proxy {
    pub scheme: Scheme,
    pub server: Server,
    pub port: u16,
    pub credentials: Option<SecretSource>,
    pub tls: Option<SecretSource>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scheme {
    Http,
    Https,
    Socks5,
}

impl Exit {
    /// Whether the two differ at most in where they are written.
    pub fn is_same(&self, other: &Self) -> bool {
        let mut moved = self.clone();
        moved.place = other.place.clone();
        moved == *other
    }

    /// Whether what is known of the health of one holds for the other.
    pub fn is_same_way(&self, other: &Self) -> bool {
        (&self.interface, &self.probe, &self.wireguard, &self.proxy)
            == (
                &other.interface,
                &other.probe,
                &other.wireguard,
                &other.proxy,
            )
    }
}

impl fmt::Display for SecretSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Secret(name) => write!(f, "Secret {name}"),
            Self::File(path) => f.write_str(path),
        }
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = match self.scheme {
            Scheme::Http => "http",
            Scheme::Https => "https",
            Scheme::Socks5 => "socks5",
        };
        let target = Target {
            server: self.server.clone(),
            port: Some(self.port),
        };
        write!(f, "{scheme}://{target}")
    }
}

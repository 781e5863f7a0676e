//! An exit, after it has been read and checked.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use derive_more::Display;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{LabelSelector, Server, Target, problem::Place};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    #[serde(flatten)]
    pub kind: ExitKind,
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
    /// The addresses that servers are to see. Empty: those of the device.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub source: Vec<IpAddr>,
    /// It is a gateway exit's tunnel, which an election keeps to one node.
    #[serde(skip)]
    pub is_elected: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredKind", into = "StoredKind")]
pub enum ExitKind {
    /// A device that is already on the node.
    Interface(String),
    /// A device that byway makes.
    WireGuard {
        device: String,
        source: SecretSource,
    },
    Proxy(Proxy),
    Gateway(Gateway),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gateway {
    pub nodes: LabelSelector,
    /// The one that byway makes on every node.
    pub device: String,
    /// An interface or a WireGuard tunnel on the gateways. `None`: their default uplink.
    pub tunnel: Option<Box<ExitKind>>,
}

/// How format 1 stores an [`ExitKind`].
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct StoredKind {
    interface: String,
    wireguard: Option<SecretSource>,
    proxy: Option<Proxy>,
    #[serde(skip_serializing_if = "Option::is_none")]
    gateway: Option<Gateway>,
}

impl From<StoredKind> for ExitKind {
    fn from(stored: StoredKind) -> Self {
        if let Some(gateway) = stored.gateway {
            return Self::Gateway(gateway);
        }
        match (stored.proxy, stored.wireguard, stored.interface) {
            (Some(proxy), ..) => Self::Proxy(proxy),
            (None, Some(source), device) => Self::WireGuard { device, source },
            (None, None, device) => Self::Interface(device),
        }
    }
}

impl From<ExitKind> for StoredKind {
    fn from(kind: ExitKind) -> Self {
        let mut gateway = None;
        let (interface, wireguard, proxy) = match kind {
            // A release with no gateways finds the device to have no address, and refuses.
            ExitKind::Gateway(it) => (gateway.insert(it).device.clone(), None, None),
            ExitKind::Interface(device) => (device, None, None),
            ExitKind::WireGuard { device, source } => (device, Some(source), None),
            ExitKind::Proxy(proxy) => (String::new(), None, Some(proxy)),
        };
        Self {
            interface,
            wireguard,
            proxy,
            gateway,
        }
    }
}

impl Default for ExitKind {
    fn default() -> Self {
        Self::Interface(String::new())
    }
}

/// Where something confidential is kept. The configuration never holds the thing itself.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
#[serde(rename_all = "lowercase")]
pub enum SecretSource {
    /// In the agent's namespace.
    #[display("Secret {_0}")]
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "lowercase")]
#[display(rename_all = "lowercase")]
pub enum Scheme {
    Http,
    Https,
    Socks5,
}

impl Exit {
    /// The device into which its flows go, unless they go to the relay.
    pub fn device(&self) -> Option<&str> {
        match &self.kind {
            ExitKind::Interface(device) | ExitKind::WireGuard { device, .. } => Some(device),
            ExitKind::Gateway(gateway) => Some(&gateway.device),
            ExitKind::Proxy(_) => None,
        }
    }

    pub fn gateway(&self) -> Option<&Gateway> {
        match &self.kind {
            ExitKind::Gateway(gateway) => Some(gateway),
            _ => None,
        }
    }

    /// A gateway exit's interface or WireGuard tunnel, as an exit of the gateway itself.
    pub fn tunnel_on_gateway(&self) -> Option<Self> {
        Some(Self {
            kind: *self.gateway()?.tunnel.clone()?,
            probe: None,
            is_elected: true,
            ..self.clone()
        })
    }

    /// Where its wg-quick files are, here or on its gateways.
    pub fn wireguard(&self) -> Option<&SecretSource> {
        let tunnel = self.gateway().and_then(|it| it.tunnel.as_deref());
        match tunnel.unwrap_or(&self.kind) {
            ExitKind::WireGuard { source, .. } => Some(source),
            _ => None,
        }
    }

    pub fn proxy(&self) -> Option<&Proxy> {
        match &self.kind {
            ExitKind::Proxy(proxy) => Some(proxy),
            _ => None,
        }
    }

    /// Whether the two differ at most in where they are written.
    pub fn is_same(&self, other: &Self) -> bool {
        let mut moved = self.clone();
        moved.place = other.place.clone();
        moved == *other
    }

    /// Whether what is known of the health of one holds for the other.
    pub fn is_same_way(&self, other: &Self) -> bool {
        // Its connections outlast a change of its nodes.
        let is_same_kind = match self.gateway().zip(other.gateway()) {
            Some((own, other)) => own.tunnel == other.tunnel,
            None => self.kind == other.kind,
        };
        is_same_kind && self.probe == other.probe
    }
}

impl fmt::Display for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let target = Target {
            server: self.server.clone(),
            port: Some(self.port),
        };
        write!(f, "{}://{target}", self.scheme)
    }
}

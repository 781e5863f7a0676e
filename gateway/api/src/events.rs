//! The JSON of `flows -f`. Add fields with defaults, and rename or remove none.

use std::net::SocketAddr;

use byway_config::Protocol;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Batch {
    pub events: Vec<EventRow>,
    /// How many were overwritten before they were read.
    pub lost: u64,
    /// The watcher stayed away too long, or the datapath was made anew: any number may be missing.
    pub interrupted: bool,
    /// The cursor for the next batch.
    pub next: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Opened,
    Closed,
    /// By the node's firewall.
    Blocked,
    /// At or beyond a proxy.
    Failed,
    /// By byway. Also any verdict that only a later version knows.
    #[serde(other)]
    Refused,
}

impl Verdict {
    pub const ALL: [Self; 5] = [
        Self::Opened,
        Self::Closed,
        Self::Refused,
        Self::Blocked,
        Self::Failed,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Opened => "opened",
            Self::Closed => "closed",
            Self::Refused => "refused",
            Self::Blocked => "blocked",
            Self::Failed => "failed",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EventRow {
    pub time: Timestamp,
    pub verdict: Verdict,
    pub protocol: Protocol,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// These two are as the server sees them. A proxy's connections have neither.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub translated_source: Option<SocketAddr>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub translated_destination: Option<SocketAddr>,
    pub pod: Option<String>,
    pub host: Option<String>,
    pub route: String,
    pub exit: String,
    /// A fixed word, and what it means. Both are empty for a flow that opens.
    pub reason: String,
    pub message: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub totals: Option<Totals>,
}

/// Of a flow that has closed.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    pub seconds: f64,
    pub bytes_out: u64,
    pub bytes_in: u64,
}

impl EventRow {
    /// The pod, or else its address.
    pub fn sender(&self) -> String {
        (self.pod.clone()).unwrap_or_else(|| self.source.ip().to_string())
    }

    /// The host's name, or else its address, with the port.
    pub fn receiver(&self) -> String {
        match (&self.host, self.protocol) {
            (Some(host), Protocol::Ping | Protocol::Other) => host.clone(),
            (Some(host), _) => format!("{host}:{}", self.destination.port()),
            (None, Protocol::Ping | Protocol::Other) => self.destination.ip().to_string(),
            (None, _) => self.destination.to_string(),
        }
    }
}

/// What a policy must allow for a first packet to `destination` to pass.
pub fn egress_rule(protocol: Protocol, destination: SocketAddr) -> String {
    let (address, port) = (destination.ip(), destination.port());
    match protocol {
        Protocol::Tcp => format!("TCP port {port} to {address}"),
        Protocol::Udp => format!("UDP port {port} to {address}"),
        // A NetworkPolicy has no word for ICMP.
        Protocol::Ping | Protocol::Other => format!("every protocol to {address}"),
    }
}

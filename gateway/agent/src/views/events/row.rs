//! One event, in words.

use std::{fmt, net::SocketAddr, time::Duration};

use byway_api::relay::Failed;
use byway_config::Protocol;
use byway_ebpf::{
    flow::{generation, seen},
    flow_events::{Event, kind},
    reason::Reason,
};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::views::name_cache::NameCache;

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

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Row {
    pub time: Timestamp,
    pub verdict: Verdict,
    pub protocol: Protocol,
    pub source: SocketAddr,
    pub destination: SocketAddr,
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
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Totals {
    pub seconds: f64,
    pub bytes_out: u64,
    pub bytes_in: u64,
}

impl Row {
    /// `boot` is when the monotonic clock began.
    pub(super) fn of_event(event: &Event, name_cache: &NameCache, boot: Timestamp) -> Self {
        let (source, destination) = (event.tuple.sender(), event.tuple.receiver());
        let protocol = Protocol::from_number(event.tuple.protocol);
        let denial;
        let (verdict, (reason, message)) = match event.kind {
            kind::OPENED => (Verdict::Opened, ("", "")),
            kind::CLOSED => (
                Verdict::Closed,
                ending_of(event, name_cache.is_proxy(event.exit)),
            ),
            kind::BLOCKED => {
                denial = format!(
                    "The node's firewall never let it out; allow {} in the pod's NetworkPolicy.",
                    egress_rule(protocol, destination)
                );
                (Verdict::Blocked, ("firewall", denial.as_str()))
            }
            _ => {
                let reason = Reason::ALL.get(usize::from(event.reason));
                let words = reason.map(|reason| (reason.name(), reason.meaning()));
                (Verdict::Refused, words.unwrap_or_default())
            }
        };
        let route = name_cache.label(event.route);
        Self {
            time: boot + Duration::from_nanos(event.at),
            verdict,
            protocol,
            source,
            destination,
            pod: name_cache.pod(event.generation, source.ip()),
            host: name_cache.host(destination.ip(), &route),
            route,
            exit: name_cache.label(event.exit),
            reason: reason.to_owned(),
            message: message.to_owned(),
            totals: (verdict == Verdict::Closed).then(|| Totals {
                seconds: (event.at.saturating_sub(event.opened) / 1_000_000) as f64 / 1000.0,
                bytes_out: event.bytes_out,
                bytes_in: event.bytes_in,
            }),
        }
    }

    pub(super) fn of_failure(failed: Failed, name_cache: &NameCache) -> Self {
        let (attempt, seconds) = (failed.attempt, i64::try_from(failed.at).unwrap_or(0));
        Self {
            time: Timestamp::from_second(seconds).unwrap_or_default(),
            verdict: Verdict::Failed,
            protocol: Protocol::Tcp,
            source: attempt.source,
            destination: attempt.destination,
            pod: name_cache.pod(generation::UNIDENTIFIED, attempt.source.ip()),
            host: attempt.name().map(str::to_owned),
            route: attempt.route,
            exit: attempt.exit,
            reason: failed.failure.cause.name().to_owned(),
            message: failed.failure.message,
            totals: None,
        }
    }

    /// The pod, or else its address.
    pub fn sender(&self) -> String {
        (self.pod.clone()).unwrap_or_else(|| self.source.ip().to_string())
    }

    /// The host's name, or else its address, with the port.
    pub fn receiver(&self) -> String {
        match (&self.host, self.protocol) {
            (Some(host), Protocol::Ping) => host.clone(),
            (Some(host), _) => format!("{host}:{}", self.destination.port()),
            (None, Protocol::Ping) => self.destination.ip().to_string(),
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
        Protocol::Ping => format!("every protocol to {address}"),
    }
}

fn ending_of(event: &Event, is_proxied: bool) -> (&'static str, &'static str) {
    let finished = seen::FIN | seen::FIN_ACK;
    if event.received & seen::RESET != 0 && is_proxied {
        (
            "relay_reset",
            "The relay reset it, or stopped; a `failed` event says why.",
        )
    } else if event.received & seen::RESET != 0 {
        ("server_reset", "The server reset it.")
    } else if event.sent & seen::RESET != 0 {
        ("sender_reset", "The sender reset it.")
    } else if event.received & finished == finished {
        ("finished", "Both ends closed it.")
    } else if event.at < event.expires {
        (
            "ended",
            "Its route, exit or pod changed, or its port was reused.",
        )
    } else if event.received == 0 {
        ("no_reply", "Nothing came back through the exit.")
    } else {
        ("idle", "It was silent for too long.")
    }
}

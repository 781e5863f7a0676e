//! The lines of `--flow-log`, and its counts. Add fields, and rename or remove none.

use std::{collections::BTreeMap, net::SocketAddr};

use byway_config::Protocol;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::events::{EventRow, Verdict};

/// Further namespaces share [`OTHER_NAMESPACES`], which no true one can be called.
pub const MAX_NAMESPACES: usize = 100;
pub const OTHER_NAMESPACES: &str = "_other";

#[derive(Serialize)]
pub struct Record<'a> {
    pub start: Timestamp,
    pub end: Timestamp,
    pub node: &'a str,
    pub namespace: Option<String>,
    pub pod: Option<String>,
    pub protocol: Protocol,
    pub source: SocketAddr,
    pub name: Option<String>,
    pub destination: SocketAddr,
    pub route: String,
    pub exit: String,
    pub translated_source: Option<SocketAddr>,
    pub translated_destination: Option<SocketAddr>,
    pub bytes_out: u64,
    pub bytes_in: u64,
    pub verdict: Verdict,
    pub reason: String,
}

impl<'a> Record<'a> {
    pub fn of(event: EventRow, node: &'a str) -> Self {
        let totals = event.totals.unwrap_or_default();
        let (namespace, pod) = event
            .pod
            .as_deref()
            .and_then(|it| it.split_once('/'))
            .unzip();
        Self {
            start: event.time - SignedDuration::from_secs_f64(totals.seconds),
            end: event.time,
            node,
            namespace: namespace.map(str::to_owned),
            pod: pod.or(event.pod.as_deref()).map(str::to_owned),
            protocol: event.protocol,
            source: event.source,
            name: event.host,
            destination: event.destination,
            route: event.route,
            exit: event.exit,
            translated_source: event.translated_source,
            translated_destination: event.translated_destination,
            bytes_out: totals.bytes_out,
            bytes_in: totals.bytes_in,
            verdict: event.verdict,
            reason: event.reason,
        }
    }
}

/// A stored format.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// Empty while there is no log.
    pub cursor: String,
    pub written: u64,
    pub lost: u64,
    /// Why the last write failed.
    pub failure: Option<String>,
    pub namespaces: BTreeMap<String, Usage>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    /// By verdict.
    pub flows: BTreeMap<String, u64>,
    pub bytes_out: u64,
    pub bytes_in: u64,
}

/// The entry of `namespace`, in a map that stays small.
pub fn bounded<'a, T: Default>(all: &'a mut BTreeMap<String, T>, namespace: &str) -> &'a mut T {
    let has_room = all.len() < MAX_NAMESPACES || all.contains_key(namespace);
    all.entry(
        if has_room {
            namespace
        } else {
            OTHER_NAMESPACES
        }
        .to_owned(),
    )
    .or_default()
}

impl Progress {
    pub fn count(&mut self, record: &Record<'_>) {
        let usage = bounded(
            &mut self.namespaces,
            record.namespace.as_deref().unwrap_or_default(),
        );
        *usage
            .flows
            .entry(record.verdict.name().to_owned())
            .or_default() += 1;
        usage.bytes_out += record.bytes_out;
        usage.bytes_in += record.bytes_in;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn namespaces_beyond_the_limit_share_one_entry() {
        let mut all = BTreeMap::<_, u32>::new();
        for number in (0..1000).chain([0]) {
            *bounded(&mut all, &number.to_string()) += 1;
        }
        assert_eq!(
            (all.len(), all["0"], all[OTHER_NAMESPACES]),
            (MAX_NAMESPACES + 1, 2, 900)
        );
    }
}

//! Packet counters, kept by nftables so that no load makes them miss one.

use std::sync::atomic::{AtomicU32, Ordering};

use super::Host;

/// Counts packets, and single fragments, as they reach a host.
pub struct Counter {
    host: Host,
    table: String,
}

impl Counter {
    /// `filters` are nftables matches, separated by `;`.
    pub fn new(host: &Host, filters: &str) -> Self {
        Self::with_verdict(host, filters, "accept")
    }

    /// Also answers what it counts with "no route", which no one can mistake for byway's refusal.
    pub(super) fn refusing(host: &Host, filters: &str) -> Self {
        Self::with_verdict(host, filters, "reject with icmpx no-route")
    }

    fn with_verdict(host: &Host, filters: &str, verdict: &str) -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let table = format!("counter{}", MADE.fetch_add(1, Ordering::Relaxed));
        let rules: Vec<_> = filters
            .split(';')
            .map(|filter| format!("{filter} counter name seen {verdict}"))
            .collect();
        // The priority puts the chain before reassembly.
        host.nft(&format!(
            "table inet {table} {{
                counter seen {{ }}
                chain arriving {{
                    type filter hook prerouting priority -500
                    {}
                }}
            }}",
            rules.join("\n")
        ));
        Self {
            host: host.clone(),
            table,
        }
    }

    pub fn packets(&self) -> u64 {
        self.read("packets")
    }

    /// With IP headers.
    pub fn bytes(&self) -> u64 {
        self.read("bytes")
    }

    fn read(&self, unit: &str) -> u64 {
        let listing = format!("nft list counter inet {} seen", self.table);
        let listing = self.host.run(&listing);
        let mut words = listing.split_whitespace();
        words.find(|word| *word == unit);
        let count = words.next().and_then(|count| count.parse().ok());
        count.unwrap_or_else(|| panic!("no count of {unit} in {listing}"))
    }
}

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
        Self::with_actions(host, filters, "", &["counter name seen accept"])
    }

    /// Also answers what it counts with "no route", which no one can mistake for byway's refusal.
    /// It keeps the first packets' headers, for [`describe`](Self::describe).
    pub(super) fn refusing(host: &Host, filters: &str) -> Self {
        let sets = "set first4 { type ipv4_addr . inet_proto . inet_service . inet_service; size 16; flags dynamic; }
            set first6 { type ipv6_addr . inet_proto . inet_service . inet_service; size 16; flags dynamic; }";
        let actions = [
            "add @first4 { ip saddr . meta l4proto . th sport . th dport }",
            "add @first6 { ip6 saddr . meta l4proto . th sport . th dport }",
            "counter name seen reject with icmpx no-route",
        ];
        Self::with_actions(host, filters, sets, &actions)
    }

    /// The sender, protocol and ports of what was refused. ICMP's first "port" is its type and code.
    pub(super) fn describe(&self) -> String {
        let list = |set| {
            self.host
                .run(&format!("nft list set inet {} {set}", self.table))
        };
        ["first4", "first6"].map(list).concat()
    }

    fn with_actions(host: &Host, filters: &str, sets: &str, actions: &[&str]) -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let table = format!("counter{}", MADE.fetch_add(1, Ordering::Relaxed));
        let jumps = filters.split(';').map(|it| format!("{it} jump found\n"));
        // The priority puts the chain before reassembly.
        host.nft(&format!(
            "table inet {table} {{
                counter seen {{ }}
                {sets}
                chain found {{
                    {}
                }}
                chain arriving {{
                    type filter hook prerouting priority -500
                    {}
                }}
            }}",
            actions.join("\n"),
            String::from_iter(jumps)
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

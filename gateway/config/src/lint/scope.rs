//! The senders and ports that a route applies to, in a form that is quick to compare.

use crate::{Host, PortRange, Protocol, Route, ranges::Ranges};

pub struct Scope<'a> {
    route: &'a Route,
    pods: Ranges,
    /// Sorted spans that neither overlap nor touch.
    ports: Vec<(Port, Port)>,
}

type Port = (Protocol, u16);

impl<'a> Scope<'a> {
    pub fn of(route: &'a Route) -> Self {
        let mut ports = Vec::new();
        for protocol in [Protocol::Tcp, Protocol::Udp] {
            let has_it = |range: &&PortRange| range.protocol.is_none_or(|only| only == protocol);
            let ranges = route.ports.iter().filter(has_it);
            ports.extend(ranges.map(|range| ((protocol, range.first), (protocol, range.last))));
        }
        ports.sort_unstable();
        ports.dedup_by(|(first, last), (_, earlier_last)| {
            let joins = *first <= (earlier_last.0, earlier_last.1.saturating_add(1));
            if joins {
                *earlier_last = (*last).max(*earlier_last);
            }
            joins
        });
        Self {
            route,
            pods: route.from.cidrs.iter().copied().collect(),
            ports,
        }
    }

    /// Whether some connection is in both.
    pub fn overlaps(&self, other: &Self) -> bool {
        let share_ports = self.ports.is_empty()
            || other.ports.is_empty()
            || other.ports.iter().any(|(first, last)| {
                self.span_reaching(*first)
                    .is_some_and(|(start, _)| start <= *last)
            });
        share_ports && self.shares_senders(other)
    }

    pub fn shares_senders(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.route.from, &other.route.from);
        let share_host = ours.host != Host::No && theirs.host != Host::No;
        let share_pods = ours.host != Host::Only
            && theirs.host != Host::Only
            && (ours.cidrs.is_empty()
                || theirs.cidrs.is_empty()
                || theirs.cidrs.iter().any(|net| self.pods.overlap(*net)));
        let (our_accounts, their_accounts) = (&ours.service_accounts, &theirs.service_accounts);
        let share_identity = ours.labels.overlaps(&theirs.labels)
            && ours.namespace_selector.overlaps(&theirs.namespace_selector)
            && (our_accounts.is_empty()
                || their_accounts.is_empty()
                || their_accounts.iter().any(|it| self.has_account(it)))
            && (ours.namespaces.is_empty()
                || theirs.namespaces.is_empty()
                || theirs.namespaces.iter().any(|it| self.names(it)));
        (share_host || (share_pods && share_identity))
            && self.route.nodes.overlaps(&other.route.nodes)
    }

    /// Whether every connection in `other` is in this too.
    pub fn covers(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.route.from, &other.route.from);
        let has_host = ours.host != Host::No || theirs.host == Host::No;
        let has_ranges =
            !theirs.cidrs.is_empty() && theirs.cidrs.iter().all(|net| self.pods.cover(*net));
        let has_namespaces =
            !theirs.namespaces.is_empty() && theirs.namespaces.iter().all(|it| self.names(it));
        let has_accounts = !theirs.service_accounts.is_empty()
            && theirs
                .service_accounts
                .iter()
                .all(|it| self.has_account(it));
        let has_pods = theirs.host == Host::Only
            || (ours.host != Host::Only
                && (ours.cidrs.is_empty() || has_ranges)
                && (ours.namespaces.is_empty() || has_namespaces)
                && (ours.service_accounts.is_empty() || has_accounts)
                && ours.namespace_selector.covers(&theirs.namespace_selector)
                && ours.labels.covers(&theirs.labels));
        has_host
            && has_pods
            && self.covers_ports(other)
            && self.route.nodes.covers(&other.route.nodes)
    }

    pub fn covers_ports(&self, other: &Self) -> bool {
        let has_span = |(first, last): &(Port, Port)| {
            self.span_reaching(*first)
                .is_some_and(|(start, end)| start <= *first && *last <= end)
        };
        self.ports.is_empty() || (!other.ports.is_empty() && other.ports.iter().all(has_span))
    }

    fn names(&self, namespace: &String) -> bool {
        self.route.from.namespaces.binary_search(namespace).is_ok()
    }

    fn has_account(&self, account: &String) -> bool {
        self.route
            .from
            .service_accounts
            .binary_search(account)
            .is_ok()
    }

    fn span_reaching(&self, port: Port) -> Option<(Port, Port)> {
        self.ports
            .get(self.ports.partition_point(|(_, last)| *last < port))
            .copied()
    }
}

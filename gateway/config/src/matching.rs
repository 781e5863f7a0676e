//! Which senders, ports and addresses a route matches, and how strong its claim on each is.

use std::{
    collections::{BTreeMap, BTreeSet},
    iter::successors,
    net::IpAddr,
    sync::LazyLock,
};

use ipnet::IpNet;

use crate::{Destination, Host, Mode, PortRange, Protocol, Route, Selector, Server, Standing};

/// The addresses that each name stands for, by [`Route::key_of`].
pub type Answers = BTreeMap<String, BTreeSet<IpAddr>>;

/// Who opens a connection.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Sender {
    Host,
    /// A pod of which only the address is known.
    Pod {
        address: IpAddr,
    },
    KnownPod {
        address: IpAddr,
        namespace: String,
        labels: BTreeMap<String, String>,
        /// This and the next are `None` until the API server has told them.
        namespace_labels: Option<BTreeMap<String, String>>,
        service_account: Option<String>,
    },
}

/// How strongly a route claims an address. The greater wins, and the lower id settles a tie.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Rank {
    is_administrators: bool,
    by_name: bool,
    /// For a name, how much of it is spelt out.
    prefix_len: u8,
    has_from: bool,
    is_sound: bool,
}

impl Rank {
    pub fn of(route: &Route, destination: &Destination) -> Self {
        let (by_name, prefix_len) = match destination {
            Destination::Name(_) => (true, u8::MAX),
            Destination::Wildcard(base) => (true, base.len() as u8),
            Destination::Cidr(net) => (false, net.prefix_len()),
        };
        Self {
            is_administrators: route.team.is_none(),
            by_name,
            prefix_len,
            has_from: route.has_from(),
            is_sound: route.standing != Standing::Broken,
        }
    }

    pub fn is_by_name(self) -> bool {
        self.by_name
    }

    /// An excepted name does not take its address from a matched name that shares it.
    pub fn yields_to_exception(self, by_name: bool) -> bool {
        !(by_name && self.by_name)
    }
}

impl Selector {
    /// `None` if that depends on what is not known of the pod.
    pub fn selects(&self, sender: &Sender) -> Option<bool> {
        let (Sender::Pod { address } | Sender::KnownPod { address, .. }) = sender else {
            return Some(self.host != Host::No);
        };
        let is_in_range =
            self.cidrs.is_empty() || self.cidrs.iter().any(|net| net.contains(address));
        match sender {
            _ if self.host == Host::Only || !is_in_range => Some(false),
            Sender::KnownPod {
                namespace,
                labels,
                namespace_labels,
                service_account,
                ..
            } => {
                let parts = [
                    Some(self.may_select(namespace, labels)),
                    self.takes_namespace(namespace_labels.as_ref()),
                    self.takes_account(namespace, service_account.as_deref()),
                ];
                match parts.contains(&Some(false)) {
                    true => Some(false),
                    false => (!parts.contains(&None)).then_some(true),
                }
            }
            _ => (!self.needs_identity()).then_some(true),
        }
    }

    pub fn takes_namespace(&self, labels: Option<&BTreeMap<String, String>>) -> Option<bool> {
        let selector = &self.namespace_selector;
        labels
            .map(|it| selector.matches(it))
            .or(selector.is_empty().then_some(true))
    }

    pub fn takes_account(&self, namespace: &str, name: Option<&str>) -> Option<bool> {
        let accounts = self
            .service_accounts
            .iter()
            .filter_map(|it| it.split_once('/'));
        let mut names = accounts.filter(|it| it.0 == namespace).map(|it| it.1);
        match name {
            _ if self.service_accounts.is_empty() => Some(true),
            Some(name) => Some(names.any(|it| it == name)),
            None => names.next().is_none().then_some(false),
        }
    }

    /// For a pod of which no more is known.
    pub fn may_select(&self, namespace: &str, labels: &BTreeMap<String, String>) -> bool {
        self.host != Host::Only
            && (self.namespaces.is_empty() || self.namespaces.iter().any(|it| it == namespace))
            && self.labels.matches(labels)
            && self.takes_account(namespace, None) != Some(false)
    }

    pub fn needs_identity(&self) -> bool {
        let takes_all = self.namespaces.is_empty()
            && self.labels.is_empty()
            && self.namespace_selector.is_empty()
            && self.service_accounts.is_empty();
        self.host != Host::Only && !takes_all
    }

    /// Whether it takes some pods and leaves others.
    pub fn tells_pods_apart(&self) -> bool {
        self.needs_identity() || (self.host != Host::Only && !self.cidrs.is_empty())
    }
}

pub fn ports_cover(ports: &[PortRange], protocol: Protocol, port: u16) -> bool {
    ports.is_empty() || ports.iter().any(|range| range.contains(protocol, port))
}

pub fn is_below(name: &str, base: &str) -> bool {
    name.strip_suffix(base)
        .is_some_and(|labels| labels.ends_with('.'))
}

impl Destination {
    pub fn is_name(&self) -> bool {
        !matches!(self, Self::Cidr(_))
    }

    pub fn cidr(&self) -> Option<IpNet> {
        match self {
            Self::Cidr(net) => Some(*net),
            _ => None,
        }
    }

    pub fn exact_name(&self) -> Option<&str> {
        match self {
            Self::Name(name) => Some(name),
            _ => None,
        }
    }

    pub fn wildcard_base(&self) -> Option<&str> {
        match self {
            Self::Wildcard(base) => Some(base),
            _ => None,
        }
    }

    pub fn covers(&self, name: &str) -> bool {
        match self {
            Self::Cidr(_) => false,
            Self::Name(exact) => exact == name,
            Self::Wildcard(base) if base.is_empty() => name.contains('.'),
            Self::Wildcard(base) => is_below(name, base),
        }
    }

    /// The addresses of the known names that it covers.
    fn prefixes(&self, answers: &Answers) -> Vec<IpNet> {
        let candidates = match self {
            Self::Cidr(net) => return vec![*net],
            // `A` is the character after the `@` of a key.
            Self::Name(name) => answers.range(name.clone()..format!("{name}A")),
            Self::Wildcard(_) => answers.range::<String, _>(..),
        };
        let covered = candidates.filter(|(key, _)| self.covers(split_key(key).0));
        let addresses = covered.flat_map(|(_, addresses)| addresses);
        addresses.copied().map(IpNet::from).collect()
    }
}

/// A name may have other addresses behind an exit's resolver, so those are kept apart.
pub fn key(name: &str, exit: Option<&str>) -> String {
    exit.map_or(name.to_owned(), |exit| format!("{name}@{exit}"))
}

/// In the place of a key's exit: pods were told these addresses before their route became virtual.
pub const FORMERLY_REAL: &str = "~real";

/// The name, and the exit whose resolver is asked for it, if any is.
pub fn split_key(key: &str) -> (&str, Option<&str>) {
    key.split_once('@')
        .map_or((key, None), |(name, exit)| (name, Some(exit)))
}

pub fn addresses_of<'a>(key: &str, answers: &'a Answers) -> impl Iterator<Item = IpAddr> + use<'a> {
    answers.get(key).into_iter().flatten().copied()
}

impl Route {
    pub fn key_of(&self, name: &str) -> String {
        key(name, self.resolver.as_deref())
    }

    /// Where the addresses that `to` has had are kept. Its name is empty, so no wildcard covers it.
    pub fn targets_key(&self) -> String {
        key("", Some(&self.id))
    }

    /// The keys of the names that it spells out. Pods resolve an excepted name as usual.
    pub fn keys(&self) -> impl Iterator<Item = String> {
        let matched = self.matches.iter().filter_map(Destination::exact_name);
        let resolved = matched.chain(self.to_server().and_then(Server::name));
        let excepted = self.except.iter().filter_map(Destination::exact_name);
        let keys = resolved.map(|name| self.key_of(name));
        keys.chain(excepted.map(str::to_owned))
    }

    pub fn names_exactly(&self, name: &str) -> bool {
        self.matches.iter().any(|it| it.exact_name() == Some(name))
    }

    pub fn wildcard_bases(&self) -> impl Iterator<Item = &str> {
        self.matches.iter().filter_map(Destination::wildcard_base)
    }

    pub fn excepts(&self, name: &str) -> bool {
        self.except.iter().any(|it| it.covers(name))
    }

    pub fn matches_names(&self) -> bool {
        self.matches.iter().any(Destination::is_name)
    }

    /// An observing route tells pods nothing, so they go on using a name's true addresses.
    pub fn tells_real_addresses(&self) -> bool {
        !self.is_virtual() && self.matches_names()
    }

    /// Whether the addresses under `key` are its own, given that it matches the name. Every resolver's
    /// count, since pods keep what they were told when a route's resolver changes.
    pub fn takes_addresses_of(&self, key: &str) -> bool {
        let (name, exit) = split_key(key);
        (!self.is_virtual() || exit == Some(FORMERLY_REAL)) && !self.excepts(name)
    }

    /// Whether it takes all that its pods send to the internet, in some IP family.
    pub fn is_default_route(&self) -> bool {
        let is_everything = |it: &Destination| it.cidr().is_some_and(|net| net.prefix_len() == 0);
        self.mode == Mode::Enforce
            && self.ports.is_empty()
            && self.matches.iter().any(is_everything)
    }

    /// Whether a pod's own DNS server gives the very answer that this route would.
    pub fn may_leave_answer_to_server(&self) -> bool {
        !self.is_virtual() && self.to.is_none() && self.resolver.is_none()
    }

    /// A rough test, for warnings.
    pub fn may_share_traffic_with(&self, other: &Self) -> bool {
        let overlap = |a: &PortRange, b: &PortRange| a.first <= b.last && b.first <= a.last;
        let (ours, theirs) = (&self.ports, &other.ports);
        let is_shared = |a| theirs.iter().any(|b| overlap(a, b));
        let share_ports = ours.is_empty() || theirs.is_empty() || ours.iter().any(is_shared);
        let (ours, theirs) = (&self.from.namespaces, &other.from.namespaces);
        let is_shared = |namespace| theirs.contains(namespace);
        share_ports && (ours.is_empty() || theirs.is_empty() || ours.iter().any(is_shared))
    }

    /// Whether it may lead to all of `prefix`. A team's may lead only to what its exits allow.
    pub fn allows(&self, prefix: IpNet) -> bool {
        self.team.as_ref().is_none_or(|team| {
            IpNet::aggregate(&team.allow)
                .iter()
                .any(|allowed| allowed.contains(&prefix))
        })
    }

    /// The addresses of `to`.
    pub fn targets(&self, answers: &Answers) -> Vec<IpAddr> {
        match self.to_server() {
            None => Vec::new(),
            Some(Server::Address(address)) => vec![*address],
            Some(Server::Name(name)) => addresses_of(&self.key_of(name), answers).collect(),
        }
    }

    /// Its CIDRs, and the addresses of `to` that pods are or were told for its names.
    pub fn claims(&self, answers: &Answers) -> Vec<(IpNet, Rank)> {
        let cidrs = self
            .matches
            .iter()
            .filter_map(|it| Some((it.cidr()?, Rank::of(self, it))));
        let mut claims = Vec::from_iter(cidrs);
        let mut told = Vec::from_iter(addresses_of(&self.targets_key(), answers));
        told.extend(
            self.targets(answers)
                .into_iter()
                .filter(|_| !self.is_virtual()),
        );
        if !told.is_empty() {
            let names = self.matches.iter().filter(|it| it.is_name());
            let rank = names.map(|it| Rank::of(self, it)).max();
            claims.extend(told.into_iter().filter_map(|it| Some((it.into(), rank?))));
        }
        claims
    }

    /// Every prefix that `except` stands for, and whether that is by name.
    pub fn exceptions(&self, answers: &Answers) -> Vec<(IpNet, bool)> {
        let of = |destination: &Destination| {
            let prefixes = destination.prefixes(answers);
            let by_name = destination.is_name();
            prefixes.into_iter().map(move |prefix| (prefix, by_name))
        };
        self.except.iter().flat_map(of).collect()
    }
}

/// Loopback, link-local, multicast, clouds' metadata servers and the like, which are never captured on any node.
pub fn reserved() -> impl Iterator<Item = IpNet> {
    static PARSED: LazyLock<Vec<IpNet>> =
        LazyLock::new(|| RESERVED.into_iter().flat_map(str::parse).collect());
    PARSED.iter().copied()
}

const RESERVED: [&str; 15] = [
    "0.0.0.0/8",
    "127.0.0.0/8",
    "169.254.0.0/16",
    "224.0.0.0/4",
    "255.255.255.255/32",
    "::/127",
    "::ffff:0:0/96",
    "fe80::/10",
    "ff00::/8",
    // Clouds' metadata and DNS servers that are not link-local, at addresses that mean nothing else.
    "168.63.129.16/32",       // Azure
    "fd00:ec2::/32",          // AWS
    "fd20:ce::254/128",       // Google Cloud
    "fd00:c1::a9fe:a9fe/128", // Oracle Cloud
    "fd00:a9fe:a9fe::1/128",  // Akamai
    "fd00:42::42/128",        // Scaleway
];

/// Whether one of `prefixes` holds `address`. A large cluster has thousands, so it does not try each.
pub fn any_holds(prefixes: &BTreeSet<IpNet>, address: IpAddr) -> bool {
    longest_prefix(address, |bound| prefixes.range(..=bound).next_back()).is_some()
}

/// Of sorted prefixes, the longest that holds `address`. `last_up_to` gives the last that is not above a bound.
pub fn longest_prefix<'a>(
    address: IpAddr,
    last_up_to: impl Fn(IpNet) -> Option<&'a IpNet>,
) -> Option<&'a IpNet> {
    let mut bound = IpNet::from(address);
    loop {
        let prefix = last_up_to(bound)?;
        if prefix.contains(&address) {
            return Some(prefix);
        }
        // An earlier prefix that holds the address holds this one too.
        bound = enclosing(bound).find(|it| it.contains(prefix))?;
    }
}

/// `prefix` and every shorter one that holds it, the longest first.
pub fn enclosing(prefix: IpNet) -> impl Iterator<Item = IpNet> {
    successors(Some(prefix), IpNet::supernet)
}

#[cfg(test)]
mod tests {
    use proptest::{collection::btree_set, prelude::*};

    use super::*;

    /// Few enough that they often nest.
    fn address() -> impl Strategy<Value = IpAddr> {
        (any::<bool>(), any::<u8>()).prop_map(|(is_ipv4, first)| match is_ipv4 {
            true => IpAddr::from([first, 0, 0, 0]),
            false => IpAddr::from((u128::from(first) << 120).to_be_bytes()),
        })
    }

    fn prefix() -> impl Strategy<Value = IpNet> {
        (address(), 0..10_u8)
            .prop_map(|(address, length)| IpNet::new_assert(address, length).trunc())
    }

    proptest! {
        #[test]
        fn any_holds_agrees_with_trying_each(prefixes in btree_set(prefix(), 0..12), address in address()) {
            let wanted = prefixes.iter().any(|prefix| prefix.contains(&address));
            prop_assert_eq!(any_holds(&prefixes, address), wanted);
        }
    }
}

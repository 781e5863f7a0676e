//! What the routes, the names and the node say of each prefix.

use std::{
    collections::BTreeSet,
    net::IpAddr,
    ops::Bound::{Excluded, Included, Unbounded},
    sync::Arc,
};

use byway_config::{
    Addressing,
    matching::{Answers, Rank, enclosing, reserved, split_key},
};
use foldhash::HashMap;
use ipnet::IpNet;

use super::plan::Inputs;
use crate::names::NameIndex;

/// What is said of a prefix, and so of all inside it. The numbers are those of routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Label {
    Claim(u32, Rank),
    Exception { route: u32, by_name: bool },
    Protected,
    Cluster,
}

impl Label {
    pub fn is_by_name(self) -> bool {
        match self {
            Self::Claim(_, rank) => rank.is_by_name(),
            Self::Exception { by_name, .. } => by_name,
            Self::Protected | Self::Cluster => false,
        }
    }
}

/// What the routes make of a name's addresses. Most names under a wildcard are alike.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Class {
    labels: Vec<Label>,
    /// The route that tells pods these addresses.
    teller: Option<usize>,
}

#[derive(Clone, Debug, Default)]
pub struct Labels {
    /// Those that change only with the routes. Sorted.
    fixed: Vec<(IpNet, Label)>,
    pub protected: BTreeSet<IpNet>,
    /// Each address of each name's key, with its class.
    holders: BTreeSet<(IpAddr, u32, Arc<str>)>,
    classes: Vec<Class>,
    class_numbers: HashMap<Class, u32>,
    /// The addresses that several routes tell pods.
    shared: BTreeSet<IpAddr>,
}

impl Labels {
    pub fn new(inputs: &Inputs<'_>, targets: &Answers) -> Self {
        let routes = &inputs.index.routes;
        let mut fixed = Vec::with_capacity(routes.iter().map(|it| it.matches.len()).sum());
        for (route, written) in (0..).zip(routes) {
            let claims = written.claims(targets).into_iter();
            fixed.extend(claims.map(|(prefix, rank)| (prefix, Label::Claim(route, rank))));
            let exceptions = written.except.iter().filter_map(|it| it.cidr());
            fixed.extend(exceptions.map(|prefix| {
                (
                    prefix,
                    Label::Exception {
                        route,
                        by_name: false,
                    },
                )
            }));
        }
        fixed.extend(reserved().map(|prefix| (prefix, Label::Protected)));
        for range in inputs.cluster {
            fixed.extend([Label::Protected, Label::Cluster].map(|label| (range.trunc(), label)));
        }
        // Comparing numbers is much the faster, and they settle the order of IPv4.
        fixed.sort_by_cached_key(|(prefix, _)| match prefix {
            IpNet::V4(net) => u64::from(net.addr().to_bits()) << 8 | u64::from(net.prefix_len()),
            IpNet::V6(_) => u64::MAX,
        });
        let first_of_ipv6 = fixed.partition_point(|(prefix, _)| prefix.addr().is_ipv4());
        fixed[first_of_ipv6..].sort_unstable_by_key(|(prefix, _)| *prefix);
        let mut labels = Self {
            fixed,
            protected: inputs.protected.iter().map(IpNet::trunc).collect(),
            ..Self::default()
        };
        for (key, entry) in inputs.names.iter() {
            labels.follow_name(inputs.index, key, entry.routed().map(|it| (it, true)));
        }
        labels
    }

    /// Takes in whether `key` has each of these addresses.
    pub fn follow_name(
        &mut self,
        index: &NameIndex<'_>,
        key: &str,
        addresses: impl Iterator<Item = (IpAddr, bool)>,
    ) {
        let mut addresses = addresses.peekable();
        if addresses.peek().is_none() {
            return;
        }
        let class = class_of(index, key);
        let number = *self.class_numbers.entry(class).or_insert_with_key(|class| {
            self.classes.push(class.clone());
            self.classes.len() as u32 - 1
        });
        let key: Arc<str> = key.into();
        for (address, has_it) in addresses {
            let holder = (address, number, key.clone());
            let _ = if has_it {
                self.holders.insert(holder)
            } else {
                self.holders.remove(&holder)
            };
            let tellers = BTreeSet::from_iter(self.tellers(address).map(|(route, _)| route));
            let _ = if tellers.len() > 1 {
                self.shared.insert(address)
            } else {
                self.shared.remove(&address)
            };
        }
    }

    /// One holder of each class, for each address in `prefix`. An address may have very many.
    fn samples(&self, prefix: IpNet) -> impl Iterator<Item = (IpAddr, &Class, &str)> {
        let mut from = (prefix.network(), 0, Arc::from(""));
        std::iter::from_fn(move || {
            let (address, class, key) = self.holders.range((Included(&from), Unbounded)).next()?;
            (from.0, from.1) = (*address, class + 1);
            prefix
                .contains(address)
                .then(|| (*address, &self.classes[*class as usize], &**key))
        })
    }

    /// The routes that tell pods `address`, each with a key that has it.
    pub fn tellers(&self, address: IpAddr) -> impl Iterator<Item = (usize, &str)> {
        self.samples(address.into())
            .filter_map(|(_, class, key)| Some((class.teller?, key)))
    }

    pub fn shared(&self) -> impl Iterator<Item = IpAddr> {
        self.shared.iter().copied()
    }

    /// The keys of all names that have an address in `prefix`.
    pub fn keys_within(&self, prefix: IpNet) -> impl Iterator<Item = &str> {
        let holders = self.holders.range((prefix.network(), 0, Arc::from(""))..);
        holders
            .take_while(move |it| prefix.contains(&it.0))
            .map(|it| &*it.2)
    }

    /// In order, the labels of what lies within `region`, and of what encloses it.
    pub fn bearing_on(&self, region: IpNet) -> Vec<(IpNet, Label)> {
        let fixed = |first: IpNet, last: IpNet| {
            let start = self.fixed.partition_point(|it| it.0 < first);
            &self.fixed[start..self.fixed.partition_point(|it| it.0 <= last)]
        };
        let last = IpNet::from(region.broadcast());
        let mut labels = Vec::new();
        for outer in enclosing(region) {
            labels.extend(fixed(outer, outer));
            labels.extend(self.protected.get(&outer).map(|it| (*it, Label::Protected)));
        }
        labels.reverse();
        let outer = labels.len();
        labels.extend(fixed(region, last).iter().skip_while(|it| it.0 == region));
        let inner = self.protected.range((Excluded(region), Included(last)));
        labels.extend(inner.map(|prefix| (*prefix, Label::Protected)));
        for (address, class, _) in self.samples(region) {
            labels.extend(class.labels.iter().map(|label| (address.into(), *label)));
        }
        // This merges the runs, which are sorted.
        labels[outer..].sort_by_key(|(prefix, _)| *prefix);
        labels
    }
}

fn class_of(index: &NameIndex<'_>, key: &str) -> Class {
    let name = split_key(key).0;
    let is_vital = index.scope.is_vital(name);
    let takers = index
        .matching(name)
        .filter(|(route, _)| !is_vital && index.routes[*route].takes_addresses_of(key));
    let claims =
        takers.map(|(route, by)| Label::Claim(route as u32, Rank::of(index.routes[route], &by)));
    let exception = |route| Label::Exception {
        route: route as u32,
        by_name: true,
    };
    let teller = index
        .viewers(name)
        .into_iter()
        .find(|route| route.key_of(name) == key);
    let teller = teller.filter(|route| route.address == Addressing::Real);
    Class {
        labels: claims.chain(index.excepting(name).map(exception)).collect(),
        teller: teller.and_then(|it| {
            index
                .routes
                .iter()
                .position(|route| std::ptr::eq(*route, it))
        }),
    }
}

//! What a sender is told for a name.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use bytemuck::Zeroable;
use byway_config::{Addressing, Proxies, Route, Server, Via, ids::id_of, matching::is_below};
use byway_ebpf::{
    address::family,
    dns::{Answer, PLAIN_VIEW, RECORDS_LEN, RecordSet, digest, rcode, record_type},
};

use super::{Leases, Name, NameIndex, Names};
use crate::{
    endpoints::network::has_family_of,
    exits::{Exits, exit_key},
};

/// For addresses that come from the configuration.
const OWN_TTL: u32 = byway_ebpf::dns::MAX_TTL;
/// A name that ends so, below a wildcard, is most likely a search domain put after another name.
const COMMON_ENDINGS: [&str; 8] = ["com", "net", "org", "io", "edu", "gov", "local", "svc"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Reply {
    Addresses(Told),
    NoSuchName,
    /// Nothing is known.
    Failure,
    /// The response that a server gave leads to no routed name.
    Unchanged,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Told {
    pub addresses: Vec<IpAddr>,
    /// Where they lead.
    pub targets: Vec<IpAddr>,
    pub ttl: u32,
    /// For IPv4 and IPv6: it is not known whether the name has such addresses.
    pub has_failed: [bool; 2],
}

/// All that answers are made from.
pub struct Directory<'a> {
    pub index: NameIndex<'a>,
    pub names: &'a Names,
    pub leases: &'a Leases,
    pub exits: &'a Exits,
}

impl NameIndex<'_> {
    /// The route behind a view. `Some(None)` is the plain view, and `None` one that is no longer there.
    pub fn viewer(&self, name: &str, view: u64) -> Option<Option<&Route>> {
        if view == PLAIN_VIEW {
            Some(None)
        } else {
            let mut viewers = self.viewers(name).into_iter();
            viewers.find(|route| id_of(&route.id) == view).map(Some)
        }
    }

    /// With `to`, a wildcard would answer for any name. A search list must not stop at such a one.
    pub fn must_exist(&self, route: &Route, name: &str) -> bool {
        let mut domains = self.scope.search_domains.iter();
        let is_under_search_domain = domains.any(|domain| is_below(name, domain));
        (route.to.is_none() && !route.lets_proxy_resolve())
            || (is_under_search_domain && !route.names_exactly(name))
            || self.looks_expanded(route, name)
    }

    /// Whether it seems to be a step in a search list, and not the name that is meant.
    fn looks_expanded(&self, route: &Route, name: &str) -> bool {
        let last_label_before = |domain: &str| {
            let labels = name.strip_suffix(domain)?.strip_suffix('.')?;
            Some(labels.rsplit_once('.')?.1)
        };
        let mut domains = self.scope.search_domains.iter();
        let by_search_domain = domains.any(|domain| last_label_before(domain).is_some());
        let mut endings = route.wildcard_bases().filter_map(last_label_before);
        let by_ending = endings.any(|label| COMMON_ENDINGS.contains(&label));
        !route.names_exactly(name) && (by_search_domain || by_ending || name.ends_with(".svc"))
    }
}

impl Directory<'_> {
    pub fn reply(&self, viewer: Option<&Route>, name: &str) -> Reply {
        let resolved = self.reply_as_resolved(viewer, name);
        let Some(route) = viewer.filter(|route| route.lets_proxy_resolve()) else {
            return resolved;
        };
        let own = self.entry(viewer, name);
        let exists = matches!(reply_from(own), Reply::Addresses(_))
            || (own.is_some() && !self.index.must_exist(route, name));
        let targets = match &resolved {
            _ if !exists => return resolved,
            // A tunnel among its exits can forward only the families that the name has.
            Reply::Addresses(told)
                if route.proxies == Proxies::Some && !told.addresses.is_empty() =>
            {
                return resolved;
            }
            Reply::Addresses(told) => told.targets.clone(),
            _ => Vec::new(),
        };
        let mut addresses = self.leases.of(name).to_vec();
        addresses.retain(|address| self.may_forward(route, family::of(*address)));
        if addresses.is_empty() {
            return Reply::Failure;
        }
        let is_leased = |wanted| {
            self.leases
                .of(name)
                .iter()
                .any(|it| family::of(*it) == wanted)
        };
        Reply::Addresses(Told {
            addresses,
            targets,
            ttl: OWN_TTL,
            has_failed: [family::V4, family::V6]
                .map(|it| self.may_forward(route, it) && !is_leased(it)),
        })
    }

    /// The reply that gives a pod the addresses that its own server has just given it.
    pub fn reply_as_heard(&self, viewer: Option<&Route>, mut told: Told) -> Reply {
        told.addresses
            .retain(|it| viewer.is_none_or(|route| self.may_forward(route, family::of(*it))));
        told.ttl = told.ttl.min(OWN_TTL);
        Reply::Addresses(told)
    }

    fn entry(&self, viewer: Option<&Route>, name: &str) -> Option<&Name> {
        self.names.get(&key_of(viewer, name))
    }

    fn reply_as_resolved(&self, viewer: Option<&Route>, name: &str) -> Reply {
        let own = self.entry(viewer, name);
        let mut reply = reply_from(own);
        let Some(route) = viewer else { return reply };
        if let Some(to) = &route.to
            && own.is_some()
            && (matches!(reply, Reply::Addresses(_)) || !self.index.must_exist(route, name))
        {
            reply = match &to.server {
                Server::Address(address) => Reply::Addresses(Told {
                    addresses: vec![*address],
                    targets: vec![*address],
                    ttl: OWN_TTL,
                    ..Told::default()
                }),
                Server::Name(target) => reply_from(self.names.get(&route.key_of(target))),
            };
        }
        // SERVFAIL would end musl's search list before it came to the name that was meant.
        if reply == Reply::Failure && self.index.looks_expanded(route, name) {
            return Reply::NoSuchName;
        }
        let Reply::Addresses(told) = &mut reply else {
            return reply;
        };
        told.addresses
            .retain(|address| self.may_forward(route, family::of(*address)));
        for family in [family::V4, family::V6] {
            told.has_failed[usize::from(family)] &= self.may_forward(route, family);
        }
        if route.address == Addressing::Virtual {
            let mut virtual_ips = self.leases.of(name).to_vec();
            virtual_ips.retain(|it| has_family_of(it, &told.addresses));
            if virtual_ips.is_empty() && !told.addresses.is_empty() {
                return Reply::Failure;
            }
            for real in told
                .addresses
                .iter()
                .filter(|it| !has_family_of(it, &virtual_ips))
            {
                told.has_failed[usize::from(family::of(*real))] = true;
            }
            told.addresses = virtual_ips;
        }
        reply
    }

    /// With every exit down nothing is held back, since a refused connection says more than no address.
    fn may_forward(&self, route: &Route, wanted: u8) -> bool {
        let carries = |family: u8| {
            let mut keys = route.exits().iter().map(|exit| exit_key(exit, family));
            keys.any(|key| self.exits.up.contains_key(&key))
        };
        carries(wanted) || !(carries(family::V4) || carries(family::V6))
    }

    /// The kernel's answers for `name`, by view.
    pub fn answers(&self, name: &str) -> BTreeMap<u64, Answer> {
        let viewers = self.index.viewers(name);
        let carrying = viewers
            .iter()
            .filter(|route| route.via != Via::Direct)
            .map(|route| (id_of(&route.id), Some(*route)));
        let learned = self.names.get(name).and_then(|entry| entry.learned);
        let is_learned = learned.is_some_and(|learned| learned.asker != 0);
        let plain = (is_learned && viewers.iter().all(|route| route.via == Via::Direct))
            .then_some((PLAIN_VIEW, None));
        let answer = |(view, viewer): (u64, Option<&Route>)| {
            let entry = self.entry(viewer, name)?;

            let fresh_until = if entry.is_kept_fresh() {
                Duration::MAX
            } else {
                entry.fresh_until
            };
            let mut answer = Answer {
                fresh_until: fresh_until.as_nanos().try_into().unwrap_or(u64::MAX),
                is_failing: entry.is_failing().into(),
                ..Answer::zeroed()
            };
            match self.reply(viewer, name) {
                Reply::Failure | Reply::Unchanged => return None,
                Reply::NoSuchName => answer.rcode = rcode::NO_SUCH_NAME.into(),
                Reply::Addresses(told) => {
                    (answer.a, answer.aaaa) = (record_set(&told, true), record_set(&told, false))
                }
            }
            Some((view, answer))
        };
        carrying.chain(plain).filter_map(answer).collect()
    }
}

fn reply_from(entry: Option<&Name>) -> Reply {
    match entry {
        Some(entry) if !entry.current.is_empty() || entry.exists == Some(true) => {
            let addresses: Vec<IpAddr> = entry.current.iter().copied().collect();
            Reply::Addresses(Told {
                targets: addresses.clone(),
                addresses,
                ttl: entry.ttl,
                has_failed: entry.has_failed,
            })
        }
        Some(entry) if entry.exists == Some(false) => Reply::NoSuchName,
        _ => Reply::Failure,
    }
}

fn record_set(told: &Told, is_ipv4: bool) -> RecordSet {
    const POINTER_TO_QUESTION: u16 = 0xc00c;
    const CLASS_INTERNET: u16 = 1;
    let (mut set, mut bytes) = (RecordSet::zeroed(), Vec::new());
    for address in told.addresses.iter().filter(|it| it.is_ipv4() == is_ipv4) {
        let (kind, data) = match address {
            IpAddr::V4(address) => (record_type::A, address.octets().to_vec()),
            IpAddr::V6(address) => (record_type::AAAA, address.octets().to_vec()),
        };
        if bytes.len() + 12 + data.len() > RECORDS_LEN {
            set.is_partial = 1;
            break;
        }
        bytes.extend(
            [POINTER_TO_QUESTION, kind, CLASS_INTERNET]
                .map(u16::to_be_bytes)
                .concat(),
        );
        bytes.extend(told.ttl.to_be_bytes());
        bytes.extend((data.len() as u16).to_be_bytes());
        bytes.extend(data);
        set.count += 1;
    }
    set.len = bytes.len() as u16;
    let all = told.addresses.iter().filter(|it| it.is_ipv4() == is_ipv4);
    set.digest = all
        .map(|it| digest((*it).into()))
        .fold(0, u32::wrapping_add);
    set.has_failed = told.has_failed[usize::from(!is_ipv4)].into();
    bytemuck::cast_slice_mut::<u32, u8>(&mut set.bytes)[..bytes.len()].copy_from_slice(&bytes);
    set
}

/// The addresses in one of the kernel's answers.
pub fn addresses_in(answer: &Answer) -> Vec<IpAddr> {
    fn data<const LEN: usize>(set: &RecordSet) -> impl Iterator<Item = [u8; LEN]> {
        let records = bytemuck::cast_slice::<u32, u8>(&set.bytes).chunks_exact(12 + LEN);
        records
            .take(set.count.into())
            .filter_map(|record| record.last_chunk().copied())
    }
    data::<4>(&answer.a)
        .map(IpAddr::from)
        .chain(data::<16>(&answer.aaaa).map(IpAddr::from))
        .collect()
}

/// With no route, it is the plain view's.
pub(crate) fn key_of(viewer: Option<&Route>, name: &str) -> String {
    viewer.map_or(name.to_owned(), |route| route.key_of(name))
}

//! Warnings about names and wildcards.

use std::{collections::HashSet, iter::successors};

use crate::{Addressing, Destination, Host, Mode, Route, Server, Via, report::Report};

/// The names and wildcards of a list.
#[derive(Default)]
pub struct NameSet<'a> {
    exact: HashSet<&'a str>,
    wildcards: HashSet<&'a str>,
    /// The domains that have one of them below.
    above: HashSet<&'a str>,
}

impl<'a> NameSet<'a> {
    pub fn of(destinations: &'a [Destination]) -> Self {
        let mut set = Self::default();
        for destination in destinations {
            match destination {
                Destination::Name(name) => set.exact.insert(name),
                Destination::Wildcard(base) => set.wildcards.insert(base),
                Destination::Cidr(_) => continue,
            };
            set.above.extend(enclosing(destination));
        }
        set
    }

    pub fn is_empty(&self) -> bool {
        self.exact.is_empty() && self.wildcards.is_empty()
    }

    /// Whether it holds every name that `destination` stands for.
    pub fn covers(&self, destination: &Destination) -> bool {
        matches!(destination, Destination::Name(name) if self.exact.contains(name.as_str()))
            || enclosing(destination).any(|base| self.wildcards.contains(base))
    }

    /// Whether it holds some.
    pub fn overlaps(&self, destination: &Destination) -> bool {
        matches!(destination, Destination::Wildcard(base) if self.above.contains(base.as_str()))
            || self.covers(destination)
    }
}

/// The bases of the wildcards that take all of `destination`, the longest first.
pub fn enclosing(destination: &Destination) -> impl Iterator<Item = &str> {
    let longest = match destination {
        Destination::Cidr(_) => None,
        // The bare `*` leaves single labels alone.
        Destination::Name(name) => name.split_once('.').map(|(_, parent)| parent),
        Destination::Wildcard(base) => Some(base.as_str()),
    };
    successors(longest, |base| {
        (!base.is_empty()).then(|| base.split_once('.').map_or("", |(_, parent)| parent))
    })
}

/// What a route asks of DNS that byway cannot always give.
pub fn check(route: &Route, report: &mut Report) {
    let wildcard = route.matches.iter().find(|it| it.wildcard_base().is_some());
    let id = &route.id;
    if route.mode == Mode::Observe {
        if let Some(wildcard) = wildcard {
            let message = diagnostic!(
                INEFFECTIVE_MATCH: "route `{id}`: `{wildcard}` counts nothing, since an `observe` \
                 route leaves DNS alone and so learns no names";
                "list the names in full"
            );
            report.warning(route.place.clone(), message);
        }
        return;
    }

    if route.from.host == Host::No || route.via == Via::Direct || !route.matches_names() {
        return;
    }
    let feature = if wildcard.is_some() {
        "a wildcard"
    } else if route.to.is_some() {
        "`to`"
    } else if route.address == Addressing::Virtual {
        "`address: virtual`"
    } else if route.resolver.is_some() {
        "an exit's `resolver`"
    } else {
        return;
    };
    let message = diagnostic!(
        HOST_LOOKUPS: "route `{id}`: with `from.host`, {feature} needs byway to answer the node's \
         own lookups. It cannot answer those that a cache on the node serves over loopback, that \
         use DNS over TLS or HTTPS, or that go to a DNS pod on the same node; and it answers none \
         if the agent's own resolver is on the node";
        "point the node at a resolver elsewhere, or match the addresses too. If cluster DNS \
         forwards by way of the node, as with `hostNetwork` or a local dnsmasq, the agent's \
         lookups loop and fail: give `--resolver` the server that it forwards to"
    );
    report.warning(route.place.clone(), message);
}

/// The field by which two routes would give a pod different answers for one name, if any.
pub fn differing_answer(a: &Route, b: &Route) -> Option<&'static str> {
    let [ours, theirs] = [a, b].map(Route::to_server);
    if a.address == Addressing::Virtual || b.address == Addressing::Virtual {
        None
    } else if ours != theirs {
        Some("`to`")
    } else if a.resolver != b.resolver && !matches!(ours, Some(Server::Address(_))) {
        Some("resolver")
    } else {
        None
    }
}

//! What the exits in force delegate to one namespace.

use std::collections::{BTreeMap, BTreeSet};

use ipnet::IpNet;

use crate::{
    Config, Destination, Diagnostic, Exit, Host, Mode, Route, Server, Standing, Team, Via,
    merge::{check_real_addresses, rejecting},
    ranges::Ranges,
    read::RouteEntry,
    report::Report,
    wording::{closest, one_of},
};

/// Of the ranges or exits that a message spells out.
const MAX_LISTED: usize = 8;

pub struct Delegation<'a> {
    namespace: &'a str,
    exits: BTreeMap<&'a str, &'a Exit>,
    /// What any of them allows.
    reach: Vec<IpNet>,
}

impl<'a> Delegation<'a> {
    pub fn to(namespace: &'a str, administrator: &'a Config) -> Self {
        let all = administrator.exits.iter().map(|(name, it)| (&**name, it));
        let mut exits: BTreeMap<_, _> = all.collect();
        exits.retain(|_, exit| exit.delegate_to.iter().any(|each| each == namespace));
        let ranges = exits.values().flat_map(|exit| &exit.allow).copied();
        Self {
            namespace,
            reach: IpNet::aggregate(&ranges.collect()),
            exits,
        }
    }

    /// Breaks the entries that ask for more than is delegated.
    pub fn check(&self, entries: &mut [RouteEntry], report: &mut Report) {
        check_real_addresses(entries, |name| self.exit(name), report);
        for entry in entries {
            let mut errors = Vec::new();
            for name in entry.route.exits() {
                if self.exit(name).is_none() {
                    errors.push((&entry.via_place, self.not_delegated(name)));
                }
            }
            if errors.is_empty() {
                let allow = self.allow(&entry.route);
                for net in outside(&entry.route, &allow) {
                    let message = self.not_allowed(net, &entry.route, &allow);
                    let is_matched = entry.route.matches.contains(&Destination::Cidr(net));
                    let place = if is_matched {
                        &entry.route.place
                    } else {
                        &entry.to_place
                    };
                    errors.push((place, message));
                }
            }
            if errors.is_empty() && entry.route.door && !self.opens_door(&entry.route) {
                let why = diagnostic!(
                    NOT_DELEGATED: "`door: true` is ignored, since the explicit proxy goes round \
                     NetworkPolicy";
                    "ask byway's administrator to set `delegateDoor: true` on every exit in `via`, \
                     or remove it"
                );
                report.warning(entry.route.place.clone(), why);
            }
            for (place, message) in errors {
                report.error(place.clone(), message);
                entry.is_broken = true;
            }
        }
    }

    /// Holds a route of the last load against today's delegation: it loses the exits that are
    /// withdrawn, and is no longer good if it reaches too far. False if nothing is left of it.
    pub fn revalidate(&self, route: &mut Route) -> bool {
        if let Via::Exits(names) = &mut route.via {
            names.retain(|name| self.exits.contains_key(name.as_str()));
        }
        let has_way = route.via != Via::Exits(Vec::new());
        if has_way && outside(route, &self.allow(route)).is_empty() {
            return true;
        }
        let is_passthrough = route.via == Via::Direct || route.mode == Mode::Observe;
        *route = rejecting(route.clone());
        !is_passthrough
    }

    /// The route as it is in force: for no pods but those that it may serve, and rejecting no range
    /// that is not delegated. `None` if nothing is left of it.
    pub fn confine(&self, route: &Route) -> Option<Route> {
        let mut route = route.clone().with_exits(|name| self.exit(name));
        route.from.namespaces = self.served_namespaces(&route);
        route.from.host = Host::No;
        route.door &= self.opens_door(&route);
        if route.standing == Standing::Broken {
            let clipped = route.matches.iter().flat_map(|each| match each {
                Destination::Cidr(net) => intersection(&[*net], &self.reach)
                    .into_iter()
                    .map(Destination::Cidr)
                    .collect(),
                Destination::Name(_) => vec![each.clone()],
                Destination::Wildcard(_) => Vec::new(),
            });
            route.matches = clipped.collect::<BTreeSet<_>>().into_iter().collect();
        }
        route.team = Some(Team {
            namespace: self.namespace.to_owned(),
            allow: self.allow(&route),
        });
        (!route.matches.is_empty()).then_some(route)
    }

    /// Its own, and for a shared route each other one to which all its exits are delegated.
    fn served_namespaces(&self, route: &Route) -> Vec<String> {
        let exits = route
            .exits()
            .iter()
            .filter(|_| route.is_shared)
            .filter_map(|name| self.exit(name));
        let delegated = exits.map(|exit| BTreeSet::from_iter(exit.delegate_to.iter().cloned()));
        let mut served = delegated.reduce(|a, b| &a & &b).unwrap_or_default();
        served.insert(self.namespace.to_owned());
        served.into_iter().collect()
    }

    fn opens_door(&self, route: &Route) -> bool {
        let opens = |name: &String| self.exit(name).is_some_and(|exit| exit.delegate_door);
        !route.exits().is_empty() && route.exits().iter().all(opens)
    }

    /// What all the route's exits allow. One with no exit gets all that is delegated.
    fn allow(&self, route: &Route) -> Vec<IpNet> {
        let exits = route.exits().iter().map(|name| self.exit(name));
        exits.fold(self.reach.clone(), |allow, exit| {
            exit.map_or_else(Vec::new, |exit| intersection(&allow, &exit.allow))
        })
    }

    fn exit(&self, name: &str) -> Option<&'a Exit> {
        self.exits.get(name).copied()
    }

    /// The same words whether or not the exit exists.
    fn not_delegated(&self, name: &str) -> Diagnostic {
        let own = self.exits.keys().copied();
        let listed = one_of(&Vec::from_iter(own.clone().take(MAX_LISTED)));
        let why = diagnostic!(
            NOT_DELEGATED: "no exit `{name}` is delegated to namespace `{}`", self.namespace;
            "use {listed}, or ask byway's administrator to list the namespace in the exit's \
             `delegateTo`"
        );
        why.or_guess(closest(name, own.chain(["direct"])))
    }

    fn not_allowed(&self, net: IpNet, route: &Route, allow: &[IpNet]) -> Diagnostic {
        let mut listed = Vec::from_iter(allow.iter().take(MAX_LISTED).map(IpNet::to_string));
        if allow.len() > MAX_LISTED {
            listed.push(format!("and {} more", allow.len() - MAX_LISTED));
        } else if allow.is_empty() {
            listed.push("nothing".to_owned());
        }
        let through = match route.exits() {
            [] => String::new(),
            [only] => format!(" through `{only}`"),
            _ => " through all the exits in `via`".to_owned(),
        };
        diagnostic!(
            OUTSIDE_ALLOW: "`{}` is outside what namespace `{}` may reach{through} ({})",
            Destination::Cidr(net), self.namespace, listed.join(", ");
            "narrow it, or ask byway's administrator to widen `allow`"
        )
    }
}

/// The ranges in `match`, and the address in `to`, that `allow` does not hold in full.
fn outside(route: &Route, allow: &[IpNet]) -> Vec<IpNet> {
    let allow: Ranges = allow.iter().copied().collect();
    let matched = route.matches.iter().filter_map(Destination::cidr);
    let target = route.to_server().and_then(Server::address);
    let all = matched.chain(target.map(IpNet::from));
    all.filter(|net| !allow.cover(*net)).collect()
}

/// Two prefixes either nest or are apart, so what two sets share is the prefixes of each that the
/// other holds in full.
fn intersection(a: &[IpNet], b: &[IpNet]) -> Vec<IpNet> {
    let held = |nets: &[IpNet], by: &[IpNet]| {
        let by: Ranges = by.iter().copied().collect();
        let nets = nets.iter().copied();
        nets.filter(|net| by.cover(*net)).collect::<Vec<_>>()
    };
    IpNet::aggregate(&[held(a, b), held(b, a)].concat())
}

//! Which queries the kernel takes, and from whose view it answers each sender.

use std::collections::{BTreeMap, BTreeSet};

use byway_config::{
    Destination, Host, Mode, OnFailure, Route, Team, Via, ids::id_of, matching::Sender,
};
use byway_ebpf::{
    address::family,
    dns::{EVERY_ROUTE, NameKey, PLAIN_VIEW, Pattern, lookup},
    routing::{Rule, action},
};

use super::{
    evaluate::Audience,
    plan::{Candidate, Group},
};
use crate::names::{NameIndex, REVERSE_ZONES};

/// A pattern whose group is not numbered yet.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NameCoverage {
    pub views: Group,
    pub pattern: Pattern,
}

pub fn compile(index: &NameIndex<'_>) -> BTreeMap<NameKey, NameCoverage> {
    // The namespace, `svc`, and the domain's own.
    let search_labels = 2 + index.scope.cluster_domain.split('.').count() as u16;
    let everything = Destination::Wildcard(String::new());
    let takes_lookups = !index.default_routes().is_empty();
    let enforced = index.routes.iter().filter(|it| it.mode == Mode::Enforce);
    let mentioned: BTreeSet<&Destination> = enforced
        .flat_map(|route| {
            // A team's pattern in another namespace's zone would hide that zone from the check for `autopath`.
            let is_foreign = |destination: &Destination| match (&route.team, destination) {
                (Some(team), Destination::Name(name)) => {
                    name.split('.').count() > usize::from(search_labels) + 1
                        && index.is_the_clusters(name)
                        && !index.is_in_namespace(name, &team.namespace)
                }
                _ => false,
            };
            let all = route.matches.iter().chain(&route.except);
            all.filter(move |it| it.is_name() && !is_foreign(it))
        })
        .chain(takes_lookups.then_some(&everything))
        .collect();
    let has_bare = mentioned.contains(&everything);
    let exit_hosts = index
        .scope
        .exit_hosts
        .iter()
        .filter(|_| has_bare)
        .cloned()
        .map(Destination::Name);
    let reverse = REVERSE_ZONES
        .map(str::to_owned)
        .into_iter()
        .chain(index.scope.own_reverse_zones.iter().cloned());
    let reverse = reverse.filter(|_| takes_lookups).map(Destination::Wildcard);
    let others = Vec::from_iter(exit_hosts.chain(reverse));
    let mut patterns = BTreeMap::new();
    for destination in mentioned.into_iter().chain(&others) {
        // `*` is no label, so it stands for the names that nothing more specific matches.
        let (key, sample, is_bare) = match destination {
            Destination::Cidr(_) => continue,
            Destination::Name(name) => (NameKey::exact(name), name.clone(), false),
            Destination::Wildcard(base) if base.is_empty() => {
                (NameKey::below(base), "*.*".to_owned(), true)
            }
            Destination::Wildcard(base) => (NameKey::below(base), format!("*.{base}"), false),
        };
        let excepting = index
            .excepting(&sample)
            .next()
            .map(|it| id_of(&index.routes[it].id));
        let pattern = Pattern {
            is_bare: is_bare.into(),
            excepted_by: if index.is_needed_by_node(&sample) {
                EVERY_ROUTE
            } else {
                excepting.unwrap_or(0)
            },
            ..Pattern::default()
        };
        let views = views(index, &sample);
        patterns.insert(key, NameCoverage { views, pattern });
    }
    if !patterns
        .values()
        .any(|it| it.views.iter().any(Candidate::captures))
    {
        patterns.clear();
    } else {
        let domain = &index.scope.cluster_domain;
        for zone in [domain, "arpa"].into_iter().filter(|zone| !zone.is_empty()) {
            patterns.entry(NameKey::exact(zone)).or_default();
            patterns.entry(NameKey::below(zone)).or_default();
        }
        let services = NameKey::below(&format!("svc.{domain}"));
        patterns.entry(services).or_default().pattern.search_labels = search_labels;
    }
    if index.routes.iter().any(|route| route.from.host != Host::No) || !patterns.is_empty() {
        let mut vital = NameCoverage::default();
        (vital.pattern.is_vital, vital.pattern.excepted_by) = (1, EVERY_ROUTE);
        for name in &index.scope.vital {
            patterns.insert(NameKey::exact(name), vital.clone());
        }
    }
    patterns
}

impl NameIndex<'_> {
    /// The rule that the kernel has for `audience`'s lookups of `name`.
    pub fn lookup_rule(&self, name: &str, audience: Audience<'_>) -> Option<Rule> {
        views(self, name)
            .iter()
            .find_map(|view| view.rule_for(view.terms().fate_of(audience)))
    }

    /// The view that the kernel would give `sender`, if it would take the query.
    pub fn view_for(&self, name: &str, sender: &Sender) -> Option<u64> {
        let rule = self.lookup_rule(name, Audience::Known(sender))?;
        (rule.action == action::FORWARD).then_some(rule.route)
    }

    /// The first of a response's names that is routed, with its rule. The question comes first, and
    /// then its aliases. A route does not take an alias of a name that it excepts.
    pub fn first_routed<'n>(
        &self,
        chain: &'n [String],
        audience: Audience<'_>,
    ) -> Option<(&'n String, Rule)> {
        let mut excepting = BTreeSet::new();
        for name in chain {
            let is_meant = |rule: &Rule| {
                rule.route != 0
                    && rule.lookup & lookup::ONLY_FORWARDED == 0
                    && !excepting.contains(&rule.route)
            };
            match self.lookup_rule(name, audience).filter(is_meant) {
                Some(rule) => return (rule.action != action::DIRECT).then_some((name, rule)),
                None if self.is_needed_by_node(name) => return None,
                None => excepting.extend(self.excepting(name).map(|it| id_of(&self.routes[it].id))),
            }
        }
        None
    }
}

/// The sender gets the name's own addresses, and the agent learns them. With no agent, the query passes.
pub(super) fn plain_view() -> Rule {
    Rule {
        route: PLAIN_VIEW,
        action: action::FORWARD,
        direct_on_failure: 1,
        lookup: lookup::MAY_PASS,
        ..Rule::default()
    }
}

fn views(index: &NameIndex<'_>, sample: &str) -> Group {
    let plain = plain_view();
    let view = |route: &Route| match &route.via {
        Via::Direct if route.names_exactly(sample) => Rule {
            route: id_of(&route.id),
            ..Rule::default()
        },
        Via::Direct => plain,
        Via::Exits(_) => Rule {
            route: id_of(&route.id),
            action: action::FORWARD,
            lookup: if route.resolver.is_some() {
                lookup::IN_EXIT
            } else {
                u8::from(route.may_leave_answer_to_server()) * lookup::MAY_PASS
            },
            ..Rule::default()
        },
    };
    let excepting = index
        .learners()
        .filter(|route| route.excepts(sample) && !index.is_the_clusters(sample));
    let viewers = index.viewers(sample).into_iter().map(|it| (it, view(it)));
    let resolver_of = |route: &Route| {
        index
            .scope
            .resolvers
            .get_key_value(route.resolver.as_ref()?)
    };
    let forwarded = |route: &Route| match resolver_of(route) {
        None => Rule::default(),
        Some((exit, resolver)) => Rule {
            exits: [id_of(exit), 0, 0, 0],
            to: resolver.ip().into(),
            to_port: resolver.port(),
            route: id_of(&route.id),
            action: action::FORWARD,
            direct_on_failure: (route.on_failure == OnFailure::Direct).into(),
            lookup: lookup::IN_EXIT
                | lookup::ONLY_FORWARDED
                | lookup::to_resolver(family::of(resolver.ip())),
            ..Rule::default()
        },
    };
    let mut default_routes = index.default_routes();
    default_routes.retain(|route| {
        route.from.host != Host::Only && !route.excepts(sample) && index.is_outside(sample)
    });
    let is_tunnelled = !default_routes.is_empty();
    let default_routes = default_routes
        .into_iter()
        .map(|route| (route, forwarded(route)));
    let rules = viewers
        .chain(excepting.map(|route| (route, plain)))
        .chain(default_routes);
    let candidate = |(route, mut rule): (&Route, Rule)| {
        let mut from = route.from.clone();
        // The node must be able to pull an agent's image while none runs.
        if !index.scope.answers_host || rule.lookup & lookup::ONLY_FORWARDED != 0 {
            from.host = (from.host != Host::Only).then_some(Host::No)?;
        }
        // A team could name anything, and must not delay other pods' lookups of it.
        let is_own = |team: &Team| index.is_in_namespace(sample, &team.namespace);
        let mut may_hold = rule.route != PLAIN_VIEW && route.team.as_ref().is_none_or(is_own);
        if !may_hold
            && !is_tunnelled
            && !route.exits().is_empty()
            && route.team.is_some()
            && rule.lookup & lookup::ONLY_FORWARDED == 0
        {
            (may_hold, rule.lookup) = (true, rule.lookup | lookup::NEVER_HOLDS);
        }
        Some(Candidate {
            from,
            ports: Vec::new(),
            is_observer: false,
            may_hold,
            team: None,
            rule,
        })
    };
    rules.filter_map(candidate).collect()
}

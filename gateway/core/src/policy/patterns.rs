//! Which queries the kernel takes, and from whose view it answers each sender.

use std::collections::{BTreeMap, BTreeSet};

use byway_config::{Destination, Host, Mode, Route, Team, Via, ids::id_of, matching::Sender};
use byway_ebpf::{
    dns::{NameKey, PLAIN_VIEW, Pattern},
    routing::{Rule, action},
};

use super::{
    evaluate::Audience,
    plan::{Candidate, Group},
};
use crate::names::NameIndex;

/// A pattern whose group is not numbered yet.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NameCoverage {
    pub views: Group,
    pub pattern: Pattern,
}

pub fn compile(index: &NameIndex<'_>) -> BTreeMap<NameKey, NameCoverage> {
    // The namespace, `svc`, and the domain's own.
    let search_labels = 2 + index.scope.cluster_domain.split('.').count() as u16;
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
        .collect();
    let has_bare = mentioned.contains(&Destination::Wildcard(String::new()));
    let exit_hosts = index.scope.exit_hosts.iter().filter(|_| has_bare);
    let exit_hosts: Vec<Destination> = exit_hosts.cloned().map(Destination::Name).collect();
    let learners = index.learners();
    let mut patterns = BTreeMap::new();
    for destination in mentioned.into_iter().chain(&exit_hosts) {
        // `*` is no label, so it stands for the names that nothing more specific matches.
        let (key, sample, is_bare) = match destination {
            Destination::Cidr(_) => continue,
            Destination::Name(name) => (NameKey::exact(name), name.clone(), false),
            Destination::Wildcard(base) if base.is_empty() => {
                (NameKey::below(base), "*.*".to_owned(), true)
            }
            Destination::Wildcard(base) => (NameKey::below(base), format!("*.{base}"), false),
        };
        let pattern = Pattern {
            is_bare: is_bare.into(),
            ..Pattern::default()
        };
        let views = views(index, &learners, &sample);
        patterns.insert(key, NameCoverage { views, pattern });
    }
    if patterns.values().all(|coverage| coverage.views.is_empty()) {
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
        vital.pattern.is_vital = 1;
        for name in &index.scope.vital {
            patterns.insert(NameKey::exact(name), vital.clone());
        }
    }
    patterns
}

/// A wildcard can take addresses out of a CIDR only if byway sees them go by.
fn learns_exceptions(route: &Route) -> bool {
    route.mode == Mode::Enforce
        && route.matches.iter().any(|it| !it.is_name())
        && route.except.iter().any(|it| it.wildcard_base().is_some())
}

impl NameIndex<'_> {
    fn learners(&self) -> Vec<&Route> {
        let routes = self.routes.iter().copied();
        routes.filter(|route| learns_exceptions(route)).collect()
    }

    /// The view that the kernel would give `sender`, if it would take the query.
    pub fn view_for(&self, name: &str, sender: &Sender) -> Option<u64> {
        let learners = self.learners();
        let rule = views(self, &learners, name)
            .iter()
            .find_map(|view| view.rule_for(view.terms().fate_of(Audience::Known(sender))))?;
        (rule.action == action::FORWARD).then_some(rule.route)
    }
}

fn views(index: &NameIndex<'_>, learners: &[&Route], sample: &str) -> Group {
    // Such a view is a convenience: with no agent, the query passes.
    let plain = Rule {
        route: PLAIN_VIEW,
        action: action::FORWARD,
        direct_on_failure: 1,
        ..Rule::default()
    };
    let view = |route: &Route| match &route.via {
        Via::Direct if route.names_exactly(sample) => Rule::default(),
        Via::Direct => plain,
        Via::Exits(_) => Rule {
            route: id_of(&route.id),
            action: action::FORWARD,
            resolves_in_exit: route.resolver.is_some().into(),
            ..Rule::default()
        },
    };
    let excepting = learners
        .iter()
        .filter(|route| route.excepts(sample) && !index.is_the_clusters(sample));
    let viewers = index.viewers(sample).into_iter().map(|it| (it, view(it)));
    let rules = viewers.chain(excepting.map(|route| (*route, plain)));
    let candidate = |(route, rule): (&Route, Rule)| {
        let mut from = route.from.clone();
        if !index.scope.answers_host {
            from.host = (from.host != Host::Only).then_some(Host::No)?;
        }
        // A team could name anything, and must not delay other pods' lookups of it.
        let is_own = |team: &Team| index.is_in_namespace(sample, &team.namespace);
        let may_hold = rule.route != PLAIN_VIEW && route.team.as_ref().is_none_or(is_own);
        Some(Candidate {
            from,
            ports: Vec::new(),
            is_observer: false,
            may_hold,
            team: None,
            rule,
        })
    };
    let views: Group = rules.filter_map(candidate).collect();
    let captures = views.iter().any(Candidate::captures);
    if captures { views } else { Group::new() }
}

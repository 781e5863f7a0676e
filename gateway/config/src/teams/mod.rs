//! Teams' own routes.
//!
//! Each namespace is read and merged by itself, after the administrator's configuration is settled and
//! with no way to change it. So no team's text bears on the administrator's result, or on another team's.

mod delegation;
mod quota;

use std::collections::{BTreeMap, BTreeSet, HashSet};

use delegation::Delegation;
use quota::{Quota, Usage};

use crate::{
    Config, Diagnostic, LastGood, Route, Service, ServiceSettings, Services,
    last_good::RouteHistory,
    lint, merge,
    problem::Place,
    read,
    read::{TeamText, Written},
    report::Report,
    source::SourceSet,
};

#[derive(Default)]
pub struct Teams {
    pub routes: Vec<Route>,
    pub history: BTreeMap<String, RouteHistory>,
}

/// All that one namespace has written.
#[derive(Default)]
struct Submitted<'a> {
    texts: Vec<&'a TeamText<'a>>,
    services: Vec<&'a Service>,
}

/// `incomplete` holds the sources that could not be fetched or made out, which may be teams'.
pub fn load(
    texts: &[TeamText],
    services: &Services,
    administrator: &Config,
    incomplete: &SourceSet,
    previous: &LastGood,
    report: &mut Report,
) -> Teams {
    let mut by_namespace: BTreeMap<&str, Submitted> = BTreeMap::new();
    for namespace in previous.teams.keys() {
        by_namespace.entry(namespace).or_default();
    }
    for text in texts {
        let submitted = by_namespace.entry(&text.namespace).or_default();
        submitted.texts.push(text);
    }
    for service in services.asking(&services.teams) {
        let submitted = by_namespace.entry(&service.namespace).or_default();
        submitted.services.push(service);
    }
    let mut teams = Teams::default();
    if by_namespace.is_empty() {
        return teams;
    }

    let exits = administrator.exits.values();
    let delegated = exits.flat_map(|exit| &exit.delegate_to);
    let delegated: BTreeSet<&str> = delegated.map(String::as_str).collect();
    let quota = Quota::shared_by(delegated.len());
    let upper_tier = lint::UpperTier::new(administrator);
    let administrator_ids = administrator.routes.iter().map(|it| &*it.id).collect();
    for (namespace, submitted) in by_namespace {
        if !delegated.contains(namespace) {
            let message = diagnostic!(
                NOT_DELEGATED: "no exit is delegated to namespace `{namespace}`, so its routes are \
                 ignored";
                "ask byway's administrator to list the namespace in an exit's `delegateTo`"
            );
            refuse_all(&submitted, &message, report);
            continue;
        }
        let delegation = Delegation::to(namespace, administrator);
        let mut before = previous.teams.get(namespace).cloned().unwrap_or_default();
        before.routes.retain_mut(|it| delegation.revalidate(it));
        let mut written = read_within(&quota, &submitted, &services.settings, report);
        for route in &before.routes {
            if incomplete.covers(&route.place) {
                written.incomplete.add(&route.place);
            }
        }

        delegation.check(&mut written.routes, report);
        let mut history = merge::routes(
            written.routes,
            &written.incomplete,
            &administrator.cluster,
            &before,
            report,
        );
        let mut routes = in_force(&mut history, &delegation, &quota, report);
        qualify(&mut routes, namespace, &administrator_ids);
        for route in &routes {
            merge::report_standing(route, report);
        }
        routes.sort_by(|a, b| a.id.cmp(&b.id));
        upper_tier.check_team(&routes, report);
        teams.routes.append(&mut routes);
        if history != RouteHistory::default() {
            teams.history.insert(namespace.to_owned(), history);
        }
    }
    teams
}

/// A namespace past its quota is refused as a whole and keeps what it had: to cut its text short
/// would let a new route push out a working one.
fn read_within(
    quota: &Quota,
    submitted: &Submitted,
    settings: &ServiceSettings,
    report: &mut Report,
) -> Written {
    let Submitted { texts, services } = submitted;
    let unread = [Usage::of_texts(texts), Usage::of_services(services)];
    let read = quota.check(unread.into_iter().sum()).and_then(|()| {
        let mut written = read::team(texts, quota.text_bytes(), report)?;
        for service in services {
            written
                .routes
                .push(read::service(service, settings, report));
        }
        let usage = written.routes.iter().map(|entry| Usage::of(&entry.route));
        quota.check(usage.sum()).map(|()| written)
    });
    read.unwrap_or_else(|mut why| {
        why.fix = why
            .fix
            .map(|fix| format!("{fix}. Until then, no edit in this namespace applies"));
        refuse_all(submitted, &why, report);
        let mut written = Written::default();
        for text in texts {
            written.incomplete.add(&text.place);
        }
        for service in services {
            written.incomplete.add(&service.place());
        }
        written
    })
}

/// One error for each ConfigMap and each Service.
fn refuse_all(submitted: &Submitted, why: &Diagnostic, report: &mut Report) {
    let configmaps = submitted.texts.iter().map(|text| Place {
        key: None,
        ..text.place.clone()
    });
    let services = submitted.services.iter().map(|service| service.place());
    for place in configmaps.chain(services).collect::<BTreeSet<_>>() {
        report.error(place, why.clone());
    }
}

/// Confines the routes of `history`, and forgets those of which nothing is left. Last good and
/// rejecting routes get only the room that the current ones leave, so edits cannot pile them up.
fn in_force(
    history: &mut RouteHistory,
    delegation: &Delegation,
    quota: &Quota,
    report: &mut Report,
) -> Vec<Route> {
    history.routes.sort_by_key(|route| route.standing);
    let (mut routes, mut used) = (Vec::new(), Usage::default());
    history.routes.retain(|route| {
        let Some(confined) = delegation.confine(route) else {
            return false;
        };
        let with_it = [used, Usage::of(&confined)].into_iter().sum();
        if quota.check(with_it).is_err() {
            let message = diagnostic!(
                OVER_QUOTA: "the namespace's quota has no room to stand in for route `{}`, so its \
                 traffic is not routed", route.name;
                "fix the errors"
            );
            report.warning(route.place.clone(), message);
            return false;
        }
        used = with_it;
        routes.push(confined);
        true
    });
    history.routes.sort_by(|a, b| a.id.cmp(&b.id));
    routes
}

/// Puts the namespace before each id. An administrator's route with a `/` in its name may have that id
/// already, and keeps it.
fn qualify(routes: &mut [Route], namespace: &str, administrator_ids: &HashSet<&str>) {
    for route in &mut *routes {
        route.id = format!("{namespace}/{}", route.id);
    }
    let mut own: HashSet<String> = routes.iter().map(|route| route.id.clone()).collect();
    for route in routes {
        if administrator_ids.contains(route.id.as_str()) {
            while administrator_ids.contains(route.id.as_str()) || !own.insert(route.id.clone()) {
                route.id.push_str("#team");
                route.name.push_str("#team");
            }
        }
    }
}

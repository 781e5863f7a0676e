//! Teams' own routes.
//!
//! Each namespace is read and merged by itself, after the operator's configuration is settled and
//! with no way to change it. So no team's text bears on the operator's result, or on another team's.

mod delegation;
mod quota;

use std::collections::{BTreeMap, BTreeSet, HashSet};

use super::{
    Config, LastGood, Route, Standing,
    last_good::RouteHistory,
    lint, merge,
    read::{self, TeamText, Written},
    report::Report,
    source::SourceSet,
};
use crate::problem::Place;
use delegation::Delegation;
use quota::{Quota, Usage};

#[derive(Default)]
pub struct Teams {
    pub routes: Vec<Route>,
    pub history: BTreeMap<String, RouteHistory>,
}

/// `doubts` holds the sources that could not be fetched or made out, which may be teams'.
pub fn load(
    texts: &[TeamText],
    operator: &Config,
    doubts: &SourceSet,
    previous: &LastGood,
    report: &mut Report,
) -> Teams {
    let mut by_namespace: BTreeMap<&str, Vec<&TeamText>> = BTreeMap::new();
    for namespace in previous.teams.keys() {
        by_namespace.entry(namespace).or_default();
    }
    for text in texts {
        by_namespace.entry(&text.namespace).or_default().push(text);
    }
    let mut teams = Teams::default();
    if by_namespace.is_empty() {
        return teams;
    }

    let exits = operator.exits.values();
    let delegated: BTreeSet<&str> = exits
        .flat_map(|exit| &exit.delegate_to)
        .map(String::as_str)
        .collect();
    let quota = Quota::shared_by(delegated.len());
    let upper_tier = lint::UpperTier::new(operator);
    let operator_ids = operator.routes.iter().map(|route| &*route.id).collect();
    for (namespace, texts) in by_namespace {
        if !delegated.contains(namespace) {
            let message = format!(
                "no exit is delegated to namespace `{namespace}`, so this ConfigMap is ignored; ask \
                 byway's operator to list the namespace in an exit's `delegateTo`"
            );
            refuse_all(&texts, &message, report);
            continue;
        }
        let delegation = Delegation::to(namespace, operator);
        let mut before = previous.teams.get(namespace).cloned().unwrap_or_default();
        before.routes.retain_mut(|route| delegation.review(route));
        let mut written = read_within(&quota, &texts, report);
        for route in before
            .routes
            .iter()
            .filter(|route| doubts.covers(&route.place))
        {
            written.doubts.add(&route.place);
        }

        delegation.check(&mut written.routes, report);
        let mut history = merge::routes(
            written.routes,
            &written.doubts,
            &operator.cluster,
            &before,
            report,
        );
        let mut routes = in_force(&mut history, &delegation, &quota, report);
        qualify(&mut routes, namespace, &operator_ids);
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
fn read_within(quota: &Quota, texts: &[&TeamText], report: &mut Report) -> Written {
    let read = quota.check(Usage::of_texts(texts)).and_then(|()| {
        let written = read::team(texts, quota.text_bytes(), report)?;
        let usage = written.routes.iter().map(|entry| Usage::of(&entry.route));
        quota.check(usage.sum()).map(|()| written)
    });
    read.unwrap_or_else(|why| {
        refuse_all(
            texts,
            &format!("{why}. Until then, no edit in this namespace applies"),
            report,
        );
        let mut written = Written::default();
        for text in texts {
            written.doubts.add(&text.place);
        }
        written
    })
}

/// One error for each ConfigMap.
fn refuse_all(texts: &[&TeamText], message: &str, report: &mut Report) {
    let configmaps = texts.iter().map(|text| Place {
        key: None,
        ..text.place.clone()
    });
    for place in configmaps.collect::<BTreeSet<_>>() {
        report.error(place, message);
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
    history.routes.sort_by_key(|route| {
        (
            route.standing == Standing::Broken,
            route.standing == Standing::LastGood,
        )
    });
    let (mut routes, mut used) = (Vec::new(), Usage::default());
    history.routes.retain(|route| {
        let Some(confined) = delegation.confine(route) else {
            return false;
        };
        let with_it = [used, Usage::of(&confined)].into_iter().sum();
        if quota.check(with_it).is_err() {
            let message = format!(
                "the namespace's quota has no room to stand in for route `{}`, so its traffic is \
                 not routed; fix the errors",
                route.name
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

/// Puts the namespace before each id. An operator's route with a `/` in its name may have that id
/// already, and keeps it.
fn qualify(routes: &mut [Route], namespace: &str, operator_ids: &HashSet<&str>) {
    for route in &mut *routes {
        route.id = format!("{namespace}/{}", route.id);
    }
    let mut own: HashSet<String> = routes.iter().map(|route| route.id.clone()).collect();
    for route in routes {
        if operator_ids.contains(route.id.as_str()) {
            while operator_ids.contains(route.id.as_str()) || !own.insert(route.id.clone()) {
                route.id.push_str("#team");
                route.name.push_str("#team");
            }
        }
    }
}

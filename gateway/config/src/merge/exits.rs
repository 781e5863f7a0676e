//! Which definition of each exit is in force.

use std::collections::BTreeMap;

use crate::{
    Exit, LastGood, Route,
    read::{ExitEntry, Written},
    report::Report,
    source::SourceSet,
};

type Exits = BTreeMap<String, Exit>;

pub fn merge(written: &Written, previous: &LastGood, report: &mut Report) -> Exits {
    let mut by_name: BTreeMap<&str, Vec<&ExitEntry>> = BTreeMap::new();
    for entry in &written.exits {
        by_name.entry(&entry.name).or_default().push(entry);
    }
    let mut exits = Exits::new();
    for (name, entries) in &by_name {
        let agreed = agreed(name, entries, report);
        let is_all_valid = entries.iter().all(|entry| entry.exit.is_some());
        let last_good = previous.exits.get(*name);
        match (agreed, last_good) {
            // A stray second definition must not take over from one that is being edited.
            (Some(exit), last_good)
                if is_all_valid || last_good.is_none_or(|last| last.is_same(exit)) =>
            {
                exits.insert((*name).to_owned(), exit.clone());
            }
            (_, Some(last_good)) => keep(name, last_good, &mut exits, report),
            (_, None) => {}
        }
    }
    for (name, exit) in &previous.exits {
        if !by_name.contains_key(name.as_str()) && written.incomplete.covers(&exit.place) {
            keep(name, exit, &mut exits, report);
        }
    }
    exits
}

/// Keeps the exits that were edited away from under a last good route, which would otherwise be in
/// force only in name. An exit whose whole source is deleted stays deleted, and teams lose theirs
/// at once.
pub fn keep_for(
    routes: &[Route],
    exits: &mut Exits,
    present: &SourceSet,
    previous: &LastGood,
    report: &mut Report,
) {
    for name in routes.iter().flat_map(Route::exits) {
        if !exits.contains_key(name)
            && let Some(exit) = previous.exits.get(name)
            && present.covers(&exit.place)
        {
            let undelegated = Exit {
                delegate_to: Vec::new(),
                allow: Vec::new(),
                delegate_door: false,
                ..exit.clone()
            };
            keep(name, &undelegated, exits, report);
        }
    }
}

/// The definition that all the valid entries share.
fn agreed<'a>(name: &str, entries: &[&'a ExitEntry], report: &mut Report) -> Option<&'a Exit> {
    let mut valid = entries.iter().filter_map(|entry| entry.exit.as_ref());
    let first = valid.next()?;
    let mut agreed = Some(first);
    for other in valid.filter(|other| !first.is_same(other)) {
        let message = diagnostic!(
            CONFLICTING_EXIT: "exit `{name}` is defined differently in {}", first.place;
            "make the two the same, or rename one"
        );
        report.error(other.place.clone(), message);
        agreed = None;
    }
    agreed
}

fn keep(name: &str, exit: &Exit, exits: &mut Exits, report: &mut Report) {
    let message = diagnostic!(
        LAST_KNOWN_GOOD: "exit `{name}` keeps its last good version until the errors are fixed"
    );
    report.warning(exit.place.clone(), message);
    exits.insert(name.to_owned(), exit.clone());
}

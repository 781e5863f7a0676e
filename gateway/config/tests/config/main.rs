//! The configuration reader, through `load`.

mod docs;
mod edits;
mod errors;
mod exit_kinds;
mod limits;
mod manifests;
mod merging;
mod names;
mod properties;
mod schema;
mod selectors;
mod services;
mod spelling;
mod team_properties;
mod teams;
mod warnings;

use byway_config::{
    Config, LastGood, Loaded, Origin, Source, Standing,
    codes::*,
    load, load_with_teams,
    problem::{Code, Place, Severity},
};

/// Defines the exits `t` and `u`, in a file of their own.
fn exits() -> Source {
    file(
        "exits.yaml",
        "exits: {t: {interface: tun0}, u: {interface: tun1}}",
    )
}

fn file(path: &str, text: &str) -> Source {
    Source {
        origin: Origin::File { path: path.into() },
        text: text.into(),
    }
}

fn key(name: &str, key: &str, text: &str) -> Source {
    key_in("byway", name, key, text)
}

fn key_in(namespace: &str, name: &str, key: &str, text: &str) -> Source {
    Source {
        origin: Origin::ConfigMap {
            namespace: namespace.into(),
            name: name.into(),
            key: key.into(),
        },
        text: text.into(),
    }
}

fn fresh(sources: &[Source]) -> Loaded {
    load(sources, &[], &LastGood::default())
}

/// Loads `text` as the file `f`, beside [`exits`].
fn read(text: &str) -> Loaded {
    fresh(&[exits(), file("f", text)])
}

/// A document with one route for each item, each on its own line from line 2.
fn routes(items: &[&str]) -> String {
    let lines: Vec<String> = items
        .iter()
        .map(|item| format!("  - {{{item}}}\n"))
        .collect();
    format!("routes:\n{}", lines.concat())
}

fn messages(loaded: &Loaded, severity: Severity) -> Vec<String> {
    let problems = loaded
        .problems
        .iter()
        .filter(|problem| problem.severity == severity);
    problems.map(ToString::to_string).collect()
}

fn errors(loaded: &Loaded) -> Vec<String> {
    messages(loaded, Severity::Error)
}

fn codes(loaded: &Loaded, severity: Severity) -> Vec<Code> {
    let problems = loaded.problems.iter().filter(|it| it.severity == severity);
    problems.map(|problem| problem.code.clone()).collect()
}

#[track_caller]
fn assert_code(loaded: &Loaded, code: Code) {
    let codes = codes(loaded, Severity::Error);
    assert!(codes.contains(&code), "no {code} in {:#?}", loaded.problems);
}

/// For where the words are the point: a place, a suggestion or a figure.
#[track_caller]
fn assert_error(loaded: &Loaded, part: &str) {
    let errors = errors(loaded);
    assert!(
        errors.iter().any(|error| error.contains(part)),
        "no {part:?} in {errors:#?}"
    );
}

fn standings(loaded: &Loaded) -> Vec<(&str, Standing)> {
    let routes = loaded.config.routes.iter();
    routes
        .map(|route| (route.id.as_str(), route.standing))
        .collect()
}

fn without_places(mut config: Config) -> Config {
    let routes = config.routes.iter_mut().map(|route| &mut route.place);
    for place in routes.chain(config.exits.values_mut().map(|exit| &mut exit.place)) {
        *place = Place::default();
    }
    config
}

//! What holds for any text.

use std::collections::BTreeSet;

use byway_config::{Route, Via};
use proptest::{prelude::*, sample::select, test_runner::RngSeed};

use super::*;

pub fn token_soup() -> impl Strategy<Value = String> {
    let tokens = [
        "routes",
        "exits",
        "cluster",
        "match",
        "via",
        "kind: ConfigMap",
        "t",
        "10.0.0.0/8",
        "é",
        ": ",
        ":",
        "- ",
        "\n",
        "\n  ",
        "\r",
        "\t",
        " ",
        "[",
        "]",
        "{",
        "}",
        ",",
        "\"",
        "'",
        "\\",
        "&a ",
        "*a",
        "<<",
        "!",
        "!!",
        "|",
        ">",
        "? ",
        "#",
        "%",
        "---",
        "...",
        "\u{feff}",
        "\u{85}",
    ];
    prop::collection::vec(select(tokens.to_vec()), 0..40).prop_map(|tokens| tokens.concat())
}

/// Routes from so few parts that they often clash, and are often broken.
pub fn clashing_routes() -> impl Strategy<Value = String> {
    let parts = [
        select(vec!["", "", "", "name: x,", "name: a.example,", "nmae: x,"]),
        select(vec![
            "match: a.example,",
            "match: [b.example, a.example],",
            "match: [a..b, b.example],",
            "mtach: a.example,",
        ]),
        select(vec!["", "", "ports: 22,", "ports: 80,", "ports: x,"]),
        select(vec![
            "via: t",
            "via: t",
            "via: [v, u]",
            "via: direct",
            "via: v",
        ]),
    ];
    let rest = select(vec![
        "",
        "",
        "exits: {v: {interface: a}}",
        "exits: {v: {interface: b}}",
        "exits: {v: }",
        "[",
    ]);
    (prop::collection::vec(parts, 0..4), rest).prop_map(|(items, rest)| {
        let items: Vec<String> = items.iter().map(|parts| parts.join(" ")).collect();
        routes(&items.iter().map(String::as_str).collect::<Vec<_>>()) + rest
    })
}

pub fn assert_well_formed(loaded: &Loaded) {
    let Config { routes, exits, .. } = &loaded.config;
    assert!(routes.is_sorted_by(|a, b| a.id < b.id), "{routes:#?}");
    for route in routes {
        assert!(!route.matches.is_empty() && route.id.ends_with(&format!("/{}", route.name)));
        if let Via::Exits(names) = &route.via {
            assert_eq!(names.is_empty(), route.standing == Standing::Broken);
            assert!(names.iter().all(|name| exits.contains_key(name)));
        }
        assert!(route.standing == Standing::Current || !errors(loaded).is_empty());
    }
}

fn ids(loaded: &Loaded) -> BTreeSet<(&str, bool)> {
    standings(loaded)
        .into_iter()
        .map(|(id, standing)| (id, standing == Standing::Broken))
        .collect()
}

#[test]
fn a_broken_entry_falls_back_on_the_same_one_of_two_equal_routes_each_time() {
    let both = "match: [b.example, a.example], via: t";
    let edit = |before: &Loaded, one: &str, two: &[&str]| {
        let sources = [
            exits(),
            key("c", "one", &routes(&[one])),
            key("c", "two", &routes(two)),
        ];
        load(&sources, &[], &before.last_good)
    };
    let named = edit(&fresh(&[]), &format!("name: a.example, {both}"), &[]);
    let mut loaded = edit(
        &named,
        both,
        &["name: a.example, match: a.example, ports: x, via: t"],
    );
    for _ in 0..3 {
        loaded = edit(
            &loaded,
            &format!("ports: x, {both}"),
            &["mtach: a.example, via: t"],
        );
        assert_eq!(
            ids(&loaded),
            [("c/a.example", false), ("c/b.example", false)].into()
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_text_loads(text in prop_oneof![any::<String>(), token_soup()]) {
        assert_well_formed(&read(&text));
    }

    #[test]
    fn any_value_loads(value in prop_oneof![any::<String>(), "[0-9a-f:./%*\\[\\]é -]{0,20}"]) {
        let value = serde_json::to_string(&value).unwrap();
        let fields = ["name", "match", "ports", "to", "via"].map(|field| format!("{field}: {value}"));
        assert_well_formed(&read(&routes(&[&fields.join(", ")])));
    }

    #[test]
    fn a_breaking_edit_drops_no_working_route(
        text in clashing_routes(),
        line in 1..4usize,
        (old, new) in select(vec![("match", "mtach"), (".example", "..example"), ("{", "{ports: [x], "), ("name", "nmae")]),
    ) {
        let before = read(&text);
        // A copy would rightly take a name that the edit frees.
        prop_assume!(!codes(&before, Severity::Error).contains(&DUPLICATE_ROUTE));
        let mut lines: Vec<String> = text.lines().map(str::to_owned).collect();
        if let Some(line) = lines.get_mut(line).filter(|line| line.starts_with("  -")) {
            *line = line.replace(old, new);
        }
        let after = load(&[exits(), file("f", &lines.join("\n"))], &[], &before.last_good);
        for old in before.config.routes.iter().filter(|it| it.standing != Standing::Broken) {
            let mut routes = after.config.routes.iter();
            let is_same = |new: &Route| (&new.matches, &new.ports, &new.via) == (&old.matches, &old.ports, &old.via);
            prop_assert!(routes.any(is_same), "{old:?}");
        }
    }

    #[test]
    fn edits_settle_whatever_the_order_of_sources(edits in prop::collection::vec([clashing_routes(), clashing_routes()], 1..4)) {
        let mut last_good = LastGood::default();
        for [one, two] in &edits {
            let mut sources = [exits(), key("c", "one", one), key("c", "two", two)];
            let loaded = load(&sources, &[], &last_good);
            assert_well_formed(&loaded);
            sources.reverse();
            prop_assert_eq!(&load(&sources, &[], &last_good), &loaded);
            let again = load(&sources, &[], &loaded.last_good);
            prop_assert_eq!(ids(&again), ids(&loaded));
            prop_assert_eq!(without_places(again.config), without_places(loaded.config));
            last_good = loaded.last_good;
        }
    }
}

//! Several sources, and the ids of their routes.

use Standing::{Broken, Current};

use super::*;

#[test]
fn an_id_starts_with_the_file_s_or_the_configmap_s_name() {
    let loaded = fresh(&[
        exits(),
        file(
            "/etc/byway/a.yaml",
            &routes(&["match: 192.0.2.0/24, via: t"]),
        ),
        key(
            "git",
            "one",
            &routes(&["name: ssh, match: a.example, via: t"]),
        ),
        key("git", "two", &routes(&["match: B.example., via: t"])),
        key("git", "empty", ""),
    ]);
    assert_eq!(loaded.problems, []);
    assert_eq!(
        standings(&loaded),
        [
            ("a.yaml/192.0.2.0/24", Current),
            ("git/b.example", Current),
            ("git/ssh", Current)
        ]
    );
}

#[test]
fn unnamed_routes_with_one_first_match_keep_their_ids_in_any_order() {
    let mut items = [
        "match: a.example, ports: [443, 80], via: t",
        "match: a.example, ports: 22, via: u",
        "match: a.example, from: {cidrs: 10.1.0.0/16, host: true}, via: u",
    ];
    let forwards = read(&routes(&items));
    items.reverse();
    assert_eq!(forwards.problems, []);
    assert_eq!(
        standings(&forwards),
        [
            ("f/a.example:22", Current),
            ("f/a.example:80,443", Current),
            ("f/a.example@10.1.0.0/16+host", Current)
        ]
    );
    assert_eq!(
        without_places(forwards.config),
        without_places(read(&routes(&items)).config)
    );
}

#[test]
fn a_default_name_yields_to_an_explicit_one() {
    let loaded = read(&routes(&[
        "match: a.example, via: t",
        "name: a.example, match: b.example, via: t",
    ]));
    assert_eq!(
        standings(&loaded),
        [("f/a.example", Current), ("f/a.example#2", Current)]
    );
    assert_eq!(loaded.config.routes[0].place.line, Some(3));
}

#[test]
fn a_duplicate_name_breaks_the_newcomer() {
    let old = key(
        "git",
        "b",
        &routes(&["name: x, match: old.example, via: t"]),
    );
    let new = key(
        "git",
        "a",
        &routes(&["name: x, match: new.example, via: t"]),
    );
    let before = fresh(&[exits(), old.clone()]);
    let after = load(&[exits(), old, new], &[], &before.last_good);
    assert_error(
        &after,
        "key a, line 2: duplicate route name: `git/x` is also defined in ConfigMap byway/git, key b",
    );
    assert_eq!(
        standings(&after),
        [("git/new.example", Broken), ("git/x", Current)]
    );
    assert_eq!(after.config.routes[1], before.config.routes[0]);
}

#[test]
fn conflicting_exits_keep_the_last_good_one_or_none() {
    let route = file("f", &routes(&["match: a.example, via: t"]));
    let before = fresh(&[
        exits(),
        route.clone(),
        file("same", "exits: {t: {interface: tun0}}"),
    ]);
    assert_eq!(before.problems, []);

    let sources = [exits(), route, file("a", "exits: {t: {interface: other}}")];
    let after = load(&sources, &[], &before.last_good);
    assert_error(&after, "exit `t` is defined differently in a, line 1");
    assert_eq!(after.config, before.config);

    let never_good = fresh(&sources);
    assert!(!never_good.config.exits.contains_key("t"));
    assert_eq!(standings(&never_good), [("f/a.example", Broken)]);
}

#[test]
fn a_broken_exit_leaves_a_route_its_other_exits() {
    let loaded = read("exits: {x: {interfaec: tun2}}\nroutes: {match: a.example, via: [x, t]}");
    assert_eq!(standings(&loaded), [("f/a.example", Current)]);
    assert_eq!(
        loaded.config.routes[0].via,
        byway_config::Via::Exits(vec!["t".into()])
    );
}

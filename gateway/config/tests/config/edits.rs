//! What stays in force when an edit breaks something.

use Standing::{Broken, Current, LastGood as Kept};
use byway_config::{OnFailure, Route, Via, diagnostic};

use super::*;

const GOOD: &str = "\
cluster: [10.244.0.0/16]
exits:
  x: {interface: tun2}
routes:
  - match: [a.example, 192.0.2.0/24]
    ports: 22
    via: x
  - name: web
    match: b.example
    via: x
";

/// Saves `text` as `f`, and checks that a restart of the agent changes nothing.
#[track_caller]
fn edit(before: &Loaded, text: &str) -> Loaded {
    let sources = [exits(), file("f", text)];
    let after = load(&sources, &[], &before.last_good);
    let stored = serde_json::to_string(&after.last_good).unwrap();
    let restarted = load(&sources, &[], &serde_json::from_str(&stored).unwrap());
    assert_eq!(restarted.config, after.config, "{text}");
    after
}

fn in_effect(loaded: &Loaded) -> Config {
    let mut config = without_places(loaded.config.clone());
    config
        .routes
        .iter_mut()
        .for_each(|route| route.standing = Current);
    config
}

#[test]
fn a_breaking_edit_changes_nothing_in_force() {
    let good = read(GOOD);
    for (old, new, unnamed, named) in [
        ("ports: 22", "ports: 2x", Kept, Current),
        ("ports: 22", "prots: 23", Kept, Current),
        ("- match:", "- mtach:", Kept, Current),
        ("a.example,", "a..example,", Kept, Current),
        (
            "[a.example, 192.0.2.0/24]",
            "[192.0.2.0/24, a.example, 'x y']",
            Kept,
            Current,
        ),
        (
            "- match:",
            "- name: new\n    door: ajar\n    match:",
            Kept,
            Current,
        ),
        ("name: web", "nmae: web", Current, Kept),
        ("name: web", "name: [web]", Current, Kept),
        (
            "match: b.example",
            "match: https://c.example",
            Current,
            Kept,
        ),
        ("  - name", "    name", Kept, Kept),
        ("via: x", "via: y", Kept, Kept),
        ("  x: {interface: tun2}\n", "", Kept, Kept),
        ("routes:", "rouets:", Kept, Kept),
        ("routes:", "  routes:", Kept, Kept),
        ("    ports", "\tports", Kept, Kept),
        ("exits:", "exist:", Current, Current),
        ("interface: tun2", "interfaec: tun3", Current, Current),
        ("10.244.0.0/16", "10.244.0.1/16", Current, Current),
        ("cluster:", "clutser:", Current, Current),
    ] {
        let broken = edit(&good, &GOOD.replace(old, new));
        assert!(!errors(&broken).is_empty(), "{new}");
        assert_eq!(
            standings(&broken),
            [("f/a.example", unnamed), ("f/web", named)],
            "{new}"
        );
        assert_eq!(in_effect(&broken), in_effect(&good), "{new}");
        assert_eq!(edit(&broken, GOOD), good, "{new}");
    }
}

#[test]
fn beside_a_broken_route_a_valid_one_replaces_that_of_its_name_or_its_traffic() {
    let unnamed = "match: a.example, ports: 22, via: t";
    let good = read(&routes(&[unnamed, "name: b, match: b.example, via: t"]));
    let broken = "mtach: c.example, via: t";
    let edited = [
        "match: a.example, ports: 22, via: u",
        "name: b, match: d.example, via: u",
        broken,
    ];
    let after = edit(&good, &routes(&edited));
    assert_eq!(
        standings(&after),
        [("f/a.example", Current), ("f/b", Current)]
    );

    // The broken entry may be the route for port 22.
    let other_port = "match: a.example, ports: 23, via: t";
    let after = edit(&read(&routes(&[unnamed])), &routes(&[other_port, broken]));
    assert_eq!(
        standings(&after),
        [("f/a.example", Kept), ("f/a.example:23", Current)]
    );
}

#[test]
fn a_direct_twin_does_not_replace_the_route_that_broke() {
    let twin = "name: z, match: a.example, via: direct";
    for twin in [twin, &twin.replace("name: z, ", "")] {
        let good = read(&routes(&["match: a.example, via: t", twin]));
        let after = edit(&good, &routes(&["mtach: a.example, via: t", twin]));
        assert_eq!(in_effect(&after), in_effect(&good), "{twin}");
    }
}

#[test]
fn a_route_that_breaks_as_it_moves_to_another_key_is_kept() {
    let good = routes(&["match: a.example, via: t"]);
    let before = fresh(&[exits(), key("c", "one", &good)]);
    for broken in [&good.replace("match", "mtach"), "["] {
        let after = load(&[exits(), key("c", "two", broken)], &[], &before.last_good);
        assert_eq!(standings(&after), [("c/a.example", Kept)]);
    }
}

#[test]
fn breaking_one_of_two_routes_with_one_first_match_renames_neither() {
    let other = "match: a.example, ports: 22, via: t";
    let good = read(&routes(&[other, "match: a.example, ports: 443, via: u"]));
    for broken in [
        "match: a.example, ports: 44e, via: u",
        "mtach: a.example, ports: 443, via: u",
    ] {
        let after = edit(&good, &routes(&[broken, other]));
        assert_eq!(
            standings(&after),
            [("f/a.example:22", Current), ("f/a.example:443", Kept)]
        );
    }
}

#[test]
fn what_is_deleted_is_forgotten_once_no_route_beside_it_is_broken() {
    let broken = "match: [b.example, a.example], ports: 22, via: nowhere";
    let before = read(&routes(&["match: a.example, via: t", broken]));
    let deleted = edit(&before, &routes(&[broken]));
    assert_eq!(
        standings(&deleted),
        [("f/a.example", Kept), ("f/b.example", Broken)]
    );
    let fixed = edit(&deleted, &routes(&[&broken.replace("nowhere", "t")]));
    assert_eq!(standings(&fixed), [("f/b.example", Current)]);

    let good = read(GOOD);
    assert_eq!(edit(&good, "").last_good, read("").last_good);
    let only_another_is_broken = load(&[file("g", "[")], &[], &good.last_good);
    assert_eq!(only_another_is_broken.last_good, LastGood::default());
}

#[test]
fn a_route_rejects_once_its_exit_s_source_is_deleted() {
    let route = [file("f", &routes(&["match: a.example, via: t"]))];
    let before = fresh(&[exits(), route[0].clone()]);
    let after = load(&route, &[], &before.last_good);
    assert!(after.config.exits.is_empty());
    assert_eq!(standings(&after), [("f/a.example", Broken)]);
    assert_eq!(after.config.routes[0].via, Via::Exits(vec![]));
}

#[test]
fn an_unreadable_path_keeps_what_was_at_or_under_it() {
    let before = fresh(&[file("/etc/byway/f", GOOD)]);
    for (path, is_kept) in [
        ("/etc/byway/f", true),
        ("/etc/byway", true),
        ("/etc/byway/", true),
        ("/etc/by", false),
    ] {
        let unreadable = [(
            Origin::File { path: path.into() },
            diagnostic!(UNREADABLE_FILE: "gone"),
        )];
        let after = load(&[], &unreadable, &before.last_good);
        assert_eq!(errors(&after), [format!("error: {path}: gone")]);
        let expected = if is_kept {
            in_effect(&before)
        } else {
            Config::default()
        };
        assert_eq!(in_effect(&after), expected, "{path}");
    }
}

#[test]
fn a_route_that_never_was_good_rejects_what_can_be_read() {
    let narrow = "except: 192.0.2.1, from: {cidrs: 10.1.0.0/16}";
    let meant = read(&routes(&[&format!(
        "match: 192.0.2.0/24, ports: 22, {narrow}, via: t"
    )]));
    let broken = read(&routes(&[&format!(
        "match: [192.0.2.0/24, a..b], prots: 22, {narrow}, to: b.example, via: t, onFailure: direct"
    )]));
    let expected = [Route {
        via: Via::Exits(vec![]),
        on_failure: OnFailure::Reject,
        standing: Broken,
        ..meant.config.routes[0].clone()
    }];
    assert_eq!(broken.config.routes, expected);
    assert_eq!(edit(&broken, "routes: [").config.routes, expected);
}

#[test]
fn a_broken_route_that_was_to_leave_traffic_alone_rejects_nothing() {
    for fields in [
        "via: direct, ports: x",
        "vai: direct",
        "via: nowhere, mode: observe",
        "via: t, mode: obsreve",
    ] {
        let loaded = read(&routes(&[&format!("match: a.example, {fields}")]));
        assert_eq!(
            (errors(&loaded).len(), standings(&loaded)),
            (1, vec![]),
            "{fields}"
        );
    }
}

#[test]
fn a_fixed_route_stops_rejecting_while_another_is_still_broken() {
    let lost = "mtach: b.example, via: t";
    let before = read(&routes(&["match: a.example, ports: 2x, via: t", lost]));
    assert_eq!(standings(&before), [("f/a.example", Broken)]);
    let after = edit(
        &before,
        &routes(&["match: a.example, ports: 22, via: t", lost]),
    );
    assert_eq!(standings(&after), [("f/a.example", Current)]);
}

#[test]
fn a_broken_copy_takes_nothing_from_a_working_route() {
    let loaded = read(&routes(&[
        "name: a, match: a.example, via: nowhere",
        "name: b, match: a.example, via: t",
    ]));
    assert_eq!(standings(&loaded), [("f/b", Current)]);
}

/// Never regenerate the fixture: it stands for the files that are on nodes already.
#[test]
fn the_first_stored_format_still_opens() {
    let stored: LastGood = serde_json::from_str(include_str!("last_good_v1.json")).unwrap();
    let text = "cluster: 10.244.0.0/16
exits: {t: {interface: tun0}}
routes:
  - {name: a, match: [a.example, 192.0.2.0/24], except: 192.0.2.1, ports: [22, 80-90/udp], via: t,
     from: {cidrs: 10.244.1.0/24, host: true}, to: '100.64.0.9:2222', onFailure: direct}
  - {name: b, match: b.example, to: c.example, from: {host: only}, via: nowhere}
  - {name: c, match: 'fd00:1::/64', via: direct}";
    let restored = load(&[key("git", "r", "[")], &[], &stored);
    assert_eq!(
        standings(&restored),
        [("git/a", Kept), ("git/b", Broken), ("git/c", Kept)]
    );
    assert_eq!(
        in_effect(&restored),
        in_effect(&fresh(&[key("git", "r", text)]))
    );
    assert_eq!(
        serde_json::from_str::<LastGood>("{}").unwrap(),
        LastGood::default()
    );
}

//! Teams' own routes.

use byway_config::{
    Accepted, Host,
    Standing::{Broken, Current, LastGood as Kept},
    Via,
};

use super::*;

const EXITS: &str = "exits:
  t: {interface: tun0, delegateTo: [a, b], allow: [192.0.2.0/24, 'fd00::/64']}
  u: {interface: tun1, delegateTo: a, allow: [192.0.2.0/25, 198.51.100.0/24]}
  vault: {interface: tun2}
";

/// Loads `text` as the ConfigMap `a/c`.
fn edit(before: &LastGood, administrator: &str, text: &str) -> Loaded {
    let team = [key_in("a", "c", "k", text)];
    load_with_teams(&[key("main", "k", administrator)], &[], &team, before)
}

fn team(items: &[&str]) -> Loaded {
    edit(&LastGood::default(), EXITS, &routes(items))
}

fn joined<T: ToString>(items: &[T]) -> String {
    items.iter().map(T::to_string).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_route_gets_its_namespace_and_what_all_its_exits_allow() {
    let loaded =
        team(&["name: r, match: [x.example, 192.0.2.7], from: {namespaces: a}, via: [t, u]"]);
    assert_eq!(loaded.problems, []);
    assert_eq!(standings(&loaded), [("a/c/r", Current)]);
    let route = &loaded.config.routes[0];
    assert_eq!(route.from.namespaces, ["a"]);
    assert_eq!(joined(&route.team.as_ref().unwrap().allow), "192.0.2.0/25");
    assert_eq!(
        loaded.accepted["a/c"],
        Accepted {
            routes: 1,
            exits: 0
        }
    );
    assert_eq!(
        loaded.accepted["byway/main"],
        Accepted {
            routes: 0,
            exits: 3
        }
    );
}

#[test]
fn a_refused_route_rejects_only_its_own_pods_within_what_is_delegated() {
    for (fields, code, rejected) in [
        (
            "match: 192.0.2.7, via: t, from: {namespaces: [a, b]}",
            ADMINISTRATOR_ONLY,
            "192.0.2.7",
        ),
        (
            "match: 192.0.2.7, via: t, from: {host: true}",
            ADMINISTRATOR_ONLY,
            "192.0.2.7",
        ),
        (
            "match: 192.0.2.7, via: t, from: everyone",
            WRONG_TYPE,
            "192.0.2.7",
        ),
        (
            "match: 192.0.2.7, via: [t, vault]",
            NOT_DELEGATED,
            "192.0.2.7",
        ),
        (
            "match: 192.0.2.200, via: [t, u]",
            OUTSIDE_ALLOW,
            "192.0.2.200",
        ),
        (
            "match: 0.0.0.0/0, via: t",
            OUTSIDE_ALLOW,
            "192.0.2.0/24 198.51.100.0/24",
        ),
        (
            "match: x.example, to: 203.0.113.1, via: t",
            OUTSIDE_ALLOW,
            "x.example",
        ),
        (
            "match: 203.0.113.1, to: 192.0.2.7, via: t",
            OUTSIDE_ALLOW,
            "",
        ),
        ("match: 0.0.0.0/0, via: direct", OUTSIDE_ALLOW, ""),
        ("match: '*.example', via: t", ADMINISTRATOR_ONLY, ""),
    ] {
        let loaded = team(&[fields]);
        assert_code(&loaded, code);
        let routes = &loaded.config.routes;
        let matches: Vec<_> = routes.iter().flat_map(|route| &route.matches).collect();
        assert_eq!(joined(&matches), rejected, "{fields}");
        for route in routes {
            assert_eq!((route.standing, route.from.host), (Broken, Host::No));
            assert_eq!(route.from.namespaces, ["a"]);
        }
    }
}

#[test]
fn exits_and_cluster_are_refused_and_spare_the_routes() {
    let text =
        "cluster: 192.0.2.0/24\nexits: {t: {interface: eth0}}\nroutes: {match: x.example, via: t}";
    let loaded = edit(&LastGood::default(), EXITS, text);
    assert_error(
        &loaded,
        "line 1: only byway's administrator can set `cluster`",
    );
    assert_error(
        &loaded,
        "line 2: only byway's administrator can set `exits`",
    );
    assert_eq!(standings(&loaded), [("a/c/x.example", Current)]);
}

#[test]
fn errors_do_not_tell_which_other_exits_exist() {
    let error = |exit| errors(&team(&[&format!("match: x.example, via: {exit}")])).concat();
    assert!(!error("vaulx").contains("vault"));
    assert_eq!(error("vault").replace("vault", "vaulx"), error("vaulx"));
}

#[test]
fn an_undelegated_namespace_is_refused_unread() {
    let sources = ["k", "l"].map(|name| key_in("z", "c", name, "routes: ["));
    let loaded = load_with_teams(
        &[key("main", "k", EXITS)],
        &[],
        &sources,
        &LastGood::default(),
    );
    assert_eq!(loaded.problems.len(), 1);
    assert_error(
        &loaded,
        "ConfigMap z/c: no exit is delegated to namespace `z`",
    );
    assert_eq!(loaded.accepted["z/c"], Accepted::default());
}

#[test]
fn a_last_good_route_is_held_against_today_s_delegation() {
    let good = routes(&["name: r, match: 192.0.2.0/25, via: [t, u]"]);
    let stored =
        serde_json::to_string(&edit(&LastGood::default(), EXITS, &good).last_good).unwrap();
    let before: LastGood = serde_json::from_str(&stored).unwrap();
    for text in [good.as_str(), "routes: ["] {
        let after = |administrator: &str| edit(&before, administrator, text).config.routes;

        let without_t = &after(&EXITS.replace("[a, b]", "b"))[0];
        assert_eq!(
            (without_t.standing, &without_t.via),
            (Kept, &Via::Exits(vec!["u".into()]))
        );
        assert_eq!(
            joined(&without_t.team.as_ref().unwrap().allow),
            "192.0.2.0/25 198.51.100.0/24"
        );

        let narrowed = &after(
            &EXITS
                .replace("2.0/24", "2.0/26")
                .replace("2.0/25", "2.0/26"),
        )[0];
        assert_eq!(
            (narrowed.standing, joined(&narrowed.matches)),
            (Broken, "192.0.2.0/26".into())
        );

        assert_eq!(
            after(&EXITS.replace("[a, b]", "b").replace("To: a", "To: b")),
            []
        );
    }
}

#[test]
fn an_exit_that_is_kept_for_the_administrator_s_route_is_not_kept_for_teams() {
    let (own, text) = (
        routes(&["match: y.example, via: t"]),
        routes(&["match: x.example, via: t"]),
    );
    let before = edit(&LastGood::default(), &format!("{EXITS}{own}"), &text);
    assert_eq!(
        standings(&edit(&before.last_good, &own, &text)),
        [("main/y.example", Kept)]
    );
}

#[test]
fn a_namespace_over_its_quota_keeps_what_it_had() {
    let before = team(&["name: r, match: x.example, via: t"]).last_good;
    let list =
        |count, item: fn(usize) -> String| (0..count).map(item).collect::<Vec<_>>().join(",");
    let texts = |over: usize| {
        [
            ("#".repeat(65536 + over), "65537 bytes of text"),
            (
                format!(
                    "routes: [{}]",
                    list(64 + over, |n| format!("{{match: 192.0.2.{n}, via: t}}"))
                ),
                "65 routes",
            ),
            (
                format!(
                    "routes: {{via: t, match: [{}]}}",
                    list(256 + over, |n| format!("'fd00::{n}'"))
                ),
                "257 destinations",
            ),
            (
                format!(
                    "routes: {{via: t, match: [{}]}}",
                    list(64 + over, |n| format!("h{n}.example"))
                ),
                "65 names",
            ),
            (
                format!(
                    "routes: {{via: t, match: x.example, ports: [{}]}}",
                    list(128 + over, |n| (n + 1).to_string())
                ),
                "129 port ranges",
            ),
        ]
    };
    for ((within, _), (over, part)) in texts(0).into_iter().zip(texts(1)) {
        assert_eq!(errors(&edit(&before, EXITS, &within)), [""; 0]);
        let loaded = edit(&before, EXITS, &over);
        assert_error(&loaded, &format!("{part}, over its quota"));
        assert_eq!(standings(&loaded), [("a/c/r", Kept)]);
    }
    let aliases = format!("- &a {}\n{}", "x".repeat(1000), "- *a\n".repeat(200));
    assert_code(&edit(&before, EXITS, &aliases), OVER_QUOTA);
}

#[test]
fn many_namespaces_share_the_total_equally() {
    let others: Vec<_> = (0..2047).map(|n| format!("n{n}")).collect();
    let administrator = EXITS.replace("[a, b]", &format!("[{}]", others.join(",")));
    let items = [1, 2, 3].map(|n| format!("match: 192.0.2.{n}, via: u"));
    let items = items.each_ref().map(String::as_str);
    let load = |items| edit(&LastGood::default(), &administrator, &routes(items));
    assert_eq!(load(&items[..2]).problems, []);
    assert_error(
        &load(&items),
        "over its quota of 2 (the total for teams, shared by 2048 namespaces)",
    );
}

#[test]
fn broken_edits_cannot_pile_up_last_good_routes() {
    let mut loaded = team(&[]);
    for round in 0..3 {
        let items: Vec<_> = (0..60)
            .map(|n| format!("match: 'fd00::{round}:{n}', via: t"))
            .collect();
        let text = routes(&items.iter().map(String::as_str).collect::<Vec<_>>()) + "---\n[";
        loaded = edit(&loaded.last_good, EXITS, &text);
    }
    let count = |standing| {
        standings(&loaded)
            .iter()
            .filter(|each| each.1 == standing)
            .count()
    };
    assert_eq!((count(Current), count(Kept)), (60, 4));
}

#[test]
fn a_route_that_the_administrator_s_always_beats_gets_the_warning() {
    for (own, is_beaten) in [
        ("match: 192.0.0.0/16", true),
        ("match: 192.0.2.7, from: {namespaces: [a, b]}", true),
        ("match: 192.0.0.0/16, except: 192.0.3.0/24", true),
        ("match: 192.0.0.0/16, except: 192.0.2.0/24", false),
        ("match: 192.0.2.7, from: {namespaces: b}", false),
        ("match: 192.0.2.7, mode: observe", false),
        ("match: 192.0.2.7, nodes: pool=ci", false),
    ] {
        let administrator = EXITS.to_owned() + &routes(&[&format!("name: o, via: vault, {own}")]);
        let loaded = edit(
            &LastGood::default(),
            &administrator,
            &routes(&["name: r, match: 192.0.2.7, via: t"]),
        );
        let warnings = messages(&loaded, Severity::Warning);
        assert_eq!(
            warnings.len(),
            usize::from(is_beaten),
            "{own}: {warnings:?}"
        );
        let part =
            "`a/c/r` can never win: `192.0.2.7` always goes to the administrator's route `main/o`";
        assert!(warnings.iter().all(|warning| warning.contains(part)));
    }
}

#[test]
fn the_administrator_keeps_an_id_that_a_team_s_route_would_have() {
    let administrator = key(
        "a",
        "k",
        &(EXITS.to_owned() + &routes(&["name: c/r, match: y.example, via: t"])),
    );
    let team = key_in(
        "a",
        "c",
        "k",
        &routes(&["name: r, match: x.example, via: t"]),
    );
    let loaded = load_with_teams(&[administrator], &[], &[team], &LastGood::default());
    assert_eq!(
        standings(&loaded),
        [("a/c/r", Current), ("a/c/r#team", Current)]
    );
    assert_eq!(loaded.config.routes[0].team, None);
}

#[test]
fn what_is_accepted_does_not_depend_on_a_node_s_history() {
    let text = routes(&["match: x.example, via: u"]);
    let before = edit(&LastGood::default(), EXITS, &text).last_good;
    let broken = EXITS.replace("tun1", "tun/1");
    let (old, new) = (
        edit(&before, &broken, &text),
        edit(&LastGood::default(), &broken, &text),
    );
    assert_ne!(standings(&old), standings(&new));
    assert_eq!(old.accepted, new.accepted);
}

//! Wildcards, `address` and `resolver`.

use byway_config::{Addressing, Destination};

use super::*;

const EXITS: &str = "exits:
  t: {interface: tun0, delegateTo: a, allow: 192.0.2.0/24}
  r: {interface: tun1, resolver: 192.0.2.53, delegateTo: a, allow: 192.0.2.0/24}
  s: {interface: tun2, resolver: '[fd00::53]:5353'}
";

fn with_resolvers(items: &[&str]) -> Loaded {
    fresh(&[file("f", &format!("{EXITS}{}", routes(items)))])
}

#[test]
fn wildcards_are_read_as_their_base() {
    for (written, base, shown) in [
        ("*.Corp.Example.", "corp.example", "*.corp.example"),
        (
            "*.bücher.example",
            "xn--bcher-kva.example",
            "*.xn--bcher-kva.example",
        ),
        ("*.no", "no", "*.no"),
        ("*", "", "*"),
    ] {
        let loaded = read(&routes(&[&format!("match: '{written}', via: t")]));
        assert_eq!(loaded.problems, []);
        let route = &loaded.config.routes[0];
        assert_eq!(route.matches, [Destination::Wildcard(base.into())]);
        assert_eq!(route.name, shown);
    }
}

#[test]
fn each_mistake_is_named() {
    for (fields, part) in [
        ("match: 'a.*.example', via: t", "not the whole first part"),
        ("match: '*example', via: t", "not the whole first part"),
        ("match: '*.*.example', via: t", "not the whole first part"),
        ("match: '*.', via: t", "`*.` has a dot too many"),
        ("match: .example, via: t", "starts with a dot"),
        ("match: '*.example:443', via: t", "has a port"),
        ("match: '10.0.*.*', via: t", "not an address or a CIDR"),
        (
            "match: 192.0.2.1, address: virtual, via: t",
            "`match` has no name",
        ),
        (
            "match: a.example, address: virtual, via: direct",
            "does not go with",
        ),
        (
            "match: a.example, address: 192.0.2.1, via: t",
            "address in `to`",
        ),
    ] {
        let errors = errors(&read(&routes(&[fields])));
        assert!(errors.len() == 1 && errors[0].contains(part), "{errors:#?}");
    }
    for (resolver, part) in [
        ("dns.example", "is a name"),
        ("192.0.2.0/24", "not one resolver"),
        ("127.0.0.53", "cannot be reached through an exit"),
        ("192.0.2.53:0", "not a port"),
    ] {
        let loaded = read(&format!(
            "exits: {{x: {{interface: a, resolver: '{resolver}'}}}}"
        ));
        assert_error(&loaded, part);
        assert!(!loaded.config.exits.contains_key("x"));
    }
}

#[test]
fn a_route_takes_the_resolver_of_its_first_exit_that_has_one() {
    let loaded = with_resolvers(&[
        "match: a.example, via: [t, s, r], address: virtual",
        "match: b.example, via: t",
    ]);
    assert_eq!(loaded.problems, []);
    let Config { routes, exits, .. } = loaded.config;
    assert_eq!(routes[0].resolver.as_deref(), Some("s"));
    assert_eq!(routes[0].address, Addressing::Virtual);
    assert_eq!(routes[1].resolver, None);
    assert_eq!(exits["r"].resolver, "192.0.2.53:53".parse().ok());
    assert_eq!(exits["s"].resolver, "[fd00::53]:5353".parse().ok());
}

#[test]
fn last_good_routes_follow_the_exit_s_resolver_of_today() {
    let load = |exits: &str, item: &str, before: &LastGood| {
        let text = routes(&[item]);
        let own = [key("exits", "k", exits), key("c", "k", &text)];
        load_with_teams(&own, &[], &[key_in("a", "c", "k", &text)], before)
    };
    let resolvers = |loaded: &Loaded| -> Vec<_> {
        let routes = loaded.config.routes.iter();
        routes
            .map(|it| (it.standing, it.resolver.is_some()))
            .collect()
    };
    let good = load(EXITS, "match: a.example, via: r", &LastGood::default());
    assert_eq!(resolvers(&good), [(Standing::Current, true); 2]);
    let without = EXITS.replace("resolver: 192.0.2.53, ", "");
    let kept = load(
        &without,
        "match: a.example, via: r, to: ''",
        &good.last_good,
    );
    assert_eq!(resolvers(&kept), [(Standing::LastGood, false); 2]);
}

#[test]
fn each_doubtful_route_gets_one_warning() {
    let cases: &[(&[&str], &str)] = &[
        (
            &[
                "match: '*.a.example', via: t",
                "match: '*.a.example', via: r",
            ],
            "is a tie",
        ),
        (
            &["match: '*.a.example', except: '*.example', via: t"],
            "own `except`",
        ),
        (
            &["match: '*.a.example', except: a.example, via: t"],
            "outside every `match`",
        ),
        (
            &["match: '*.a.example', except: '*.ba.example', via: t"],
            "outside every `match`",
        ),
        (
            &["match: '*.example', mode: observe, via: t"],
            "counts nothing",
        ),
        (
            &["match: '*', from: {host: true}, via: t"],
            "a wildcard needs byway to answer",
        ),
        (
            &["match: a.example, to: 192.0.2.1, from: {host: only}, via: t"],
            "`to` needs",
        ),
        (
            &["match: a.example, address: virtual, from: {host: true}, via: t"],
            "`address: virtual` needs",
        ),
        (
            &["match: a.example, from: {host: true}, via: r"],
            "`resolver` needs",
        ),
        (
            &[
                "match: a.example, ports: 22, to: 192.0.2.1, via: t",
                "match: a.example, ports: 443, via: t",
            ],
            "another `to` for `a.example`",
        ),
        (
            &[
                "match: '*.example', ports: 22, via: r",
                "match: '*.example', ports: 443, via: t",
            ],
            "another resolver for `*.example`",
        ),
    ];
    for (items, part) in cases {
        let problems = with_resolvers(items).problems;
        assert!(
            problems.len() == 1
                && problems[0].severity == Severity::Warning
                && problems[0].message.contains(part),
            "{items:?}: {problems:#?}"
        );
    }
}

#[test]
fn sound_routes_get_none() {
    let cases: &[&[&str]] = &[
        &[
            "match: '*', via: t",
            "match: '*.example', via: r",
            "match: a.example, via: s",
        ],
        &["match: '*.example', except: [a.b.example, '*.c.example'], via: t"],
        &["match: '*', except: a.example, via: t"],
        &["match: 192.0.2.0/24, except: '*.example', via: t"],
        &["match: [a.example, 192.0.2.0/24], except: b.example, via: t"],
        &["match: a.example, from: {host: true}, via: t"],
        &["match: 192.0.2.1, to: 192.0.2.2, from: {host: true}, via: r"],
        &[
            "match: a.example, ports: 22, to: 192.0.2.1:2222, via: t",
            "match: a.example, ports: 443, to: 192.0.2.1, via: r",
        ],
        &[
            "match: a.example, ports: 22, to: 192.0.2.1, address: virtual, via: t",
            "match: a.example, ports: 443, address: virtual, via: t",
        ],
        &[
            "match: a.example, from: {namespaces: a}, to: 192.0.2.1, via: t",
            "match: a.example, via: t",
        ],
        &[
            "match: a.example, ports: 22, from: {namespaces: a}, via: r",
            "match: a.example, ports: 443, from: {namespaces: b}, via: t",
        ],
    ];
    for items in cases {
        assert_eq!(with_resolvers(items).problems, [], "{items:?}");
    }
}

#[test]
fn the_administrator_s_wildcard_beats_a_team_s_name_unless_it_excepts_it() {
    let problems = |administrator: &str| {
        let own = [key(
            "c",
            "k",
            &format!("{EXITS}{}", routes(&[administrator])),
        )];
        let team = [key_in(
            "a",
            "c",
            "k",
            &routes(&["match: a.b.example, via: t"]),
        )];
        let loaded = load_with_teams(&own, &[], &team, &LastGood::default());
        messages(&loaded, Severity::Warning).concat()
    };
    let beaten = problems("match: '*.example', except: c.example, via: t");
    assert!(
        beaten.contains("always goes to the administrator's route"),
        "{beaten}"
    );
    assert_eq!(
        problems("match: '*.example', except: '*.b.example', via: t"),
        ""
    );
}

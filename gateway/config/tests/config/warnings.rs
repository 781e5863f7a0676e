//! Routes that are valid, but probably not what was meant.

use byway_config::problem::Problem;

use super::*;

/// The warnings for routes named `a`, `b` and so on.
fn warnings(cluster: &str, items: &[&str]) -> Vec<Problem> {
    let named: Vec<String> = ('a'..)
        .zip(items)
        .map(|(name, item)| format!("name: {name}, via: t, {item}"))
        .collect();
    let named: Vec<&str> = named.iter().map(String::as_str).collect();
    let loaded = read(&format!("cluster: [{cluster}]\n{}", routes(&named)));
    assert_eq!(errors(&loaded), [""; 0]);
    loaded.problems
}

#[test]
fn each_mistake_gets_one_warning() {
    // The words, where given, tell who loses and why.
    let cases: &[(&[&str], Code, &str)] = &[
        (
            &["match: x.example", "match: x.example"],
            INEFFECTIVE_MATCH,
            "`f/b` can never win: `x.example` is a tie with route `f/a`",
        ),
        (
            &[
                "match: x.example, ports: [1-5, 6-9]",
                "match: x.example, ports: 4-7/tcp",
            ],
            INEFFECTIVE_MATCH,
            "`f/b` can never win",
        ),
        (
            &["match: x.example, ports: 22", "match: x.example"],
            ROUTE_TIE,
            "tie with route `f/a`, which wins by its id where both apply",
        ),
        (
            &[
                "match: x.example, from: {cidrs: 10.244.1.0/24}",
                "match: x.example, from: {cidrs: 10.244.0.0/16}",
            ],
            ROUTE_TIE,
            "",
        ),
        (
            &["match: x.example", "match: x.example, from: {host: true}"],
            INEFFECTIVE_MATCH,
            "`f/a` can never win: `x.example` always goes to route `f/b`",
        ),
        (
            &[
                "match: 192.0.2.0/24",
                "match: [192.0.2.0/25, 192.0.2.128/26, 192.0.2.192/26]",
            ],
            INEFFECTIVE_MATCH,
            "wholly taken by longer prefixes",
        ),
        (
            &["match: 10.244.3.0/24"],
            INEFFECTIVE_MATCH,
            "can never win: `10.244.3.0/24` is inside `cluster`",
        ),
        (
            &["match: ['fe80::/64', x.example]"],
            INEFFECTIVE_MATCH,
            "route `f/a`: `fe80::/64` is inside `cluster` or a reserved range",
        ),
        (
            &["match: 192.0.2.0/24, except: 192.0.0.0/16"],
            INEFFECTIVE_MATCH,
            "own `except`",
        ),
        (
            &["match: 192.0.2.0/24, except: 192.0.3.1"],
            INEFFECTIVE_EXCEPT,
            "",
        ),
        (
            &["match: x.example, except: y.example"],
            INEFFECTIVE_EXCEPT,
            "",
        ),
        (
            &[
                "match: x.example, from: {namespaces: [a, b]}",
                "match: x.example, from: {namespaces: a, labels: k}",
            ],
            INEFFECTIVE_MATCH,
            "`f/b` can never win",
        ),
        (
            &[
                "match: x.example, from: {labels: k!=a}",
                "match: x.example, from: {labels: '!k'}",
            ],
            INEFFECTIVE_MATCH,
            "`f/b` can never win",
        ),
        (
            &[
                "match: x.example, from: {labels: k=a}",
                "match: x.example, from: {labels: k}",
            ],
            ROUTE_TIE,
            "",
        ),
        (
            &["match: x.example, nodes: pool=ci", "match: x.example"],
            ROUTE_TIE,
            "",
        ),
        (
            &["match: x.example", "match: x.example, nodes: pool=ci"],
            INEFFECTIVE_MATCH,
            "`f/b` can never win",
        ),
        (
            &["match: x.example, from: {labels: 'k=a,k=b'}"],
            IMPOSSIBLE_SELECTOR,
            "",
        ),
        (&["match: x.example, ports: ~"], EMPTY_FIELD, ""),
        (&["match: x.example, from: {}"], EMPTY_FIELD, ""),
    ];
    for (items, code, part) in cases {
        let warnings = warnings("10.244.0.0/16", items);
        assert!(
            warnings.len() == 1 && warnings[0].code == *code && warnings[0].message.contains(part),
            "{items:?}: {warnings:#?}"
        );
    }
}

#[test]
fn routes_that_are_set_apart_get_none() {
    let cases: &[&[&str]] = &[
        &[
            "match: x.example, ports: 53/tcp",
            "match: x.example, ports: 53/udp",
        ],
        &[
            "match: x.example, from: {cidrs: 10.244.1.0/24}",
            "match: x.example, from: {cidrs: 10.244.2.0/24}",
            "match: x.example",
        ],
        &[
            "match: x.example, from: {namespaces: a}",
            "match: x.example, from: {namespaces: b}",
        ],
        &[
            "match: x.example, from: {labels: k=a}",
            "match: x.example, from: {labels: k!=a}",
        ],
        &[
            "match: x.example, nodes: pool",
            "match: x.example, nodes: '!pool'",
        ],
        &[
            "match: x.example, mode: observe",
            "match: x.example",
            "match: x.example, mode: observe",
        ],
        &[
            "match: 192.0.2.0/24",
            "match: [192.0.2.0/25, 192.0.2.128/25], nodes: pool=ci",
        ],
        &[
            "match: 192.0.2.0/24",
            "match: [192.0.2.0/25, 192.0.2.128/25], mode: observe",
        ],
        &["match: x.example, from: {host: only}", "match: x.example"],
        &[
            "match: 0.0.0.0/0",
            "match: 192.0.2.0/24",
            "match: 192.0.2.0/25",
        ],
        &[
            "match: x.example, except: 192.0.2.1",
            "match: 192.0.2.0/24, except: y.example",
        ],
    ];
    for items in cases {
        assert_eq!(warnings("10.244.0.0/16", items), [], "{items:?}");
    }
}

#[test]
fn a_wide_route_needs_cluster() {
    for wide in [
        "0.0.0.0/0",
        "10.0.0.0/8",
        "100.64.0.0/10",
        "192.168.0.0/16",
        "fd00::/8",
        "::/0",
    ] {
        let item = format!("match: '{wide}'");
        assert_eq!(warnings("", &[&item])[0].code, WIDE_MATCH, "{wide}");
        assert_eq!(warnings("10.244.0.0/16", &[&item]), []);
    }
    assert_eq!(
        warnings(
            "",
            &["match: [10.1.2.0/24, 8.0.0.0/8, 'fd7a:115c:a1e0::/48']"]
        ),
        []
    );
}

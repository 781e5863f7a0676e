//! Label selectors, `from.namespaces`, `nodes` and `mode`.

use byway_config::{LabelSelector, Mode, matching::Sender};

use super::*;

#[test]
fn a_selector_means_what_it_does_in_kubernetes() {
    let pods = [None, Some(""), Some("a"), Some("b")].map(|value| {
        value
            .map(|value| ("k".to_owned(), value.to_owned()))
            .into_iter()
            .collect()
    });
    for (text, expected) in [
        ("", [true, true, true, true]),
        ("k=a", [false, false, true, false]),
        (" k == a ", [false, false, true, false]),
        ("k=", [false, true, false, false]),
        ("k!=a", [true, true, false, true]),
        ("k in (a, b)", [false, false, true, true]),
        ("k in(a,)", [false, true, true, false]),
        ("k in ()", [false, true, false, false]),
        ("k notin (a,b)", [true, true, false, false]),
        ("k", [false, true, true, true]),
        ("! k", [true, false, false, false]),
        (
            "k in (a,b),k!=b,!example.com/other",
            [false, false, true, false],
        ),
    ] {
        let selector: LabelSelector = text.parse().unwrap();
        assert_eq!(
            pods.each_ref().map(|labels| selector.matches(labels)),
            expected,
            "{text}"
        );
        let stored = serde_json::to_value(&selector).unwrap();
        assert_eq!(stored, selector.to_string());
        assert_eq!(
            serde_json::from_value::<LabelSelector>(stored).unwrap(),
            selector
        );
    }
}

#[test]
fn a_bad_selector_says_why() {
    let long = format!("labels: k={}", "a".repeat(64));
    let keys: Vec<_> = (0..65).map(|n| format!("k{n}")).collect();
    let many = format!("labels: '{}'", keys.join(","));
    for (from, part) in [
        ("labels: 'k=a,'", "a comma too many"),
        ("labels: '=a'", "key is missing"),
        ("labels: '!k=a'", "takes no value"),
        ("labels: k in a", "cannot read what follows `k`"),
        ("labels: k in (a", "cannot read what follows `k`"),
        ("labels: k>1", "cannot read what follows `k`"),
        ("labels: k=a j=b", "cannot be a label's value"),
        ("labels: k=-a", "cannot be a label's value"),
        (&long, "cannot be a label's value"),
        ("labels: Example.com/k", "cannot be a label's key"),
        ("labels: a/b/c", "cannot be a label's key"),
        ("labels: {k: [a, b]}", "needs one value"),
        ("labels: {matchLabels: {}}", "has no requirement"),
        ("labels: {matchLabels: {k: a}, j: b}", "unknown field `j`"),
        ("labels: {matchExpressions: [{key: k}]}", "one `operator`"),
        (
            "labels: {matchExpressions: [{key: k, operator: Gt}]}",
            "`DoesNotExist`",
        ),
        (
            "labels: {matchExpressions: [{key: k, operator: In}]}",
            "has no `values`",
        ),
        (
            "labels: {matchExpressions: [{key: k, operator: Exists, values: [a]}]}",
            "takes no `values`",
        ),
        (
            "podSelector: {matchLabels: {k: a}}",
            "did you mean `labels`?",
        ),
        ("namespaces: {team: x}", "`namespaceSelector: {team: x}`"),
        ("namespaceSelector: {}", "is empty"),
        ("serviceAccounts: billing", "`shop/billing`"),
        ("serviceAccounts: 'shop/*'", "cannot name a service account"),
        (
            "labels: k}, ports: [{port: 22}], nodes: {a: b",
            "`ports: [22, 443/tcp",
        ),
        ("labels: k}, podSelector: {a: b", "`from: {labels: ...}`"),
        ("labels: !k ", "goes in quotes"),
        ("labels: {}", "is empty"),
        (&many, "limit of 64 terms"),
        ("namespaces: []", "is empty"),
        ("namespaces: 'team-*'", "cannot be a pattern"),
        ("namespaces: a, host: only", "leaves out every pod"),
    ] {
        let loaded = read(&routes(&[&format!(
            "match: a.example, via: t, from: {{{from}}}"
        )]));
        assert_error(&loaded, part);
        assert_eq!(loaded.config.routes[0].standing, Standing::Broken, "{from}");
    }
}

#[test]
fn every_selector_may_be_a_kubernetes_label_selector() {
    let written = "{matchLabels: {a: b}, matchExpressions: [{key: c, operator: In, values: [d, e]}, \
        {key: f, operator: NotIn, values: [g]}, {key: h, operator: Exists}, {key: i, operator: DoesNotExist, values: []}]}";
    let loaded = read(&format!(
        "exits: {{g: {{gateway: {written}}}}}
routes: {{match: a.example, via: g, nodes: {written}, from: {{labels: {written}, namespaceSelector: {written}}}}}"
    ));
    assert_eq!(loaded.problems, []);
    let (route, exit) = (&loaded.config.routes[0], &loaded.config.exits["g"]);
    for selector in [
        &route.nodes,
        &route.from.labels,
        &route.from.namespace_selector,
        &exit.gateway().unwrap().nodes,
    ] {
        assert_eq!(selector.to_string(), "a=b,c in (d,e),f!=g,h,!i");
    }
}

#[test]
fn what_is_not_known_of_a_pod_decides_nothing() {
    let loaded = read(&routes(&[
        "match: a.example, via: t, from: {namespaceSelector: vpn, serviceAccounts: shop/billing}",
    ]));
    for (namespace, label, account, expected) in [
        ("shop", Some("vpn"), Some("billing"), Some(true)),
        ("shop", Some("other"), None, Some(false)),
        ("shop", None, Some("other"), Some(false)),
        ("other", Some("vpn"), Some("billing"), Some(false)),
        ("other", None, None, Some(false)),
        ("shop", None, Some("billing"), None),
        ("shop", Some("vpn"), None, None),
    ] {
        let sender = Sender::KnownPod {
            address: [10, 0, 0, 1].into(),
            namespace: namespace.into(),
            labels: [].into(),
            namespace_labels: label.map(|it| [(it.into(), String::new())].into()),
            service_account: account.map(String::from),
        };
        assert_eq!(
            loaded.config.routes[0].from.selects(&sender),
            expected,
            "{sender:?}"
        );
    }
}

#[test]
fn a_new_route_for_unknown_pods_rejects_no_catch_all() {
    for (typo, rejected) in [
        ("from: {namespaces: {team: x}}, via: t", 2),
        ("from: {podSelector: {app: x}}, via: t", 2),
        ("from: shop, via: t", 2),
        ("namespaces: [shop], via: t", 2),
        ("nodes: 'a b', via: t", 2),
        ("from: {namespaces: shop}, via: [t, direct]", 6),
    ] {
        let loaded = read(&routes(&[&format!(
            "name: vpn, match: [10.0.0.0/8, '*.example', '*', 0.0.0.0/0, 2.0.0.0/7, '::/0'], {typo}"
        )]));
        let route = &loaded.config.routes[0];
        assert_eq!(
            (route.standing, route.matches.len()),
            (Standing::Broken, rejected),
            "{typo}"
        );
        assert_eq!(route.matches[0].to_string(), "10.0.0.0/8");
    }
}

#[test]
fn selectors_are_read_and_set_unnamed_routes_apart() {
    let loaded = read(&routes(&[
        "match: a.example, via: t, from: {namespaces: [b, a], labels: {k: a, j: 1}}",
        "match: a.example, via: t, nodes: pool=ci, mode: observe",
    ]));
    let [observing, selecting] = &loaded.config.routes[..] else {
        panic!("{loaded:#?}");
    };
    assert_eq!(selecting.id, "f/a.example@a,b[j=1,k=a]");
    assert_eq!(selecting.from.namespaces, ["a", "b"]);
    assert_eq!(selecting.from.labels, "k=a,j in (1)".parse().unwrap());
    assert_eq!(observing.id, "f/a.example+nodes[pool=ci]+observe");
    assert_eq!(
        (selecting.mode, observing.mode),
        (Mode::Enforce, Mode::Observe)
    );
}

#[test]
fn a_broken_route_rejects_beside_a_copy_that_does_not_carry_its_traffic() {
    for field in ["mode: observe", "nodes: pool=ci"] {
        let loaded = read(&routes(&[
            "name: a, match: a.example, via: nowhere",
            &format!("name: b, match: a.example, via: t, {field}"),
        ]));
        assert_eq!(
            standings(&loaded),
            [("f/a", Standing::Broken), ("f/b", Standing::Current)]
        );
    }
}

#[test]
fn an_observing_route_that_loses_its_exit_rejects_nothing() {
    let text = routes(&["match: a.example, via: t, mode: observe"]);
    let after = load(&[file("f", &text)], &[], &read(&text).last_good);
    assert_eq!(standings(&after), []);
}

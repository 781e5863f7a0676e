//! What holds whatever teams write, and however their delegation changes.

use byway_config::{Destination, Host, Route, Server, Via};
use ipnet::IpNet;
use proptest::{prelude::*, sample::select, test_runner::RngSeed};

use super::{
    properties::{assert_well_formed, clashing_routes, token_soup},
    *,
};

fn delegation() -> impl Strategy<Value = String> {
    let exit = || {
        let namespaces = select(vec!["[c, d]", "[c, d]", "c", "d", "C"]);
        let allow = select(vec!["192.0.2.0/24", "192.0.2.0/25", "198.51.100.0/24"]);
        (namespaces, allow).prop_map(|(namespaces, allow)| {
            format!("{{interface: tun0, delegateTo: {namespaces}, allow: {allow}}}")
        })
    };
    (exit(), exit()).prop_map(|(t, u)| format!("exits: {{t: {t}, u: {u}, w: {{interface: tun1}}}}"))
}

fn team_text() -> impl Strategy<Value = String> {
    let parts = [
        select(vec!["", "", "name: x,"]),
        select(vec![
            "match: a.example,",
            "match: 192.0.2.0/25,",
            "match: [192.0.2.0/24, b.example],",
            "match: 0.0.0.0/0,",
        ]),
        select(vec![
            "",
            "",
            "",
            "from: {host: true},",
            "from: {namespaces: byway},",
            "form: x,",
            "to: 192.0.2.200,",
            "mode: observe,",
        ]),
        select(vec![
            "via: t",
            "via: t",
            "via: [t, u]",
            "via: w",
            "via: v",
            "via: direct",
        ]),
    ];
    let rest = select(vec![
        "",
        "",
        "cluster: 192.0.2.0/24",
        "exits: {t: {interface: a}, v: {interface: b}}",
        "[",
    ]);
    let plausible = (prop::collection::vec(parts, 0..4), rest).prop_map(|(items, rest)| {
        let items: Vec<String> = items.iter().map(|parts| parts.join(" ")).collect();
        routes(&items.iter().map(String::as_str).collect::<Vec<_>>()) + rest
    });
    prop_oneof![6 => plausible, 1 => clashing_routes(), 1 => token_soup()]
}

/// `loaded` with no trace of the teams in `namespaces`.
fn without(namespaces: &[&str], loaded: &Loaded) -> Loaded {
    let is_theirs = |configmap: &str| namespaces.contains(&configmap.split('/').next().unwrap());
    let is_elsewhere = |place: &Place| !place.configmap.as_deref().is_some_and(is_theirs);
    let mut rest = loaded.clone();
    rest.config
        .routes
        .retain(|route| is_elsewhere(&route.place));
    rest.problems.retain(|problem| is_elsewhere(&problem.place));
    rest.accepted.retain(|configmap, _| !is_theirs(configmap));
    let mut stored = serde_json::to_value(&loaded.last_good).unwrap();
    let teams = stored["teams"].as_object_mut().unwrap();
    teams.retain(|namespace, _| !is_theirs(namespace));
    rest.last_good = serde_json::from_value(stored).unwrap();
    rest
}

fn assert_confined(route: &Route, namespace: &str, config: &Config) {
    let team = route.team.as_ref().unwrap();
    assert_eq!(team.namespace, namespace);
    assert_eq!(route.from.namespaces, [namespace]);
    assert_eq!(route.from.host, Host::No);
    let mut ranges = team.allow.clone();
    for destination in &route.matches {
        if let Destination::Cidr(net) = destination {
            ranges.push(*net);
        }
    }
    if let Some(Server::Address(address)) = route.to.as_ref().map(|to| &to.server) {
        ranges.push((*address).into());
    }
    let permits = |name: &String, net: &IpNet| {
        let exit = &config.exits[name];
        exit.delegate_to.contains(&team.namespace)
            && exit.allow.iter().any(|each| each.contains(net))
    };
    for net in &ranges {
        assert!(
            config.exits.keys().any(|name| permits(name, net)),
            "{route:#?}"
        );
        if let Via::Exits(names) = &route.via {
            assert!(names.iter().all(|name| permits(name, net)), "{route:#?}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_team_stays_within_its_delegation_and_changes_nothing_else(
        edits in prop::collection::vec((delegation(), clashing_routes(), team_text(), team_text()), 1..5),
    ) {
        // The same edits, on nodes that see no team, one and two.
        let mut histories: [LastGood; 3] = Default::default();
        for (exits, own, c, d) in &edits {
            let sources = [key("c", "exits", exits), key("c", "k", own)];
            let teams = [key_in("c", "c", "k", c), key_in("d", "c", "k", d)];
            let [none, one, two] =
                [0, 1, 2].map(|count| load_with_teams(&sources, &[], &teams[..count], &histories[count]));
            prop_assert_eq!(&without(&["c", "d"], &two), &none);
            prop_assert_eq!(&without(&["d"], &two), &one);
            assert_well_formed(&two);
            for route in &two.config.routes {
                let (namespace, _) = route.place.configmap.as_ref().unwrap().split_once('/').unwrap();
                if namespace != "byway" {
                    assert_confined(route, namespace, &two.config);
                }
            }
            let again = load_with_teams(&sources, &[], &teams, &two.last_good);
            prop_assert_eq!(without_places(again.config), without_places(two.config.clone()));
            histories = [none, one, two].map(|loaded| loaded.last_good);
        }
    }
}

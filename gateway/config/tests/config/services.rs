//! Routes from the annotations of ExternalName Services.

use byway_config::{
    Loader, Route, Service, ServiceSettings, Services,
    Standing::{Broken, Current, LastGood as Kept},
    Via,
    limits::MAX_TEAM_ROUTES,
};

use super::*;

const EXITS: &str = "exits:
  t: {interface: tun0, delegateTo: a, allow: 192.0.2.0/24}
  u: {interface: tun1}
";
const FQDN: &str = "tailscale.com/tailnet-fqdn";
const IP: &str = "tailscale.com/tailnet-ip";
const TO: (&str, &str) = ("byway/to", "192.0.2.7");
const VIA: (&str, &str) = ("byway/via", "t");

type Annotations<'a> = &'a [(&'a str, &'a str)];

fn service(namespace: &str, name: &str, annotations: Annotations) -> Service {
    let annotations = annotations.iter();
    Service {
        uid: String::new(),
        namespace: namespace.into(),
        name: name.into(),
        annotations: annotations
            .map(|&(key, value)| (key.into(), value.into()))
            .collect(),
    }
}

/// With byway in the namespace `byway`, and `t` as the tailnet exit.
fn services(all: Vec<Service>) -> Services {
    let (own, teams) = all.into_iter().partition(|it| it.namespace == "byway");
    let settings = ServiceSettings {
        cluster_domain: "k8s.example".into(),
        tailnet_exit: Some("t".into()),
    };
    Services {
        own,
        teams,
        settings,
    }
}

fn edit(before: &LastGood, team: &[Source], services: &Services) -> Loaded {
    let mut loader = Loader::default();
    let loaded = loader.load(&[key("main", "k", EXITS)], &[], team, services, before);
    let problems = loader.lint(&loaded.config).unwrap();
    Loaded { problems, ..loaded }
}

fn one(namespace: &str, annotations: Annotations) -> Loaded {
    let all = services(vec![service(namespace, "db", annotations)]);
    edit(&LastGood::default(), &[], &all)
}

fn summary(route: &Route) -> String {
    let Via::Exits(exits) = &route.via else {
        panic!("{route:?} is direct");
    };
    let ports: Vec<_> = route.ports.iter().map(ToString::to_string).collect();
    let to = route.to.as_ref().unwrap();
    format!("{to} via {} ports {}", exits.join("+"), ports.join("+"))
}

#[test]
fn annotations_become_a_route_for_the_cluster_name() {
    let cases: &[(Annotations, &str)] = &[
        (
            &[
                ("byway/to", "DB.example:5432"),
                ("byway/via", "u, t"),
                ("byway/ports", "22,443/tcp"),
            ],
            "db.example:5432 via u+t ports 22+443/tcp",
        ),
        (
            &[(FQDN, "db.tail1.ts.net.")],
            "db.tail1.ts.net via t ports ",
        ),
        (&[(FQDN, ""), (IP, "fd7a::9")], "fd7a::9 via t ports "),
        (
            &[("tailscale.com/ts-tailnet-target-ip", "100.64.0.9")],
            "100.64.0.9 via t ports ",
        ),
        (
            &[(IP, "100.64.0.9"), ("byway/via", "u")],
            "100.64.0.9 via u ports ",
        ),
        (&[(IP, "100.64.0.9"), TO, VIA], "192.0.2.7 via t ports "),
    ];
    for (annotations, wanted) in cases {
        let loaded = one("byway", annotations);
        assert_eq!(loaded.problems, []);
        assert_eq!(standings(&loaded), [("Service/db", Current)]);
        let route = &loaded.config.routes[0];
        assert_eq!(summary(route), *wanted);
        assert_eq!(route.matches[0].to_string(), "db.byway.svc.k8s.example");
        assert_eq!((&route.team, &route.from), (&None, &Default::default()));
    }
}

#[test]
fn tailscale_s_annotations_are_left_alone_with_no_tailnet_exit() {
    let annotated = |namespace| service(namespace, "db", &[(IP, "100.64.0.9")]);
    let mut all = services(["byway", "a", "undelegated"].map(annotated).into());
    all.settings.tailnet_exit = None;
    let loaded = edit(&LastGood::default(), &[], &all);
    assert_eq!((loaded.config.routes, loaded.problems), (vec![], vec![]));
}

#[test]
fn an_error_names_the_service_and_the_annotation() {
    let cases: &[(Annotations, &str)] = &[
        (&[TO], "byway/via: is missing"),
        (&[VIA], "byway/to: is missing"),
        (
            &[TO, VIA, ("byway/port", "22")],
            "byway/port: unknown annotation, did you mean `byway/ports`",
        ),
        (
            &[TO, VIA, ("byway/ports", "")],
            "byway/ports: the value is empty",
        ),
        (
            &[TO, ("byway/via", "direct")],
            "byway/via: a Service's route cannot go `direct`",
        ),
        (&[TO, ("byway/via", "[t]")], "byway/via: found brackets"),
        (
            &[TO, ("byway/via", "a,b,c,d,e")],
            "byway/via: `via` lists 5 exits",
        ),
        (
            &[TO, ("byway/via", "u")],
            "byway/via: no exit `u` is delegated",
        ),
        (
            &[("byway/to", "198.51.100.1"), VIA],
            "byway/to: `198.51.100.1` is outside",
        ),
        (
            &[(IP, "198.51.100.1")],
            "tailscale.com/tailnet-ip: `198.51.100.1` is outside",
        ),
        (
            &[(IP, "db.example")],
            "tailscale.com/tailnet-ip: found `db.example`; write an address",
        ),
        (
            &[(FQDN, "db.example:22")],
            "tailscale.com/tailnet-fqdn: found `db.example:22`",
        ),
        (
            &[(FQDN, "db.example"), (IP, "192.0.2.7")],
            "tailscale.com/tailnet-fqdn: does not go with",
        ),
        // A value is data, whatever it would mean as YAML.
        (
            &[("byway/to", "192.0.2.7\nonFailure: direct"), VIA],
            "byway/to: ",
        ),
        (&[TO, ("byway/via", "t, from: {host: true}")], "byway/via: "),
    ];
    for (annotations, part) in cases {
        let loaded = one("a", annotations);
        let (errors, wanted) = (errors(&loaded), format!("Service a/db, annotation {part}"));
        assert!(
            errors.len() == 1 && errors[0].contains(&wanted),
            "{errors:#?}"
        );
        assert_eq!(standings(&loaded), [("a/Service/db", Broken)]);
    }
}

#[test]
fn another_namespace_s_service_is_a_team_s() {
    let loaded = one("a", &[TO, VIA]);
    assert_eq!(loaded.problems, []);
    let route = &loaded.config.routes[0];
    assert_eq!(route.from.namespaces, ["a"]);
    assert_eq!(
        route.team.as_ref().unwrap().allow,
        ["192.0.2.0/24".parse().unwrap()]
    );

    let refused = one("b", &[TO, VIA]);
    assert_error(
        &refused,
        "Service b/db: no exit is delegated to namespace `b`",
    );
    assert_eq!(refused.config.routes, []);
}

#[test]
fn an_operators_service_serves_every_namespace_that_its_exit_is_delegated_to() {
    let exits = key(
        "main",
        "k",
        &EXITS.replace("delegateTo: a", "delegateTo: [b, a]"),
    );
    for (namespace, annotations, served) in [
        ("a", &[(FQDN, "db.example")][..], &["a", "b"][..]),
        ("a", &[TO, VIA], &["a"]),
        // The exit is not delegated to its own namespace.
        ("c", &[(FQDN, "db.example")], &[]),
    ] {
        let all = services(vec![service(namespace, "db", annotations)]);
        let loaded = Loader::default().load(
            std::slice::from_ref(&exits),
            &[],
            &[],
            &all,
            &LastGood::default(),
        );
        let routes = loaded.config.routes.iter();
        let namespaces = Vec::from_iter(routes.flat_map(|route| &route.from.namespaces));
        assert_eq!(namespaces, served, "{namespace}: {annotations:?}");
    }
}

#[test]
fn a_broken_service_keeps_its_route_and_a_deleted_one_does_not() {
    for (namespace, id) in [("byway", "Service/db"), ("a", "a/Service/db")] {
        let good = one(namespace, &[TO, VIA]);
        let broken = services(vec![service(namespace, "db", &[("byway/to", "a..b"), VIA])]);
        let kept = edit(&good.last_good, &[], &broken);
        assert_eq!(standings(&kept), [(id, Kept)]);
        assert_eq!(kept.config.routes[0].to, good.config.routes[0].to);
        assert_eq!(
            edit(&kept.last_good, &[], &services(vec![])).config.routes,
            []
        );
    }
}

#[test]
fn services_share_a_namespace_s_quota_with_its_configmaps_but_no_id() {
    let team = [key_in(
        "a",
        "service",
        "k",
        &routes(&["name: s0, match: 192.0.2.1, via: t"]),
    )];
    let many = |count| {
        services(
            (0..count)
                .map(|n| service("a", &format!("s{n}"), &[TO, VIA]))
                .collect(),
        )
    };
    let full = edit(&LastGood::default(), &team, &many(MAX_TEAM_ROUTES - 1));
    assert_eq!(full.problems, []);
    assert_eq!(full.config.routes.len(), MAX_TEAM_ROUTES);

    let over = edit(&full.last_good, &team, &many(MAX_TEAM_ROUTES));
    assert_error(
        &over,
        "Service a/s63: this namespace has 65 routes, over its quota",
    );
    let before: Vec<_> = standings(&full)
        .into_iter()
        .map(|(id, _)| (id, Kept))
        .collect();
    assert_eq!(standings(&over), before);
}

//! The evaluation of routes against the compiled plan, and the explicit proxy against both.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use byway_config::{
    Config, LastGood, Origin, Protocol, Server, Source,
    ids::id_of,
    load_with_teams,
    matching::{Answers, Sender, ports_cover},
};
use byway_core::{
    exits::Exits,
    names::{Holder, Leases, NameIndex, Names, Scope},
    policy::{
        door::{Halt, Refusal, Request, Rules, Way, server_named},
        evaluate::{Attempt, Audience, Dialled, World, names_at},
        plan::{Coverage, Inputs, Plan},
        rules::rule_in,
    },
};
use byway_ebpf::routing::{Exit, ExitKey, Rule, action};
use ipnet::IpNet;
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

const EXITS: &str = "cluster: 100.64.0.6/31
exits:
  t: {interface: tun0, delegateTo: blue, allow: 100.64.0.0/30, delegateDoor: true}
  r: {interface: tun1, resolver: 100.64.0.53}
  p: {proxy: 'http://proxy', delegateTo: blue, allow: 100.64.0.0/30, delegateDoor: true}
";
const NAMES: [&str; 4] = ["a.x.test", "b.x.test", "c.test", "d.cluster.local"];

fn config(own: &[impl AsRef<str>], teams: &[impl AsRef<str>]) -> Config {
    fn source(namespace: &str, head: &str, routes: &[impl AsRef<str>]) -> Source {
        let lines = routes.iter().map(|it| format!("  - {{{}}}\n", it.as_ref()));
        Source {
            origin: Origin::ConfigMap {
                namespace: namespace.into(),
                name: "m".into(),
                key: "k".into(),
            },
            text: format!("{head}routes:\n{}", lines.collect::<String>()),
        }
    }
    let (own, teams) = (source("byway", EXITS, own), source("blue", "", teams));
    load_with_teams(&[own], &[], &[teams], &LastGood::default()).config
}

fn scope() -> Scope {
    Scope {
        cluster_domain: "cluster.local".into(),
        ..Scope::default()
    }
}

fn pod(namespace: &str, app: &str) -> Sender {
    Sender::KnownPod {
        namespace_labels: None,
        service_account: None,
        address: [10, 244, 0, 2].into(),
        namespace: namespace.into(),
        labels: [("app".to_owned(), app.to_owned())].into(),
    }
}

fn plan(config: &Config, answers: &Answers, leases: &Leases) -> Plan {
    Plan::compile(&Inputs {
        index: &NameIndex::new(&config.routes, &scope()),
        names: &answers.clone().into(),
        leases,
        cluster: &config.cluster,
        protected: &BTreeSet::new(),
    })
}

/// With each group in the place of its number.
fn spelt_out(plan: &Plan) -> BTreeMap<IpNet, String> {
    let entry = |(prefix, it): (&IpNet, &Coverage)| {
        let group = it.group.map(|it| &plan.groups[it]);
        (
            *prefix,
            format!(
                "{:?}",
                (
                    group,
                    it.identify,
                    it.is_of_name,
                    plan.true_addresses.get(&prefix.addr())
                )
            ),
        )
    };
    plan.destinations.iter().map(entry).collect()
}

/// `tables.rs` holds the kernel's maps against this reading of a plan.
fn planned(plan: &Plan, sender: &Sender, address: IpAddr, port: u16) -> Rule {
    let rule = rule_in(
        plan.candidates(address),
        Audience::Known(sender),
        Protocol::Tcp,
        port,
    );
    Rule {
        observer: 0,
        ..rule
    }
}

#[test]
fn a_broken_route_rejects_what_its_working_twin_excepts() {
    let own = [
        "name: a, match: 192.0.2.0/24, via: nowhere",
        "name: b, match: 192.0.2.0/24, except: 192.0.2.7, via: t",
    ];
    let plan = plan(&config(&own, &[""; 0]), &Answers::new(), &Leases::default());
    let rule = |last| planned(&plan, &pod("blue", "web"), [192, 0, 2, last].into(), 443);
    assert_eq!(
        (rule(6).route, rule(6).action),
        (id_of("m/b"), action::FORWARD)
    );
    assert_eq!(
        (rule(7).route, rule(7).action),
        (id_of("m/a"), action::REFUSE_BROKEN)
    );
}

fn rules(config: &Config, up: &[&str]) -> Rules {
    let entry = |(index, name): (usize, &&str)| {
        let key = ExitKey {
            exit: id_of(name),
            family: byway_ebpf::address::family::V4.into(),
        };
        let ifindex = index as u32;
        (
            key,
            Exit {
                ifindex,
                ..bytemuck::Zeroable::zeroed()
            },
        )
    };
    let all = ["t", "r", "p"].iter().enumerate();
    Rules {
        routes: config.routes.clone(),
        exits: config.exits.clone(),
        usable: Exits {
            up: all
                .filter(|(_, name)| up.contains(name))
                .map(entry)
                .collect(),
            ..Exits::default()
        },
        scope: scope(),
        never_captured: config.cluster.clone(),
    }
}

/// Also gives the request, whose `resolved` shows what was looked up.
fn syn_record(
    rules: &Rules,
    sender: &Sender,
    host: &str,
    port: u16,
    dns: &Answers,
) -> (Request, Result<Vec<Way>, Refusal>) {
    let server = server_named(host).unwrap();
    let mut request = Request {
        sender: sender.clone(),
        names: match server {
            Server::Address(address) => names_at(address, dns),
            Server::Name(_) => Answers::new(),
        },
        server,
        port,
        resolved: BTreeMap::new(),
    };
    loop {
        match rules.ways(&request) {
            Ok(ways) => return (request, Ok(ways)),
            Err(Halt::Refuse(refusal)) => return (request, Err(refusal)),
            Err(Halt::Resolve(key)) => {
                assert!(
                    !request.resolved.contains_key(&key),
                    "{key} is asked for twice"
                );
                let found = dns.get(&key).into_iter().flatten().copied().collect();
                request.learn(key, found, dns);
            }
        }
    }
}

fn address() -> impl Strategy<Value = IpAddr> {
    prop_oneof![
        12 => (0..8u8).prop_map(|last| IpAddr::from([100, 64, 0, last])),
        1 => select(vec![IpAddr::from([127, 0, 0, 1]), [169, 254, 0, 1].into(), [0; 4].into()]),
    ]
}

fn route() -> impl Strategy<Value = String> {
    let destination = || {
        let others = [
            "'*.x.test'",
            "'*.test'",
            "'*'",
            "0.0.0.0/0",
            "100.64.0.0/30",
            "100.64.0.2/31",
            "100.64.0.1",
        ];
        select([&NAMES[..], &others].concat())
    };
    let maybe = |fields: &[&'static str]| select([fields, &["", ""]].concat());
    let fields = [
        maybe(&["ports: 22,", "ports: [80, 22/udp],"]),
        maybe(&["from: {labels: app=git},", "from: {host: true},"]),
        maybe(&["", "", "to: 100.64.0.3,", "to: 'c.test:8080',"]),
        maybe(&["address: virtual,"]),
        maybe(&["", "", "mode: observe,"]),
        maybe(&["onFailure: direct,"]),
        select(vec!["door: true,", "door: true,", ""]),
        select(vec![
            "via: t",
            "via: t",
            "via: r",
            "via: [p, t]",
            "via: direct",
            "via: unknown",
        ]),
    ];
    (vec(destination(), 1..3), vec(destination(), 0..2), fields).prop_map(
        |(matches, except, fields)| {
            let [matches, except] = [matches, except].map(|list| list.join(", "));
            format!(
                "match: [{matches}], except: [{except}], {}",
                fields.join(" ")
            )
        },
    )
}

fn answers() -> impl Strategy<Value = Answers> {
    let keys = NAMES.iter().flat_map(|name| {
        [
            name.to_string(),
            format!("{name}@r"),
            format!("{name}@~real"),
        ]
    });
    let keys: Vec<String> = keys.collect();
    vec(vec(address(), 0..3), keys.len()).prop_map(move |all| {
        let sets = all.into_iter().map(BTreeSet::from_iter);
        keys.iter().cloned().zip(sets).collect()
    })
}

fn sender() -> impl Strategy<Value = Sender> {
    select(vec![
        pod("blue", "git"),
        pod("blue", "web"),
        pod("green", "git"),
        Sender::Host,
    ])
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Default::default() })]

    #[test]
    fn the_contest_has_the_plan_s_winner_for_addresses_and_virtual_ips(
        own in vec(route(), 0..6), teams in vec(route(), 0..3), answers in answers(), sender in sender(), port in select(vec![22u16, 80]),
    ) {
        let config = config(&own, &teams);
        let mut leases = Leases::default().resume(&["198.18.0.0/15".parse().unwrap()]);
        for name in NAMES {
            leases.grant(name, Holder::Administrator, Duration::ZERO, |_| false);
        }
        let (plan, scope) = (plan(&config, &answers, &leases), scope());
        let world = World { routes: &config.routes, node_labels: None, scope: &scope, never_captured: &config.cluster };
        let plain = (0..8).map(|last| IpAddr::from([100, 64, 0, last])).map(|it| (it, None));
        for (address, name) in plain.chain(leases.iter().map(|(it, name)| (it, Some(name)))) {
            let expected = planned(&plan, &sender, address, port);
            let real = plan.true_addresses.get(&address).copied();
            let dialled = name.map_or(Dialled::Address(address), |name| Dialled::VirtualIp(name, real));
            let names = dialled.address().map(|it| names_at(it, &answers)).unwrap_or_default();
            let evaluation = world.evaluate(&Attempt { sender: &sender, dialled, names: &names, protocol: Protocol::Tcp, port });
            prop_assert_eq!(evaluation.rule().route, expected.route, "{:?}: {:#?}", dialled, evaluation);
        }
    }

    #[test]
    fn an_updated_plan_is_the_one_that_would_be_compiled(
        own in vec(route(), 0..6), teams in vec(route(), 0..3), states in vec((answers(), vec(address(), 0..2), 0..=NAMES.len()), 2..5),
    ) {
        let (config, scope) = (config(&own, &teams), scope());
        let index = NameIndex::new(&config.routes, &scope);
        let (mut plan, mut before, mut known_leases) = (None::<Plan>, Answers::new(), BTreeSet::new());
        for (answers, protected, leased) in states {
            let mut leases = Leases::default().resume(&["198.18.0.0/15".parse().unwrap()]);
            for name in &NAMES[..leased] {
                leases.grant(name, Holder::Administrator, Duration::ZERO, |_| false);
            }
            let inputs = Inputs {
                index: &index,
                names: &Names::from(answers.clone()),
                leases: &leases,
                cluster: &config.cluster,
                protected: &protected.into_iter().map(|it| IpNet::from(it).supernet().unwrap()).collect(),
            };
            let mut changes = answers.clone();
            changes.retain(|key, addresses| {
                *addresses = &*addresses ^ &before.get(key).cloned().unwrap_or_default();
                !addresses.is_empty()
            });
            let leased = BTreeSet::from_iter(leases.iter().map(|it| it.0));
            let (compiled, earlier) = (Plan::compile(&inputs), plan.as_ref().map(spelt_out).unwrap_or_default());
            match plan.as_mut().and_then(|it| Some((it.update(&inputs, &changes, &(&leased ^ &known_leases), true)?, it))) {
                Some((patch, updated)) => {
                    let wanted = spelt_out(&compiled);
                    prop_assert_eq!(&spelt_out(updated), &wanted);
                    for prefix in earlier.keys().chain(wanted.keys()).filter(|it| earlier.get(it) != wanted.get(it)) {
                        prop_assert!(patch.prefixes.contains(prefix), "{prefix} changed in silence");
                    }
                }
                None => plan = Some(compiled),
            }
            (before, known_leases) = (answers, leased);
        }
    }

    #[test]
    fn the_door_serves_an_address_just_when_the_plan_s_route_says_so(
        own in vec(route(), 0..6), teams in vec(route(), 0..3), answers in answers(), sender in sender(), port in select(vec![22u16, 80]),
    ) {
        let config = config(&own, &teams);
        let (plan, rules) = (plan(&config, &answers, &Leases::default()), rules(&config, &["t", "r", "p"]));
        for address in (0..8).map(|last| IpAddr::from([100, 64, 0, last])) {
            let rule = planned(&plan, &sender, address, port);
            let route = config.routes.iter().find(|it| id_of(&it.id) == rule.route).filter(|it| it.door);
            match (syn_record(&rules, &sender, &address.to_string(), port, &answers).1, route) {
                (Ok(ways), Some(route)) => prop_assert!(ways.iter().all(|way| way.route == route.id)),
                (Ok(ways), None) => prop_assert!(false, "{address} is served by {ways:?}"),
                // The kernel lets an address of `to` through as it is, where the explicit proxy goes by `to` anew.
                (Err(_), Some(route)) => prop_assert!(route.to.is_some() || ![action::FORWARD, action::DIRECT].contains(&rule.action)),
                (Err(refusal), None) => prop_assert_eq!(refusal, Refusal::NoRoute),
            }
        }
    }

    #[test]
    fn whatever_names_resolve_to_the_door_stays_within_its_routes(
        own in vec(route(), 0..6), teams in vec(route(), 0..3), answers in answers(), sender in sender(),
        up in proptest::sample::subsequence(vec!["t", "r", "p"], 0..=3), port in select(vec![22u16, 80]),
    ) {
        let config = config(&own, &teams);
        let rules = rules(&config, &up);
        let mut shut = rules.clone();
        shut.routes.iter_mut().for_each(|route| route.door = false);
        for host in NAMES.into_iter().chain(["100.64.0.1", "100.64.0.7", "127.0.0.1", "::ffff:127.0.0.1", "0.0.0.0"]) {
            let (request, ways) = syn_record(&rules, &sender, host, port, &answers);
            for way in ways.into_iter().flatten() {
                let route = config.routes.iter().find(|it| it.id == way.route).unwrap();
                prop_assert!(route.door && route.from.selects(&sender) == Some(true) && ports_cover(&route.ports, Protocol::Tcp, port));
                prop_assert!(way.exit.iter().all(|exit| up.contains(&exit.as_str()) && route.exits().contains(exit)));
                match way.server {
                    Server::Address(IpAddr::V4(address)) => {
                        let [first, .., last] = address.octets();
                        prop_assert!(first == 100 && last < if route.team.is_some() { 4 } else { 6 }, "{way:?}");
                    }
                    _ => prop_assert!(way.exit.as_deref() == Some("p") && route.team.is_none()),
                }
                prop_assert!(rules.still_allows(&sender, &request, &way), "{way:?}");
                prop_assert!(!shut.still_allows(&sender, &request, &way));
            }
            let (request, ways) = syn_record(&shut, &sender, host, port, &answers);
            prop_assert_eq!((request.resolved.len(), ways), (0, Err(Refusal::NoRoute)));
        }
    }
}

#[test]
fn the_door_follows_each_field_of_a_route() {
    let at = |last| BTreeSet::from([IpAddr::from([100, 64, 0, last])]);
    let dns = [
        ("a.test", at(1)),
        ("a.test@r", at(2)),
        ("b.test", at(3)),
        ("far.test", at(5)),
    ];
    let dns: Answers = dns
        .map(|(key, addresses)| (key.to_owned(), addresses))
        .into();
    let way = |own: &[&str], teams: &[&str], up: &[&str], host: &str| {
        let rules = rules(&config(own, teams), up);
        match syn_record(&rules, &pod("blue", "git"), host, 22, &dns).1 {
            Ok(ways) => format!("{:?} {:?} {}", ways[0].exit, ways[0].server, ways[0].port),
            Err(refusal) => format!("{refusal:?}"),
        }
    };
    let all = ["t", "r", "p"];
    for (fields, up, expected) in [
        ("via: t", &all[..], r#"Some("t") Address(100.64.0.1) 22"#),
        ("via: r", &all, r#"Some("r") Address(100.64.0.2) 22"#),
        ("via: [p, t]", &all, r#"Some("p") Name("a.test") 22"#),
        ("via: [p, t]", &["t"], r#"Some("t") Address(100.64.0.1) 22"#),
        (
            "via: t, to: 'b.test:2222'",
            &all,
            r#"Some("t") Address(100.64.0.3) 2222"#,
        ),
        (
            "via: p, to: 'b.test:2222'",
            &all,
            r#"Some("p") Name("b.test") 2222"#,
        ),
        ("via: t, to: gone.test", &all, "NoAddress"),
        ("via: t", &[], "ExitDown"),
        (
            "via: r, onFailure: direct",
            &[],
            "None Address(100.64.0.1) 22",
        ),
        ("via: direct", &all, "None Address(100.64.0.1) 22"),
        ("via: t, ports: 22/udp", &all, "NoRoute"),
        ("via: t, except: 100.64.0.1", &all, "NoRoute"),
        ("via: t, mode: observe", &all, "NoRoute"),
        ("via: t, from: {labels: app=web}", &all, "NoRoute"),
    ] {
        let route = format!("match: a.test, door: true, {fields}");
        assert_eq!(way(&[&route], &[], up, "a.test"), expected, "{fields}");
    }
    let wide = "match: ['*', 100.64.0.0/29], except: b.test, door: true, via: t";
    for (host, expected) in [
        ("b.test", "NoRoute"),
        ("100.64.0.3", "NoRoute"),
        ("x.localhost", "NoRoute"),
        ("x.cluster.local", "NoRoute"),
    ] {
        assert_eq!(way(&[wide], &[], &all, host), expected, "{host}");
    }
    assert_eq!(
        way(&[wide, "match: a.test, via: t"], &[], &all, "a.test"),
        "NoRoute"
    );
    let teams = ["match: [a.test, far.test], door: true, via: p"];
    assert_eq!(
        way(&[], &teams, &all, "a.test"),
        r#"Some("p") Address(100.64.0.1) 22"#
    );
    assert_eq!(way(&[], &teams, &all, "far.test"), "NoRoute");
}

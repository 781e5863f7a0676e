//! Names over time, what senders are told for them, and their virtual IPs.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use bytemuck::Zeroable;
use byway_config::{LastGood, Origin, Route, Source};
use byway_core::{
    exits::Exits,
    names::{
        Demand, Directory, Holder, Leases, MAX_LEARNED_PER_POD, NameIndex, NameStore, Names,
        Records, Reply, Resolution, Scope,
    },
    policy::{
        plan::{Inputs, Plan},
        tables::{Tables, Write},
    },
};
use byway_ebpf::{
    dns::{Answer, MAX_ANSWERS},
    routing::action,
};

const NAME: &str = "git.example.com";
const GRACE: Duration = Duration::from_secs(3600);

fn routes(list: &str) -> Vec<Route> {
    let text = format!("exits: {{a: {{interface: a}}}}\nroutes: [{list}]");
    byway_config::load(
        &[Source {
            origin: Origin::File { path: "f".into() },
            text,
        }],
        &[],
        &LastGood::default(),
    )
    .config
    .routes
}

fn git() -> Vec<Route> {
    routes("{match: git.example.com, via: a}")
}

fn tracked(routes: &[Route]) -> Names {
    let mut names = Names::default().resume(GRACE);
    names.track(&NameIndex::new(routes, &scope()), at(0));
    names
}

fn server(last: u8) -> IpAddr {
    [100, 64, 0, last].into()
}

fn answer(last: u8, ttl: u64) -> Resolution {
    [(vec![server(last)], Some(at(ttl))), (vec![], None)].map(|(addresses, ttl)| {
        Ok(Records {
            exists: true,
            addresses,
            ttl,
            ..Records::default()
        })
    })
}

fn no_such_name() -> Resolution {
    [(); 2].map(|()| {
        Ok(Records {
            exists: false,
            addresses: vec![],
            ttl: None,
            ..Records::default()
        })
    })
}

fn at(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

fn scope() -> Scope {
    Scope {
        cluster_domain: "cluster.local".into(),
        search_domains: vec!["lab.corp.example".into()],
        vital: vec!["api.corp.example".into()],
        answers_host: true,
        ..Scope::default()
    }
}

fn plan(routes: &[Route], names: &Names, leases: &Leases) -> Plan {
    Plan::compile(&Inputs {
        index: &NameIndex::new(routes, &scope()),
        names,
        leases,
        cluster: &[],
        protected: &BTreeSet::new(),
    })
}

fn claimed(names: &Names, routes: &[Route]) -> BTreeSet<IpAddr> {
    plan(routes, names, &Leases::default())
        .captured()
        .map(|it| it.addr())
        .collect()
}

fn pool(text: &str) -> Leases {
    Leases::default().resume(&[text.parse().unwrap()])
}

#[test]
fn a_name_is_asked_again_at_its_ttl_within_bounds() {
    let mut names = tracked(&git());
    assert_eq!(names.take_due(at(100)), [NAME]);
    assert_eq!(
        (names.take_due(at(100)).len(), names.unsettled()),
        (0, Some(NAME))
    );
    for (ttl, due, changed) in [(5, 105, true), (0, 101, false), (86_400, 130, false)] {
        assert_eq!(names.record(NAME, answer(7, ttl), at(100)), changed);
        assert_eq!(names.next_due(), Some(at(due)));
    }
}

#[test]
fn an_outage_keeps_the_last_addresses_and_is_reported() {
    let mut names = tracked(&git());
    names.record(NAME, answer(7, 5), at(0));
    names.record(
        NAME,
        [Err("no answer".into()), Err("no answer".into())],
        at(5),
    );
    assert_eq!(
        names.get(NAME).unwrap().current,
        BTreeSet::from([server(7)])
    );
    assert!(
        names.problems(&git())[0]
            .message
            .contains("last addresses stay in use: no answer")
    );
}

#[test]
fn a_lost_address_stays_routed_for_the_grace_after_its_last_use() {
    let (mut names, leases) = (tracked(&git()), Leases::default());
    names.record(NAME, answer(7, 5), at(0));
    names.record(NAME, answer(8, 5), at(0));
    assert_eq!(
        names.get(NAME).unwrap().current,
        BTreeSet::from([server(8)])
    );
    assert_eq!(names.overdue(&leases, GRACE - at(1)), [].into());
    assert_eq!(names.overdue(&leases, GRACE), [server(7)].into());
    for now in [GRACE, GRACE + at(1000)] {
        names.expire(now, &leases, |_| Some(at(1000)), |_| false);
        assert_eq!(names.routed()[NAME], BTreeSet::from([server(7), server(8)]));
    }
    names.expire(GRACE + at(1100), &leases, |_| Some(at(1000)), |_| false);
    assert_eq!(names.routed()[NAME], BTreeSet::from([server(8)]));
}

#[test]
fn one_busy_address_keeps_only_one_name_of_a_zone() {
    let mut names = tracked(&[]);
    for key in ["a.x.test", "b.x.test", "a.y.test"] {
        names.demand(key, 16, true, at(0));
        names.record(key, answer(7, 5), at(0));
    }
    names.expire(
        2 * GRACE,
        &Leases::default(),
        |_| Some(2 * GRACE),
        |_| false,
    );
    assert!(names.routed().keys().eq(["a.x.test", "a.y.test"]));
}

#[test]
fn the_log_gives_back_what_was_known_even_on_a_newer_snapshot() {
    let (mut names, mut log) = (tracked(&git()), Vec::new());
    let mut store = |names: &mut Names| {
        let changes = names.take_changes();
        log.extend(names.records(&changes));
    };
    for (second, last) in [(0, 7), (1, 8), (3000, 9), (3001, 8)] {
        names.record(NAME, answer(last, 5), at(second));
        names.note_told(NAME, &mut vec![server(last + 10)], at(second));
        store(&mut names);
    }
    names.expire(GRACE + at(2), &Leases::default(), |_| None, |_| false);
    store(&mut names);
    assert_eq!(names.routed()[NAME], [8, 9, 18, 19].map(server).into());
    let mut read = NameStore::default();
    for _ in 0..2 {
        log.iter().for_each(|record| read.apply(record.clone()));
        assert_eq!(read.names.routed(), names.routed());
        assert_eq!(read.names.get(NAME).unwrap().current, [server(8)].into());
    }
}

#[test]
fn many_steady_names_are_refreshed_in_turn_and_on_demand() {
    let listed = Vec::from_iter((0..4000).map(|number| format!("{number}.example.com")));
    let mut names = tracked(&routes(&format!("{{match: {listed:?}, via: a}}")));
    let mut lookups = 0;
    for second in 0..1000 {
        for key in names.take_due(at(second)) {
            names.record(&key, answer(7, 5), at(second));
            lookups += 1;
        }
    }
    assert!((36_000..=46_000).contains(&lookups), "{lookups}");
    let is_stale = |key: &&String| names.get(key).unwrap().fresh_until < at(1000);
    let key = &listed.iter().find(is_stale).unwrap().clone();
    assert_eq!(names.demand(key, 16, true, at(1000)), Demand::Lookup);
    // One that has changed goes by its TTL again.
    names.record(key, answer(8, 5), at(1000));
    assert!(names.take_due(at(1005)).contains(key));
}

#[test]
fn a_name_with_no_room_for_more_addresses_keeps_all_that_it_had() {
    let mut names = tracked(&[]);
    names.demand(NAME, 16, true, at(0));
    let batch =
        |number: u8| Vec::from_iter((0..=255).map(|host| IpAddr::from([100, 64, number, host])));
    for number in 0..200 {
        let found = Records {
            exists: true,
            addresses: batch(number),
            ..Records::default()
        };
        names.record(NAME, [Ok(found), Ok(Records::default())], at(0));
    }
    let entry = names.get(NAME).unwrap();
    assert!((0..=128).flat_map(batch).all(|it| entry.has(it)));
    assert!(entry.current.iter().copied().eq(batch(128)));
    assert_eq!(names.last_refused().unwrap().0, NAME);
}

#[test]
fn an_address_that_pods_were_told_stays_routed_through_an_edit() {
    let mut names = tracked(&git());
    names.record(NAME, answer(7, 5), at(0));
    for (to, expected) in [(8, vec![7, 8]), (9, vec![7, 8, 9])] {
        let edited = routes(&format!(
            "{{match: '*.example.com', to: {}, via: a}}",
            server(to)
        ));
        names.track(&NameIndex::new(&edited, &scope()), at(1));
        names.follow_targets(&edited, at(1));
        assert_eq!(
            claimed(&names, &edited),
            expected.into_iter().map(server).collect()
        );
    }
}

#[test]
fn stored_names_open_and_need_no_lookup_to_be_in_force() {
    let stored = r#"{"git.example.com":{"current":["100.64.0.8"],"retired":{"100.64.0.7":3600}}}"#;
    let mut names: Names = serde_json::from_str(stored).unwrap();
    names.track(&NameIndex::new(&git(), &scope()), at(0));
    assert_eq!(names.routed()[NAME], BTreeSet::from([server(7), server(8)]));
    assert_eq!(names.unsettled(), None);
    assert_eq!(names.take_due(at(0)).len(), 1);
}

#[test]
fn a_pod_at_its_quota_is_refused_and_evicts_nothing() {
    let mut names = tracked(&[]);
    assert_eq!(names.demand(NAME, 17, true, at(0)), Demand::Lookup);
    for number in 0..MAX_LEARNED_PER_POD {
        assert_eq!(
            names.demand(&format!("{number}.example.com"), 16, false, at(0)),
            Demand::Nothing
        );
    }
    assert_eq!(
        names.demand("more.example.com", 16, true, at(0)),
        Demand::OverQuota
    );
    assert_eq!(names.demand(NAME, 16, true, at(0)), Demand::Running);
    assert_eq!(
        names.demand("more.example.com", 17, true, at(0)),
        Demand::Lookup
    );
    assert_eq!(names.over_quota().collect::<Vec<_>>(), [16]);
}

#[test]
fn the_most_specific_route_gives_the_answer() {
    let routes = routes(
        "{name: all, match: '*', via: a}, {name: corp, match: '*.corp.example', except: www.corp.example, via: a},
         {name: lab, match: '*.lab.corp.example', via: a}, {name: one, match: a.lab.corp.example, via: a},
         {name: ssh, match: b.corp.example, ports: 22, via: a}, {name: v, match: b.corp.example, ports: 443, address: virtual, via: a}",
    );
    let scope = scope();
    let index = NameIndex::new(&routes, &scope);
    for (name, expected) in [
        ("a.lab.corp.example", Some("one")),
        ("x.y.lab.corp.example", Some("lab")),
        ("lab.corp.example", Some("corp")),
        ("b.corp.example", Some("v")),
        ("corp.example", Some("all")),
        ("xcorp.example", Some("all")),
        ("www.corp.example", Some("all")),
        ("api.corp.example", None),
        ("db.default.svc.cluster.local", None),
        ("single", None),
    ] {
        assert_eq!(
            index.viewers(name).first().map(|route| route.name.as_str()),
            expected,
            "{name}"
        );
    }
}

#[test]
fn a_wildcard_with_to_answers_an_expanded_name_only_if_it_exists() {
    let (routes, scope) = (
        routes("{match: '*.corp.example', to: 100.64.0.9, via: a}"),
        scope(),
    );
    for (name, is_answered) in [
        ("a.b.corp.example", true),
        ("github.com.corp.example", false),
        ("git.lab.corp.example", false),
    ] {
        let mut names = tracked(&routes);
        names.demand(name, 16, true, at(0));
        names.record(name, no_such_name(), at(0));
        let directory = Directory {
            index: NameIndex::new(&routes, &scope),
            names: &names,
            leases: &Leases::default(),
            exits: &Exits::default(),
        };
        assert_eq!(
            directory.reply(routes.first(), name) != Reply::NoSuchName,
            is_answered,
            "{name}"
        );
    }
}

#[test]
fn a_virtual_ip_goes_to_another_name_only_a_day_after_its_last_use() {
    const DAY: u64 = 86_400;
    let mut leases = pool("198.18.0.0/30");
    assert_eq!(
        ["a", "a", "b", "c"]
            .map(|name| leases.grant(name, Holder::Administrator, at(0), |_| false)),
        [true, false, true, false]
    );
    let of_b = leases.of("b").to_vec();
    leases.review(at(DAY - 1), |name, _| name == "a");
    assert!(!leases.grant("c", Holder::Administrator, at(DAY - 1), |_| false));
    leases.review(at(DAY + 3600), |_, _| false);
    assert!(leases.grant("c", Holder::Administrator, at(DAY + 3600), |_| false));
    assert_eq!((leases.of("a").len(), leases.of("c")), (1, &of_b[..]));
}

#[test]
fn stored_leases_open_and_one_from_an_old_pool_is_routed_but_not_told() {
    let stored: Leases =
        serde_json::from_str(r#"{"198.18.0.7":{"name":"a","until":86400}}"#).unwrap();
    let old: IpAddr = [198, 18, 0, 7].into();
    assert_eq!(
        stored
            .clone()
            .resume(&["198.18.0.0/15".parse().unwrap()])
            .of("a"),
        [old]
    );
    let moved = stored.resume(&["203.0.113.0/24".parse().unwrap()]);
    assert_eq!(
        (moved.of("a").len(), moved.iter().collect::<Vec<_>>()),
        (0, vec![(old, "a")])
    );
}

#[test]
fn names_that_the_kernel_told_with_no_agent_get_a_new_grace() {
    let mut names = tracked(&[]);
    names.demand(NAME, 16, true, at(0));
    names.record(NAME, answer(7, 5), at(0));
    let is_overdue = |names: &Names, now| !names.overdue(&Leases::default(), now).is_empty();
    assert!(is_overdue(&names, 2 * GRACE));
    names.renew_after_absence(2 * GRACE);
    assert!(!is_overdue(&names, 3 * GRACE - at(1)) && is_overdue(&names, 4 * GRACE));
}

#[test]
fn a_name_with_no_record_is_asked_less_and_less_often() {
    let mut names = tracked(&git());
    let waits = [(); 6].map(|()| {
        names.record(NAME, no_such_name(), at(0));
        names.next_due().unwrap().as_secs()
    });
    assert_eq!(waits, [2, 4, 8, 16, 30, 30]);
}

#[test]
fn addresses_from_a_routes_former_resolver_stay_routed() {
    for matched in ["'*.example.com'", NAME] {
        let mut routes = routes(&format!("{{match: {matched}, via: a}}"));
        let mut names = tracked(&routes);
        names.demand(NAME, 16, true, at(0));
        names.record(NAME, answer(7, 5), at(0));
        routes[0].resolver = Some("a".into());
        names.track(&NameIndex::new(&routes, &scope()), at(1));
        assert_eq!(claimed(&names, &routes), [server(7)].into());
    }
}

#[test]
fn a_failing_resolver_does_not_end_a_search_list() {
    let (routes, scope) = (routes("{match: '*.corp.example', via: a}"), scope());
    let directory = Directory {
        index: NameIndex::new(&routes, &scope),
        names: &tracked(&routes),
        leases: &Leases::default(),
        exits: &Exits::default(),
    };
    let replies = [
        "github.com.corp.example",
        "example.de.lab.corp.example",
        "git.lab.corp.example",
    ]
    .map(|name| directory.reply(routes.first(), name));
    assert_eq!(
        replies,
        [Reply::NoSuchName, Reply::NoSuchName, Reply::Failure]
    );
}

#[test]
fn one_pods_names_hold_a_bounded_number_of_addresses() {
    let mut names = tracked(&[]);
    for number in 0..100u8 {
        let addresses = (0..500u16)
            .map(|host| IpAddr::from([100, number, (host >> 8) as u8, host as u8]))
            .collect();
        let key = format!("{number}.example.com");
        names.demand(&key, 16, true, at(0));
        names.record(
            &key,
            [
                Ok(Records {
                    exists: true,
                    addresses,
                    ttl: None,
                    ..Records::default()
                }),
                Err("no answer".into()),
            ],
            at(0),
        );
    }
    assert_eq!(
        names.routed().values().map(BTreeSet::len).sum::<usize>(),
        66 * 500 + 34 * 8
    );
}

#[test]
fn a_team_cannot_use_the_pool_up() {
    let mut leases = pool("198.18.0.0/15");
    let granted = (0..600).filter(|number| {
        leases.grant(
            &number.to_string(),
            Holder::Team("shop".into()),
            at(0),
            |_| false,
        )
    });
    assert_eq!(granted.count(), 512);
    assert!(leases.grant(NAME, Holder::Administrator, at(0), |_| false));
}

#[test]
fn a_teams_virtual_ip_leads_nowhere_outside_allow() {
    let mut routes =
        routes("{match: git.example.com, address: virtual, ports: 1, onFailure: direct, via: a}");
    routes[0].team = Some(byway_config::Team {
        namespace: "shop".into(),
        allow: vec![server(7).into()],
    });
    for (last, leads_there) in [(7, true), (8, false)] {
        let (mut names, mut leases) = (tracked(&routes), pool("198.18.0.0/15"));
        names.record(NAME, answer(last, 5), at(0));
        leases.grant(NAME, Holder::Administrator, at(0), |_| false);
        let plan = plan(&routes, &names, &leases);
        let rule = plan.candidates(leases.of(NAME)[0])[0].rule;
        assert_eq!(
            plan.true_addresses.values().eq([&server(last)]),
            leads_there
        );
        assert_eq!(
            (rule.action == action::FORWARD, rule.to.is_unset()),
            (leads_there, true)
        );
    }
}

#[test]
fn a_virtual_ip_is_never_taken_for_a_true_address() {
    let mut leases = pool("198.18.0.0/15");
    leases.grant(NAME, Holder::Administrator, at(0), |_| false);
    let records = |address| Records {
        exists: true,
        addresses: vec![address],
        ttl: None,
        ..Records::default()
    };
    assert!(leases.refuse_echo(records(leases.of(NAME)[0])).is_err());
    assert_eq!(
        leases.refuse_echo(records(server(7))),
        Ok(records(server(7)))
    );
}

#[test]
fn a_family_fails_only_until_a_resolver_has_answered_for_it() {
    let mut names = tracked(&git());
    let mut record = |is_ipv6_answered: bool| {
        let [ipv4, ipv6] = answer(7, 5);
        let ipv6 = if is_ipv6_answered {
            ipv6
        } else {
            Err("no answer".into())
        };
        names.record(NAME, [ipv4, ipv6], at(0));
        names.get(NAME).unwrap().has_failed
    };
    assert_eq!(
        [false, false, true, false].map(&mut record),
        [[false, true], [false, true], [false, false], [false, false]]
    );
}

#[test]
fn a_teams_name_serves_the_administrator_only_under_its_wildcard_and_resolver() {
    let mut routes = routes(
        "{name: corp, match: '*.corp.example', via: a}, {name: shop, match: [a.corp.example, a.shop.example], via: a}",
    );
    let shop = routes.iter_mut().find(|route| route.name == "shop");
    shop.unwrap().team = Some(byway_config::Team {
        namespace: "shop".into(),
        allow: Vec::new(),
    });
    let scope = scope();
    let index = NameIndex::new(&routes, &scope);
    assert_eq!(
        ["a.corp.example", "a.corp.example@a", "a.shop.example"]
            .map(|key| index.serves_administrator(key)),
        [true, false, false]
    );
}

#[test]
fn answers_that_do_not_fit_the_kernels_map_wait_for_room_and_evict_nothing() {
    let views = |count: u32| {
        (0..count.into())
            .map(|view| (view, Answer::zeroed()))
            .collect()
    };
    let mut tables = Tables::default();
    let mut write = |name: &str, count: u32| {
        let writes = tables.answer(name, &views(count));
        let is_set = |write: &&Write| matches!(write, Write::Answer(_, Some(_)));
        let set = writes.iter().filter(is_set).count();
        (set, writes.len() - set)
    };
    assert_eq!(write("a", MAX_ANSWERS - 1), (MAX_ANSWERS as usize - 1, 0));
    assert_eq!(write("b", 2), (1, 0));
    assert_eq!(write("c", 1), (0, 0));
    assert_eq!(write("b", 2), (0, 0));
    assert_eq!(write("b", 0), (0, 1));
    assert_eq!(write("c", 1), (1, 0));
}

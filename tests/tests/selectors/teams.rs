//! Teams' own routes, from the ConfigMaps of other namespaces.

use crate::support::*;

/// `tunnel`, which `delegates` may use for [`PUBLIC`], [`SECOND`] and [`PRIVATE`], but not for
/// [`THIRD`]; `spare`, on `exit1`, which is not delegated; and the operator's `own` routes.
fn delegating(delegates: &[&str], own: &[&str]) -> String {
    let allow = json!([PUBLIC.both(), SECOND.both(), PRIVATE.both()].concat());
    let delegation = match delegates {
        [] => String::new(),
        _ => format!("delegateTo: {delegates:?}, allow: {allow}"),
    };
    let exits = format!("tunnel: {{interface: exit0, {delegation}}}, spare: {{interface: exit1}}");
    format!("exits: {{{exits}}}\n{}", routes(own))
}

fn routes(routes: &[&str]) -> String {
    let routes: Vec<_> = routes.iter().map(|route| format!("{{{route}}}")).collect();
    format!("routes: [{}]\n", routes.join(", "))
}

fn tunnelled(to: Dual) -> String {
    format!("match: {}, via: tunnel", list(to))
}

/// An agent with `--teams`, and a pod of the blue team, to which `tunnel` is delegated.
fn with_teams() -> (Scene, Pod) {
    let mut scene = Scene::new(Routed);
    scene.byway.flags.push("--teams".to_owned());
    scene.start(&delegating(&[&scene.blue], &[]));
    let (pod, _) = scene.pod(&scene.blue, "git");
    (scene, pod)
}

impl Scene {
    #[track_caller]
    fn edit_as(&self, team: &str, text: &str) {
        self.api.apply_routes(team, "team", text);
        self.wait_for_configmaps();
    }

    #[track_caller]
    fn assert_error(&self, configmap: &str, words: &str) {
        wait_until(&format!("{configmap} has an error about {words}"), || {
            self.byway.status().problems.iter().any(|problem| {
                (problem.configmap.as_deref(), &*problem.severity) == (Some(configmap), "error")
                    && problem.message.contains(words)
            })
        });
    }

    /// Waits for the first refusal, since the answer that causes it may still be on its way.
    #[track_caller]
    fn assert_not_allowed(&self, pod: &Pod, to: Dual) {
        for family in Family::BOTH {
            let before = self.byway.drops("not_allowed");
            wait_until("a connection is not allowed", || {
                let _ = pod.connect(Udp, to.at(family, PORT));
                self.byway.drops("not_allowed") > before
            });
        }
        let before = self.byway.drops("not_allowed");
        for (family, transport) in families_and_transports() {
            assert_refused(pod.connect(transport, to.at(family, PORT)));
        }
        assert_eq!(self.byway.drops("not_allowed"), before + 4);
    }
}

#[test]
fn a_teams_route_needs_the_flag_and_a_delegation_and_takes_only_its_own_pods() {
    let mut scene = Scene::new(Routed);
    let (blue, green) = (scene.blue.clone(), scene.green.clone());
    let blues = routes(&[&tunnelled(PUBLIC), &tunnelled(PRIVATE)]);
    scene.api.apply_routes(&blue, "team", &blues);
    scene
        .api
        .apply_routes(&green, "team", &routes(&[&tunnelled(SECOND)]));
    scene.start(&delegating(&[&blue], &[]));
    let [member, outsider] = [&blue, &green].map(|namespace| scene.pod(namespace, "git").0);
    scene.assert_direct(&member, PUBLIC);
    assert_eq!(scene.byway.routes().len(), 0);

    scene.byway.stop();
    scene.byway.flags.push("--teams".to_owned());
    scene.byway.start();
    scene.assert_routed(&member, PUBLIC);
    scene.assert_routed(&member, PRIVATE);
    for to in [PUBLIC, SECOND] {
        scene.assert_direct(&outsider, to);
        scene.assert_direct(&scene.lab.node, to);
    }
    scene.assert_direct(&member, SECOND);
    scene.assert_error(&format!("{green}/team"), "delegateTo");

    let open =
        Family::BOTH.map(|family| through(&scene.exit, &member, Tcp, PRIVATE.at(family, PORT)));
    scene.assert_no_leak();
    scene.edit(&delegating(&[], &[]));
    open.iter().for_each(assert_reset_while_idle);
    scene.assert_direct(&member, PUBLIC);
}

#[test]
fn a_team_gets_nothing_that_is_not_delegated() {
    let (scene, member) = with_teams();
    let spare = scene.lab.exit(Ethernet, "exit1");
    scene.byway.wait_for_exit(&spare);
    let (outsider, _) = scene.pod(&scene.green, "git");
    scene.lab.dns.set("a.example.com", &PUBLIC.both());
    let into_exits =
        [&scene.exit, &spare].map(|exit| Counter::new(&exit.router, "meta l4proto { tcp, udp }"));

    let (public, blue, green) = (list(PUBLIC), &scene.blue, &scene.green);
    let with = |fields: &str| routes(&[&format!("{}, {fields}", tunnelled(PUBLIC))]);
    let via = |exit| routes(&[&format!("match: {public}, via: {exit}")]);
    let attempts = [
        ("`spare`", via("spare")),
        ("`spare`", via("[tunnel, spare]")),
        ("exits", via("own") + "exits: {own: {interface: exit0}}"),
        ("allow", routes(&[&tunnelled(THIRD)])),
        ("allow", routes(&["match: 198.51.100.0/24, via: tunnel"])),
        ("allow", with(&format!("to: {}", THIRD.v4))),
        ("wildcard", routes(&["match: '*.example.com', via: tunnel"])),
        ("host", with("from: {host: true}")),
        ("namespace", with(&format!("from: {{namespaces: {green}}}"))),
    ];
    for (number, (words, text)) in attempts.iter().enumerate() {
        let name = format!("attempt{number}");
        scene.api.apply_routes(blue, &name, text);
        scene.wait_for_configmaps();
        scene.assert_error(&format!("{blue}/{name}"), words);
        for to in [PUBLIC, THIRD] {
            // It is refused or goes direct; the counters say that it took no exit.
            let _ = member.connect(Tcp, to.at(V4, PORT));
            direct(&outsider, Tcp, to.at(V4, PORT));
            direct(&scene.lab.node, Tcp, to.at(V4, PORT));
        }
        assert_eq!(
            into_exits.each_ref().map(Counter::packets),
            [0, 0],
            "{text}"
        );
        assert!(scene.byway.is_ready(), "{text}");
        let path = format!("/api/v1/namespaces/{blue}/configmaps/{name}");
        scene.api.delete(&path);
    }
    scene.edit_as(blue, &via("tunnel"));
    scene.assert_routed(&member, PUBLIC);
}

#[test]
fn a_team_reaches_only_what_is_allowed_however_a_name_resolves() {
    let (scene, member) = with_teams();
    let (outsider, _) = scene.pod(&scene.green, "git");
    let unidentified = scene.lab.pod();
    let forbidden = arrivals(&scene.exit.router, THIRD, "");
    let dns = &scene.lab.dns;
    dns.set("git.example.com", &PUBLIC.both());
    dns.set("target.example.com", &THIRD.both());
    let redirected = format!("{}, to: target.example.com", tunnelled(SECOND));
    let text = routes(&["match: git.example.com, via: tunnel", &redirected]);
    scene.edit_as(&scene.blue, &text);
    scene.wait_for_path(&member, PUBLIC, &scene.exit.servers);
    scene.assert_not_allowed(&member, SECOND);

    dns.set("target.example.com", &PRIVATE.both());
    scene.wait_for_path(&member, SECOND, &scene.exit.servers);
    for connection in scene.assert_routed(&member, SECOND) {
        assert!(PRIVATE.both().contains(&connection.seen.to.ip()));
    }

    dns.set("git.example.com", &THIRD.both());
    dns.set("target.example.com", &THIRD.both());
    scene.assert_not_allowed(&member, SECOND);
    scene.assert_not_allowed(&member, THIRD);
    for bystander in [&outsider, &unidentified] {
        scene.assert_direct(bystander, THIRD);
    }
    assert_eq!(forbidden.packets(), 0);
    scene.assert_no_leak();
}

#[test]
fn the_operators_wider_route_beats_a_teams_narrower_one() {
    let (scene, member) = with_teams();
    let (blue, dns) = (&scene.blue, &scene.lab.dns);
    let spare = scene.lab.exit(Ethernet, "exit1");
    let _servers = [PUBLIC, SECOND].map(|to| Server::start(&spare.servers, to, PORT));
    scene.byway.wait_for_exit(&spare);
    dns.set("git.example.com", &PUBLIC.both());
    let hole = format!("match: {}, via: direct", list(SECOND));
    let by_name = "match: git.example.com, ports: 80, from: {labels: app=git}, via: tunnel";
    scene.edit_as(blue, &routes(&[by_name, &hole]));
    scene.wait_for_path(&member, PUBLIC, &scene.exit.servers);

    let wide = |via| format!("match: {:?}, via: {via}", [PUBLIC_NET.v4, PUBLIC_NET.v6]);
    scene.edit(&delegating(&[blue], &[&wide("spare")]));
    for (family, transport) in families_and_transports() {
        for to in [PUBLIC, SECOND] {
            through(&spare, &member, transport, to.at(family, PORT));
        }
    }
    scene.edit(&delegating(&[blue], &[&wide("direct")]));
    scene.assert_direct(&member, PUBLIC);
}

fn assert_the_operator_is_not_held_up(teams: usize, names_each: usize) {
    let mut scene = Scene::new(Routed);
    // A question whose first label is "slow".
    let is_slow = "udp dport 53 @th,160,40 0x04736c6f77";
    let unanswered = Counter::new(&scene.lab.internet, is_slow);
    firewall(
        &scene.lab.internet,
        "input",
        RESOLVER,
        &format!("{is_slow} drop"),
    );
    let teams: Vec<_> = (0..teams).map(|n| format!("{}-{n}", scene.blue)).collect();
    for team in &teams {
        let names = (0..names_each).map(|n| format!("slow.{n}.{team}.example.com"));
        let slow = format!("match: {:?}, via: tunnel", names.collect::<Vec<_>>());
        scene.api.add_namespace(team);
        scene
            .api
            .apply_routes(team, "team", &routes(&[&slow, "mtach: a.example.com"]));
    }
    let teams: Vec<_> = teams.iter().map(String::as_str).collect();
    let routing = |name| delegating(&teams, &[&format!("match: {name}, via: tunnel")]);
    scene.lab.dns.set("wiki.example.com", &PUBLIC.both());
    scene.lab.dns.set("zone.example.com", &SECOND.both());
    scene.byway.flags.push("--teams".to_owned());

    scene.start(&routing("wiki.example.com"));
    let (pod, _) = scene.pod(&scene.green, "git");
    scene.assert_routed(&pod, PUBLIC);
    scene.assert_error(&format!("{}/team", teams[0]), "mtach");
    wait_until("teams' names are asked for", || unanswered.packets() > 0);

    scene.edit(&routing("zone.example.com"));
    scene.wait_for_path(&pod, SECOND, &scene.exit.servers);
    scene.wait_for_path(&pod, PUBLIC, &scene.lab.internet);
    assert!(scene.byway.is_ready());
}

#[test]
fn a_teams_broken_route_and_unanswered_name_hold_up_nothing_of_the_operators() {
    assert_the_operator_is_not_held_up(1, 1);
}

/// So many, that a lookup which queued behind theirs would wait for longer than any test does.
#[test]
fn many_teams_with_unanswered_names_hold_up_nothing_of_the_operators() {
    assert_the_operator_is_not_held_up(24, 60);
}

#[test]
fn what_a_pod_looks_up_before_it_is_identified_is_routed_if_it_is_the_teams() {
    let (scene, _) = with_teams();
    let names = [("a.real.example", PUBLIC), ("a.virtual.example", SECOND)];
    for (name, server) in names {
        scene.lab.dns.set(name, &server.both());
    }
    scene.edit_as(
        &scene.blue,
        &routes(&[
            "match: a.real.example, via: tunnel",
            "match: a.virtual.example, address: virtual, via: tunnel",
        ]),
    );
    let [member, stranger] = [(); 2].map(|()| scene.lab.pod());
    for (name, server) in names {
        for pod in [&member, &stranger] {
            scene.byway.wait_for_pod(pod);
            let told = byway_tests::dns::Stub::new(pod, scene.lab.dns.address).resolve(name);
            assert_eq!(told, server.both().into(), "{name}");
        }
    }
    let _objects = [(&member, &scene.blue), (&stranger, &scene.green)].map(|(pod, namespace)| {
        let object = scene.declare(pod, namespace, "git");
        scene.wait_for_identity(pod, &object);
        object
    });
    for (_, server) in names {
        scene.assert_routed(&member, server);
        scene.assert_direct(&stranger, server);
    }
}

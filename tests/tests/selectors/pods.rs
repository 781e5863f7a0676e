//! `from.namespaces` and `from.labels`.

use crate::support::{packet::Packet, *};

fn selectors_take_their_pods_and_leave_the_others(network: PodNetwork) {
    let mut scene = Scene::new(network);
    let (blue, green) = (scene.blue.clone(), scene.green.clone());
    let route = |to, from: &str| format!("match: {}, from: {{{from}}}, via: tunnel", list(to));
    scene.start(&config(&[
        &route(PRIVATE, &format!("namespaces: {blue}, labels: app=git")),
        &route(PUBLIC, &format!("namespaces: {blue}, labels: {{app: git}}")),
        &route(SECOND, &format!("namespaces: [{blue}, other]")),
        &route(THIRD, "labels: 'app in (git,ci),!canary'"),
    ]));
    let pods = [
        (&blue, "git"),
        (&blue, "web"),
        (&green, "git"),
        (&green, "web"),
    ];
    let [both, in_namespace, labelled, neither] =
        pods.map(|(namespace, app)| scene.pod(namespace, app).0);

    let into_exit = Counter::new(&scene.exit.servers, "meta l4proto { tcp, udp }");
    for to in [PUBLIC, SECOND, THIRD] {
        scene.assert_direct(&neither, to);
        scene.assert_direct(&scene.lab.node, to);
    }
    for (pod, other) in [(&in_namespace, THIRD), (&labelled, SECOND)] {
        scene.assert_direct(pod, PUBLIC);
        scene.assert_direct(pod, other);
    }
    assert_eq!((into_exit.packets(), scene.byway.flows().len()), (0, 0));
    for (pod, words) in [
        (&both, "carried through exit tunnel".to_owned()),
        (
            &in_namespace,
            "its labels do not match `app=git`".to_owned(),
        ),
        (
            &labelled,
            format!("namespace {green} is not in `namespaces: [{blue}]`"),
        ),
    ] {
        let mut explain = scene.byway.command("explain");
        explain.arg(scene.identity_of(pod).unwrap());
        let said = run(explain.arg(PUBLIC.v4.to_string()), "");
        assert!(said.contains(&words), "{said}");
    }

    let follower = scene
        .byway
        .follow(&["--pod", &format!("{blue}/"), "-o", "json"]);
    for to in [PRIVATE, PUBLIC, SECOND, THIRD] {
        let connections = scene.assert_routed(&both, to);
        let opened = follower.event("opened", connections[0].local());
        assert_eq!(opened.pod, scene.identity_of(&both));
    }
    scene.assert_routed(&in_namespace, SECOND);
    scene.assert_routed(&labelled, THIRD);
    for address in PRIVATE.both() {
        both.ping(address).unwrap();
    }
    assert!(scene.byway.flows().iter().all(|flow| flow.path == "fast"));

    // There is no `cluster` line: the Service ranges come from the API server.
    add_service(&scene.lab.node, PUBLIC);
    scene.assert_routed(&both, SERVICE);
    scene.assert_direct(&neither, SERVICE);

    assert_eq!(scene.byway.status().drops.values().sum::<u64>(), 0);
    scene.assert_no_leak();
    assert_forgery_borrows_nothing(&scene, &neither, &both);
}

/// Neither with a new connection, nor with the ports of one that is open.
fn assert_forgery_borrows_nothing(scene: &Scene, forger: &Pod, victim: &Pod) {
    let to = |family| PRIVATE.at(family, PORT);
    let open = Family::BOTH.map(|family| through(&scene.exit, victim, Udp, to(family)));
    let arrived = arrivals(&scene.exit.router, PRIVATE, "meta l4proto udp");
    scene.assert_held(4, || {
        for (family, connection) in Family::BOTH.into_iter().zip(&open) {
            for from in [connection.local(), victim.address.at(family, 5000)] {
                Packet::udp(from, to(family), b"forged").send_from(forger);
            }
        }
    });
    for connection in &open {
        connection.echo(100).unwrap();
    }
    assert_eq!(arrived.packets(), 2, "only the victim's own arrive");
    scene.assert_no_leak();
}

#[test]
fn selectors_take_their_routed_pods_and_no_other_can_pass_for_one() {
    selectors_take_their_pods_and_leave_the_others(Routed);
}

#[test]
fn selectors_take_their_bridged_pods_and_no_other_can_pass_for_one() {
    selectors_take_their_pods_and_leave_the_others(Bridged);
}

#[test]
fn a_namespaces_labels_and_a_service_account_select_pods() {
    let mut scene = Scene::new(Routed);
    let (blue, green) = (scene.blue.clone(), scene.green.clone());
    let route = |name, to, from: &str| {
        format!(
            "name: {name}, match: {}, from: {{{from}}}, via: tunnel",
            list(to)
        )
    };
    scene.start(&config(&[
        &route(
            "vpn",
            PUBLIC,
            "namespaceSelector: {matchLabels: {vpn: 'true'}}",
        ),
        &route(
            "account",
            SECOND,
            &format!("serviceAccounts: [{green}/default, {blue}/other]"),
        ),
    ]));
    let [in_blue, in_green] = [&blue, &green].map(|it| scene.pod(it, "web").0);
    scene.wait_for_path(&in_blue, PUBLIC, &scene.lab.internet);
    scene.assert_direct(&in_blue, SECOND);
    scene.assert_routed(&in_green, SECOND);
    let table = run(&mut scene.byway.command("routes"), "");
    assert!(
        table.contains("namespaceSelector vpn=true") && table.matches("selects none").count() == 1,
        "{table}"
    );

    let label = |scene: &Scene, value| {
        let change = json!({"metadata": {"labels": {"vpn": value}}});
        scene
            .api
            .patch(&format!("/api/v1/namespaces/{blue}"), change);
    };
    label(&scene, json!("true"));
    scene.wait_for_path(&in_blue, PUBLIC, &scene.exit.servers);
    scene.assert_direct(&in_green, PUBLIC);
    wait_until("the pod is counted", || {
        scene.route("vpn").unwrap().pods == Some(1)
    });
    let mut explain = scene.byway.command("explain");
    explain.arg(scene.identity_of(&in_green).unwrap());
    let said = run(explain.arg(PUBLIC.v4.to_string()), "");
    assert!(said.contains("do not match `vpn=true`"), "{said}");

    // The next agent knows the labels with no API server.
    scene.take_api_server_down();
    scene.byway.stop();
    let agent = scene.byway.spawn_agent();
    scene.byway.wait_for_code("api_failing");
    let open = scene.assert_routed(&in_blue, PUBLIC);
    scene.assert_direct(&in_green, PUBLIC);
    scene.restore_api_server();
    scene.byway.adopt(agent);

    label(&scene, Value::Null);
    assert_reset_while_idle(&open[0]);
    scene.assert_direct(&in_blue, PUBLIC);
}

#[test]
fn a_label_change_takes_effect_on_new_connections() {
    let mut scene = Scene::new(Routed);
    scene.start(&for_git_pods());
    let (pod, object) = scene.pod(&scene.blue, "web");
    let label = |labels| {
        let change = json!({"metadata": {"labels": labels}});
        scene.api.patch(&object.path, change);
    };
    let older = Family::BOTH.map(|family| direct(&pod, Tcp, PUBLIC.at(family, PORT)));

    label(json!({"app": "git"}));
    scene.wait_for_path(&pod, PUBLIC, &scene.exit.servers);
    scene.assert_routed(&pod, PUBLIC);
    let routed =
        Family::BOTH.map(|family| through(&scene.exit, &pod, Tcp, PRIVATE.at(family, PORT)));
    for connection in older.iter().chain(&routed) {
        connection.echo(1000).unwrap();
    }

    // The pod that follows shows that the agent has seen the label.
    label(json!({"unrelated": "yes"}));
    scene.pod(&scene.blue, "web");
    for connection in &routed {
        connection.echo(1000).unwrap();
    }

    label(json!({"app": null}));
    routed.iter().for_each(assert_reset_while_idle);
    scene.assert_direct(&pod, PUBLIC);
    for connection in &older {
        connection.echo(1000).unwrap();
    }
    scene.assert_no_leak();
}

//! `nodes` and `mode: observe`.

use std::collections::BTreeSet;

use crate::support::*;

#[test]
fn nodes_follows_the_nodes_labels() {
    let mut scene = Scene::new(Routed);
    scene.start(&git_route("nodes: pool=ci"));
    let (pod, _) = scene.pod(&scene.blue, "git");
    let move_to = |pool| scene.patch_node(json!({"metadata": {"labels": {"pool": pool}}}));
    scene.assert_direct(&pod, PUBLIC);

    move_to("ci");
    scene.wait_for_path(&pod, PUBLIC, &scene.exit.servers);
    scene.assert_routed(&pod, PRIVATE);
    let open = through(&scene.exit, &pod, Tcp, PRIVATE.at(V4, PORT));
    scene.assert_no_leak();

    move_to("web");
    assert_reset_while_idle(&open);
    scene.assert_direct(&pod, PUBLIC);
    assert!(scene.byway.is_ready());
}

#[test]
fn observe_counts_each_connection_once_and_changes_nothing() {
    let mut scene = Scene::new(Routed);
    let observer = |name, to, from| {
        let to = list(to);
        format!("name: {name}, match: {to}, via: tunnel, mode: observe, {from}")
    };
    scene.start(&config(&[
        &observer("selective", PUBLIC, "from: {labels: app=git}"),
        &observer("everyone", SECOND, ""),
    ]));
    let (selected, _) = scene.pod(&scene.blue, "git");
    let (other, _) = scene.pod(&scene.blue, "web");
    let unidentified = scene.lab.pod();
    scene.byway.wait_for_pod(&unidentified);
    let into_exit = Counter::new(&scene.exit.router, "meta l4proto { tcp, udp }");

    let mut observed = BTreeSet::new();
    for is_exit_up in [true, false] {
        if !is_exit_up {
            scene.exit.delete();
            wait_until("the exit is down", || {
                scene.byway.exits().iter().all(|exit| !exit.up)
            });
        }
        scene.assert_direct(&other, PUBLIC);
        scene.assert_direct(&unidentified, PUBLIC);
        for (route, pod, to) in [
            ("operator/selective", &selected, PUBLIC),
            ("operator/everyone", &other, SECOND),
            ("operator/everyone", &unidentified, SECOND),
        ] {
            let open = scene.assert_direct(pod, to).into_iter();
            observed.extend(open.map(|it| (route.to_owned(), it.local(), it.seen.to)));
        }
    }
    let flows = scene.byway.flows();
    assert!(
        flows.iter().all(|flow| flow.state == "observed"),
        "{flows:?}"
    );
    let shown = flows.into_iter();
    let shown = shown.map(|flow| (flow.route, flow.source, flow.destination));
    assert_eq!(shown.collect::<BTreeSet<_>>(), observed);
    let count = |name| scene.route(name).unwrap().flows;
    assert_eq!((count("selective"), count("everyone")), (8, 16));

    firewall(&scene.lab.internet, "input", PUBLIC, "drop");
    let tries = arrivals(&scene.lab.internet, PUBLIC, "tcp dport 81");
    let _unanswered = knock(&selected, Tcp, PUBLIC.at(V4, 81));
    wait_until("the SYN is sent again", || tries.packets() > 1);
    assert_eq!(count("selective"), 9);

    assert_eq!(into_exit.packets(), 0);
    assert_eq!(scene.byway.status().drops.values().sum::<u64>(), 0);
    assert!(scene.byway.is_ready());
}

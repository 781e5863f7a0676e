//! `byway flows -f`.

use std::{io::Read, net::Shutdown, time::Duration};

use byway_tests::http;
use serde_json::Value;

use crate::support::*;

const JSON: [&str; 2] = ["-o", "json"];
const DENIED: u16 = 81;

fn deny(scene: &Scene) {
    let rule = format!("meta l4proto {{ tcp, udp }} th dport {DENIED} drop");
    firewall(&scene.lab.node, "forward", PRIVATE, &rule);
}

fn get(scene: &Scene, path: &str) -> http::Answer {
    let stream = http::connect(&scene.lab.node, "127.0.0.1:9943".parse().unwrap()).unwrap();
    http::send(stream, &format!("GET {path}"), "").unwrap()
}

fn batch(scene: &Scene, after: &str) -> Value {
    serde_json::from_str(&get(scene, &format!("/v1/events{after}")).body).unwrap()
}

#[test]
fn each_flow_is_shown_opening_and_closing_with_its_name_and_reason() {
    let scene = Scene::new(Routed, Ethernet).flags(&["--udp-idle", "1"]);
    scene.lab.dns.set("git.example.com", &PRIVATE.both());
    let mut scene = scene.start(&config(&["name: git, match: git.example.com, via: tunnel"]));
    let (json, text) = (scene.byway.follow(&JSON), scene.byway.follow(&[]));

    let [finished, idle, reset, _] = scene.connect_all();
    let opened = json.event("opened", finished.local());
    assert_eq!(opened.destination, PRIVATE.at(V4, PORT));
    assert_eq!(opened.host.as_deref(), Some("git.example.com"));
    assert_eq!(
        (&*opened.route, &*opened.exit),
        ("routes.yaml/git", "tunnel")
    );
    assert_eq!(json.event("closed", idle.local()).reason, "idle");

    let ended = scene.connect(V4, Tcp);
    let listing = run(&mut scene.byway.command("flows"), "");
    assert!(listing.contains(":80 (git.example.com)"), "{listing}");

    // The journal needs no agent.
    scene.byway.kill();
    finished.echo(5000).unwrap();
    finished.socket.shutdown(Shutdown::Write).unwrap();
    assert_eq!((&finished.socket).read(&mut [0]).unwrap(), 0);
    let closed = json.event("closed", finished.local());
    assert_eq!(closed.reason, "finished");
    assert!(closed.totals.unwrap()["bytes_in"].as_u64() > Some(5000));

    let source = reset.local();
    reset.socket.set_linger(Some(Duration::ZERO)).unwrap();
    drop(reset);
    assert_eq!(json.event("closed", source).reason, "sender_reset");

    let scene = scene.start(&config(&["match: 100.64.9.9, via: tunnel"]));
    assert_eq!(json.event("closed", ended.local()).reason, "ended");
    let events = json.events();
    let of_finished = events.iter().filter(|it| it.source == finished.local());
    let verdicts: Vec<_> = of_finished
        .filter(|it| it.protocol == "tcp")
        .map(|it| &it.verdict)
        .collect();
    assert_eq!(verdicts, ["opened", "closed"]);
    assert!(events.iter().all(|event| event.verdict != "blocked"));
    let line = text.line("finished");
    let ends = format!("tcp {} -> git.example.com:80", scene.pod.address.v4);
    assert!(
        line.contains(&ends) && line.contains("routes.yaml/git via tunnel"),
        "{line}"
    );
}

#[test]
fn a_flow_that_the_firewall_never_let_out_is_shown_as_that() {
    let scene = Scene::running(Ethernet);
    deny(&scene);
    let (json, text) = (scene.byway.follow(&JSON), scene.byway.follow(&[]));
    let allowed = scene.connect_all();
    for (family, transport) in families_and_transports() {
        // One packet, and no retry.
        let source = local_address(&knock(&scene.pod, transport, PRIVATE.at(family, DENIED)));
        let event = json.event("blocked", source);
        assert_eq!(
            (&*event.reason, &*event.route),
            ("firewall", "routes.yaml/private")
        );
        let protocol = format!("{transport:?}").to_uppercase();
        let rule = format!("allow {protocol} port {DENIED} to {}", PRIVATE.of(family));
        assert!(event.message.contains(&rule), "{}", event.message);
    }
    assert!(text.line("blocked").contains("NetworkPolicy"));
    for connection in allowed {
        json.event("opened", connection.local());
    }
    let blocked = json
        .events()
        .into_iter()
        .filter(|it| it.verdict == "blocked");
    assert_eq!(
        blocked.map(|it| it.destination.port()).collect::<Vec<_>>(),
        [DENIED; 4]
    );
}

#[test]
fn refusals_name_their_reason_and_their_sender_from_behind_the_masquerade() {
    let routes = config(&[
        &format!("name: private, match: {PRIVATE_RANGES}, via: tunnel"),
        &format!("name: public, match: {}, via: spare", list(PUBLIC)),
    ]);
    let scene = Scene::new(Routed, Ethernet)
        .flags(&["--max-flows", "1"])
        .start(&routes);
    let json = scene.byway.follow(&JSON);
    let _held = scene.connect(V4, Tcp);
    for (to, reason) in [
        (PUBLIC.at(V4, PORT), "exit_down"),
        (PRIVATE.at(V4, 82), "table_full"),
    ] {
        let socket = knock(&scene.pod, Udp, to);
        let event = json.event("refused", local_address(&socket));
        assert_eq!((event.destination, &*event.reason), (to, reason));
    }
}

#[test]
fn filters_choose_by_pod_route_and_verdict() {
    let scene = Scene::new(Routed, Ethernet).start(&config(&[
        &format!("name: private, match: {PRIVATE_RANGES}, via: tunnel"),
        &format!("name: public, match: {}, via: spare", list(PUBLIC)),
    ]));
    let other = scene.another_pod();
    let address = other.address.v4.to_string();
    let follow = |flag, value| scene.byway.follow(&[flag, value, "-o", "json"]);
    let by_pod = follow("--pod", &address);
    let by_route = follow("--route", "public");
    let by_verdict = follow("--verdict", "opened,blocked");

    let first = scene.connect(V4, Udp);
    let refused = local_address(&knock(&scene.pod, Udp, PUBLIC.at(V4, PORT)));
    let last = through(&scene.exit, &other, Udp, PRIVATE.at(V4, PORT));
    let last_refused = local_address(&knock(&other, Udp, PUBLIC.at(V4, PORT)));
    let sources =
        |follower: &Follower| -> Vec<_> { follower.events().iter().map(|it| it.source).collect() };
    by_pod.event("refused", last_refused);
    assert_eq!(sources(&by_pod), [last.local(), last_refused]);
    by_route.event("refused", last_refused);
    assert_eq!(sources(&by_route), [refused, last_refused]);
    by_verdict.event("opened", last.local());
    assert_eq!(sources(&by_verdict), [first.local(), last.local()]);

    let listing = run(scene.byway.command("flows").args(["--pod", &address]), "");
    assert!(listing.contains(&last.local().to_string()), "{listing}");
    assert!(!listing.contains(&first.local().to_string()), "{listing}");
}

#[test]
fn a_watcher_that_falls_behind_is_told_how_much_it_lost() {
    const SENT: usize = 1500;
    let scene = Scene::new(Routed, Ethernet).start(&private_route("via: spare"));
    let mut json = scene.byway.follow(&JSON);
    json.0.freeze();
    let socket = scene.pod.socket(V4, Type::DGRAM, None);
    for _ in 0..SENT {
        socket.send_to(b"?", &PRIVATE.at(V4, PORT).into()).unwrap();
    }
    json.0.thaw();
    let warning = json.line("events were lost");
    let lost: usize = warning.split(' ').nth(1).unwrap().parse().unwrap();
    wait_until("the rest are shown", || json.events().len() + lost == SENT);
}

#[test]
fn only_refusals_are_written_while_nobody_watches_and_the_page_has_them() {
    let scene = Scene::running(Ethernet);
    deny(&scene);
    drop(scene.connect_all());
    let _retrying = knock(&scene.pod, Tcp, PRIVATE.at(V4, DENIED));
    wait_until("the page shows the denial", || {
        get(&scene, "/").body.contains("firewall never let it out")
    });

    let first = batch(&scene, "");
    let cursor = first["next"].as_str().unwrap();
    assert!(
        cursor.starts_with("0.0."),
        "flows or admissions were written: {cursor}"
    );
    let connection = scene.connect(V4, Udp);
    let second = batch(&scene, &format!("?after={cursor}"));
    assert_eq!(
        second["events"][0]["source"],
        connection.local().to_string()
    );

    assert_eq!(batch(&scene, "?after=9000.0.0.0.0")["interrupted"], true);
    assert_eq!(get(&scene, "/v1/events?after=soon").status, 400);
}

#[test]
fn a_steady_sender_that_was_blocked_before_the_watch_is_shown_too() {
    let scene = Scene::running(Ethernet);
    deny(&scene);
    let socket = knock(&scene.pod, Udp, PRIVATE.at(V4, DENIED));
    let source = local_address(&socket);
    let _sender = Worker::repeat(move || {
        socket.send(b"again").unwrap();
        std::thread::sleep(Duration::from_millis(20));
    });
    scene.byway.follow(&JSON).event("blocked", source);
    assert!(get(&scene, "/").body.contains("firewall never let it out"));
}

#[test]
fn the_nodes_own_refusals_are_named_as_its() {
    let scene =
        Scene::new(Routed, Ethernet).start(&private_route("from: {host: true}, via: spare"));
    let json = scene.byway.follow(&["--pod", "node", "-o", "json"]);
    let socket = knock(&scene.lab.node, Udp, PRIVATE.at(V4, PORT));
    assert_eq!(
        json.event("refused", local_address(&socket)).reason,
        "exit_down"
    );
}

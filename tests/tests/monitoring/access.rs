//! Who may read what, the JSON views, and the log.

use std::net::{SocketAddr, TcpListener};

use byway_tests::http;
use byway_tests::lab::addresses::{INTERNET, NODE, POD_GATEWAY};
use byway_tests::lab::{Transport, run, wait_until};
use serde_json::Value;

use crate::scene::{CONFIG, LOCAL, Scene, curl, status_of};

const PRIVATE_PATHS: [&str; 11] = [
    "/",
    "/page.js",
    "/v1/status",
    "/v1/routes",
    "/v1/exits",
    "/v1/names",
    "/v1/flows",
    "/v1/events",
    "/v1/explain?source=host&destination=100.64.0.7",
    "/?source=host&destination=100.64.0.7",
    "/a/prefix/v1/flows",
];

#[test]
fn by_default_only_the_node_reads_and_nobody_writes() {
    let scene = Scene::running(&["--health-listen", ":9942"]);
    let node = &scene.lab.node;
    for stranger in [&scene.pod, &scene.lab.internet] {
        let at = |port: u16, path: &str| format!("http://{}:{port}{path}", NODE.v4);
        let refusal = curl(stranger, &[&at(9943, "/")]).expect_err("nothing listens");
        assert!(refusal.contains("(7)"), "{refusal}");
        for path in PRIVATE_PATHS {
            assert_eq!(status_of(stranger, &[&at(9942, path)]), 404, "{path}");
        }
        for path in ["/healthz", "/metrics"] {
            assert_eq!(status_of(stranger, &[&at(9942, path)]), 200, "{path}");
        }
    }

    // As kube-proxy sets it. The pod's 127.0.0.1 is then the node's.
    node.sysctl("ipv4/conf/all/route_localnet", "1");
    scene.pod.sysctl("ipv4/conf/all/route_localnet", "1");
    scene.pod.ip(&format!(
        "address flush dev lo\nroute add 127.0.0.1 via {}",
        POD_GATEWAY.v4
    ));
    for path in PRIVATE_PATHS.into_iter().chain(["/metrics"]) {
        let url = format!("{LOCAL}{path}");
        assert_eq!(status_of(&scene.pod, &[&url]), 403, "{path}");
        let answer = curl(node, &[&url]).unwrap();
        assert_eq!(answer.status, 200, "{path}");
        for words in ["default-src 'none'", "frame-ancestors 'none'", "nosniff"] {
            assert!(answer.head.contains(words), "{answer:?}");
        }
        assert!(!answer.head.contains("unsafe-") && !answer.head.contains("access-control"));
        assert_eq!(status_of(node, &["--head", &url]), 200);
        for (host, status) in [
            ("Host: localhost:1", 200),
            ("Host: evil.example", 403),
            ("Host:", 403),
        ] {
            assert_eq!(
                status_of(node, &["-H", host, &url]),
                status,
                "{host} {path}"
            );
        }
        let by_site = |kind| {
            status_of(
                node,
                &["-H", "Sec-Fetch-Site: cross-site", "-H", kind, &url],
            )
        };
        assert_eq!(by_site("Sec-Fetch-Dest: document"), 200);
        assert_eq!(by_site("Sec-Fetch-Dest: image") == 403, path != "/metrics");
        for method in ["POST", "PUT", "DELETE", "OPTIONS"] {
            assert_eq!(status_of(node, &["-X", method, &url]), 405);
        }
    }
}

#[test]
fn on_the_nodes_address_only_listed_readers_read() {
    let reader = INTERNET.v6.to_string();
    let scene = Scene::running(&[
        "--listen=:9943",
        "--allow-reader",
        &reader,
        "--allow-host=Byway.Example",
    ]);
    let (v4, v6) = (
        format!("http://{}:9943", NODE.v4),
        format!("http://[{}]:9943", NODE.v6),
    );
    let neighbour = &scene.lab.internet;
    for path in PRIVATE_PATHS {
        for (stranger, server) in [(&*scene.pod, &v4), (&scene.pod, &v6), (neighbour, &v4)] {
            let forged = ["-H", "Host: localhost", "-H", "X-Forwarded-For: 127.0.0.1"];
            let url = format!("{server}{path}");
            let answer = curl(stranger, &[&forged[..], &[&url]].concat()).unwrap();
            assert_eq!(answer.status, 403, "{url}");
            assert!(answer.body.contains("--allow-reader"), "{answer:?}");
        }
        assert_eq!(status_of(neighbour, &[&format!("{v6}{path}")]), 200);
    }
    assert_eq!(
        status_of(neighbour, &["-H", "Host: byway.example", &v6]),
        200
    );
    assert_eq!(
        status_of(neighbour, &["-H", "Host: evil.example", &v6]),
        403
    );
}

#[test]
fn each_view_is_what_its_command_prints() {
    let scene = Scene::running(&[]);
    scene
        .lab
        .dns
        .set("git.example.com", &[[100, 64, 0, 8].into()]);
    let named = CONFIG.to_owned() + "  - {match: git.example.com, via: tunnel}\n";
    scene.byway.apply(&named);
    let _connection = scene.connect(Transport::Tcp);
    for (view, words) in [
        ("status", r#""running":true"#),
        ("routes", "routes.yaml/git"),
        ("exits", "absent0"),
        ("names", "git.example.com"),
        ("flows", "10.244.1.2:"),
    ] {
        // Ages move on, so the two agree only within one second.
        wait_until(&format!("/v1/{view} is as `byway {view}`"), || {
            let served = scene.get(&format!("/v1/{view}"));
            let printed = run(scene.byway.command(view).args(["-o", "json"]), "");
            served.contains(words)
                && served.parse::<Value>().unwrap() == printed.parse::<Value>().unwrap()
        });
    }
}

#[test]
fn a_busy_default_port_is_reported_and_taken_once_it_is_free() {
    let mut scene = Scene::new(&["--log-format", "json"]);
    let address = SocketAddr::from(([127, 0, 0, 1], 9943));
    let squatter = scene.lab.node.enter(|| TcpListener::bind(address)).unwrap();
    scene.byway.start();
    scene.connect(Transport::Tcp);
    let problem = scene
        .byway
        .wait_for_code_with("port_unavailable", "127.0.0.1:9943")
        .message;
    assert!(problem.contains("--listen"), "{problem}");

    drop(squatter);
    wait_until("the warning goes", || {
        !scene.byway.has_code("port_unavailable")
    });
    assert_eq!(scene.get("/readyz"), "ok\n");

    // An address that was asked for must be the node's.
    scene.byway.stop();
    scene
        .byway
        .flags
        .push("--listen=203.0.113.1:9943".to_owned());
    let mut agent = scene.byway.spawn_agent();
    wait_until("the agent gives up", || {
        agent.exit_status().is_some_and(|it| it.code() == Some(1))
    });

    let log = scene.byway.log();
    let lines: Vec<Value> = log.lines().map(|line| line.parse().expect(line)).collect();
    for (level, words) in [
        ("INFO", "ready"),
        ("WARN", "absent0"),
        ("ERROR", "cannot listen at --listen"),
    ] {
        let says = |line: &Value| {
            line["message"]
                .as_str()
                .is_some_and(|it| it.contains(words))
        };
        let is_it =
            |line: &Value| line["level"] == level && line["timestamp"].is_string() && says(line);
        assert!(lines.iter().any(is_it), "{words}: {log}");
    }
}

#[test]
fn a_stranger_neither_learns_why_the_agent_is_not_ready_nor_crowds_the_node_out() {
    let scene = Scene::new(&["--health-listen", ":9942"]);
    scene.byway.write_config("routes: {");
    let _agent = scene.byway.spawn_agent();
    let (node, at) = (&scene.lab.node, SocketAddr::new(NODE.v4.into(), 9942));
    let ask = |stream| http::send(stream, "GET /readyz", "").unwrap();
    wait_until("the agent listens", || http::connect(node, at).is_ok());

    let early = http::connect(node, at).unwrap();
    let _idle: Vec<_> = (0..100).map(|_| http::connect(&scene.pod, at)).collect();
    let told = ask(http::connect(&scene.pod, at).unwrap());
    assert_eq!((told.status, &*told.body), (503, "not ready\n"));
    let known = ask(early);
    assert!(known.status == 503 && known.body != told.body, "{known:?}");
}

//! `kubectl byway`, through the real kubelet and containerd. `tests/plugin` has several nodes.

use std::fs;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use byway_tests::http;
use byway_tests::kube::NODE_NAME;
use byway_tests::lab::Transport;
use byway_tests::plugin::{self, Printed, has_line};

use crate::scene::Scene;
use crate::uninstall::Untouched;

fn command(scene: &Scene, arguments: &str) -> Command {
    let mut kubectl = scene.node.client("kubectl");
    plugin::install(scene.lab.dir(), &mut kubectl);
    // For a busy machine.
    kubectl.args(["byway", "--request-timeout=1m"]);
    kubectl.args(arguments.split_whitespace());
    kubectl
}

pub fn byway(scene: &Scene, arguments: &str) -> Printed {
    Printed::of(command(scene, arguments))
}

pub fn reads_the_agent_through_the_kubelet(scene: &Scene) {
    let connection = scene.selected.connect(Transport::Tcp, scene.server());
    let _connection = connection.expect("a connection");
    let server = scene.server().to_string();
    for (arguments, line) in [
        ("status", &[NODE_NAME, "ready", "localhost/byway"][..]),
        ("routes", &["git/git", NODE_NAME, "tailnet"]),
        ("exits", &["tailnet", NODE_NAME, "tailscale0", "up"]),
        ("names", &["git.example.com", NODE_NAME, "100.64.0.7"]),
        ("flows", &[NODE_NAME, "ci/selected", &server]),
        (
            "explain ci/selected git.example.com:22",
            &["carried through exit tailnet"],
        ),
        ("explain web/outsider git.example.com:22", &["goes direct"]),
    ] {
        byway(scene, arguments).exits_with(0).shows(line);
    }
}

pub fn flows_and_the_page_outlast_the_agents_pod(scene: &Scene) {
    let (node, host) = (&scene.node, &scene.lab.node);
    let open = || scene.selected.connect(Transport::Tcp, scene.server());
    let lasting = |name, arguments| host.spawn(name, command(scene, arguments));
    // kubectl byway flows -f sees a connection open.
    let follower = lasting("follow", "flows -f --pod ci/selected");
    node.wait_until("it follows", || follower.log().contains("following"));
    let _another = open().expect("a connection");
    node.wait_until("the flow is shown", || {
        has_line(
            &follower.log(),
            &[NODE_NAME, "open", "ci/selected", "via tailnet"],
        )
    });

    // kubectl byway ui serves the page, and hands its URL to the browser.
    let (browser, opened) = (
        scene.lab.dir().join("browser"),
        scene.lab.dir().join("opened"),
    );
    fs::write(&browser, format!("#!/bin/sh\necho \"$1\" > {opened:?}\n")).expect("a script");
    fs::set_permissions(&browser, fs::Permissions::from_mode(0o755)).expect("a mode");
    let mut ui = command(scene, "ui");
    ui.env("BROWSER", &browser);
    let ui = host.spawn("ui", ui);
    let url = node.wait_for("the browser opens", || {
        fs::read_to_string(&opened)
            .ok()
            .filter(|it| it.ends_with('\n'))
    });
    assert!(ui.log().starts_with(&url), "{}", ui.log());
    let address = url
        .trim()
        .trim_start_matches("http://")
        .trim_end_matches('/');
    let address: SocketAddr = address.parse().expect(&url);
    assert!(address.ip().is_loopback());
    let visit = |request| {
        let stream = http::connect(host, address).expect("the forwarded port");
        http::send(stream, request, "").expect("an answer")
    };
    let page = visit("GET /");
    assert!(
        page.status == 200 && page.body.contains("git/git"),
        "{page:?}"
    );

    // The page outlasts its agent's pod.
    let before = scene.agent_pod()["metadata"]["name"].clone();
    node.kubectl(&format!(
        "-n byway delete pod {}",
        before.as_str().expect("a name")
    ));
    scene.wait_for_rollout();
    let page = visit("GET /v1/status");
    assert!(
        page.status == 200 && page.body.contains(r#""ready":true"#),
        "{page:?}"
    );
    scene.wait_until_routed(&scene.selected);
    let shown = follower.log().matches("ci/selected").count();
    node.wait_until("flows -f goes on with the new agent", || {
        follower.log().matches("following").count() == 2
    });
    let _third = open().expect("a connection");
    node.wait_until("it shows more", || {
        follower.log().matches("ci/selected").count() > shown
    });
    // They are children of nsenter, and end only with the node otherwise.
    for process in [&follower, &ui] {
        host.run(&format!("pkill --parent {}", process.id()));
    }
}

pub fn cleans_a_node_whose_agent_crashes(scene: &Scene) {
    // kubectl byway names a crashing agent's last words.
    let node = &scene.node;
    let upgrade = |flag| {
        let flags = ["--reuse-values", flag];
        scene.helm("upgrade", &flags).expect("helm upgrade");
    };
    upgrade("--set=extraArgs={--no-such-flag}");
    node.wait_until("status names the crash", || {
        let words = [NODE_NAME, "not running", "--no-such-flag"];
        has_line(&byway(scene, "status").stderr, &words)
    });
    assert!(scene.is_routed(&scene.selected));

    // kubectl byway cleanup leaves nothing on the node.
    let cleanup = byway(scene, &format!("cleanup --node {NODE_NAME}")).exits_with(0);
    cleanup.shows(&["nodes cleaned: 1 of 1"]);
    assert_eq!(Untouched::note(scene), scene.untouched);
    let leaked = scene.lab.leaked();
    assert!(!scene.is_routed(&scene.selected));
    assert!(scene.lab.leaked() > leaked, "the pod does not go direct");

    // A mended agent stays off until the node is resumed as cleanup said.
    upgrade("--set-json=extraArgs=[]");
    node.kubectl("-n byway rollout status daemonset/byway --timeout=180s");
    node.wait_until("no pod is left", || {
        node.kubectl("-n byway get pods -o name").is_empty()
    });
    byway(scene, "status")
        .exits_with(1)
        .shows(&[NODE_NAME, "paused"]);
    let (_, resume) = cleanup
        .stderr
        .split_once("run: kubectl ")
        .expect(&cleanup.stderr);
    node.kubectl(resume);
    scene.wait_until_routed(&scene.selected);
    scene.wait_for_rollout();
}

//! RouteSets on three nodes, whose agents have only the chart's rights.

use std::{fs, io::Write, process::Stdio};

use byway_tests::{
    chart,
    gateways::Fleet,
    kube::launcher,
    lab::{Family::V4, Transport::Tcp, addresses::*, *},
};
use serde_json::{Value, json};

fn route_set(namespace: &str, spec: Value) -> Value {
    let metadata = json!({"namespace": namespace, "name": "git"});
    json!({"apiVersion": "egress.byway/v1alpha1", "kind": "RouteSet", "metadata": metadata, "spec": spec})
}

/// The route has `more` fields.
fn git(more: Value) -> Value {
    let mut route = json!({"name": "git", "match": [PRIVATE.v4], "via": ["tunnel"]});
    let fields = more.as_object().unwrap().clone();
    route.as_object_mut().unwrap().extend(fields);
    let tunnel =
        json!({"interface": "exit0", "delegateTo": ["default"], "allow": [PRIVATE_NET.v4]});
    route_set(
        "byway",
        json!({"exits": {"tunnel": tunnel}, "routes": [route]}),
    )
}

/// With kubectl's own validation.
fn apply(fleet: &Fleet, object: &Value) -> Result<(), String> {
    let mut kubectl = fleet.cluster.command();
    kubectl
        .args(["apply", "-f", "-"])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped());
    let mut running = kubectl.spawn().unwrap();
    write!(running.stdin.take().unwrap(), "{object}").unwrap();
    let output = running.wait_with_output().unwrap();
    output
        .status
        .success()
        .then_some(())
        .ok_or(String::from_utf8(output.stderr).unwrap())
}

#[track_caller]
fn wait_for_row(fleet: &Fleet, words: &[&str]) {
    let mut table = String::new();
    let mut is_shown = || {
        table = fleet.cluster.kubectl("get routesets --all-namespaces");
        table
            .lines()
            .any(|row| words.iter().all(|it| row.contains(it)))
            .then_some(())
    };
    // Another leader may have to take over first.
    let is_shown = (0..4).any(|_| eventually(&mut is_shown).is_some());
    assert!(is_shown, "no {words:?} in\n{table}");
}

fn installed() -> Fleet {
    let mut fleet = Fleet::new(Lab::switched(PodNetwork::Routed));
    let cluster = &fleet.cluster;
    cluster.kubectl("create namespace byway");
    cluster.apply_text(&chart::render(json!({"teams": {"enabled": true}})).unwrap());
    cluster.kubectl("wait --for=condition=Established crd/routesets.egress.byway");
    let mut config: Value = fs::read_to_string(cluster.kubeconfig())
        .unwrap()
        .parse()
        .unwrap();
    config["users"][0]["user"]["token"] =
        cluster.kubectl("create token byway -n byway").trim().into();
    let path = cluster.kubeconfig().with_file_name("agents");
    fs::write(&path, config.to_string()).unwrap();
    for node in &mut fleet.nodes {
        node.byway.launcher = launcher(&path);
        let flags = &mut node.byway.flags;
        flags
            .iter_mut()
            .filter(|it| *it == "default")
            .for_each(|it| "byway".clone_into(it));
        flags.push("--teams".to_owned());
    }
    fleet
}

#[test]
fn a_typo_is_refused_and_the_status_tells_where_a_route_is_not_in_force() {
    let mut fleet = installed();
    for (typo, word) in [
        (json!({"port": [22]}), "port"),
        (json!({"ports": ["ssh"]}), "ports"),
        (json!({"via": "tunnel"}), "via"),
        (json!({"match": ["https://a.example"]}), "match"),
        (json!({"from": {"podSelector": {}}}), "podSelector"),
        (json!({"from": {"host": "always"}}), "host"),
        (
            json!({"nodes": {"matchExpressions": [{"key": "a", "operator": "Is"}]}}),
            "operator",
        ),
    ] {
        let refusal = apply(&fleet, &git(typo)).expect_err(word);
        assert!(refusal.contains(word), "{refusal}");
    }

    let exit = fleet.lab.exit(ExitKind::Ethernet, "exit0");
    let _server = Server::start(&exit.servers, PRIVATE, 80);
    apply(
        &fleet,
        &git(json!({"ports": [80, "443/tcp"], "from": {"host": true}})),
    )
    .unwrap();
    for node in &mut fleet.nodes[..2] {
        node.byway.start();
    }
    // It is in force by the time that the agent is ready.
    let seen = fleet.pod.connect(Tcp, PRIVATE.at(V4, 80)).unwrap().seen;
    assert_eq!(seen.host, exit.servers.name());
    assert_eq!(fleet.nodes[0].byway.routes()[0].id, "RouteSet.git/git");
    wait_for_row(
        &fleet,
        &[
            "True",
            "False",
            "on node2: route `git` has no exit up",
            "on node3: no agent",
        ],
    );

    let wait = "wait -n byway routeset/git --for=condition=Ready --timeout=60s";
    for selector in [
        json!("role=worker"),
        json!({"role": "worker"}),
        json!({"matchLabels": {"role": "worker"}}),
    ] {
        apply(&fleet, &git(json!({"nodes": selector}))).unwrap();
    }
    fleet.cluster.kubectl(wait);

    let teams = |address| {
        route_set(
            "default",
            json!({"routes": [{"match": [address], "via": ["tunnel"], "nodes": "role=worker"}]}),
        )
    };
    apply(&fleet, &teams(PUBLIC.v4)).unwrap();
    wait_for_row(
        &fleet,
        &["default", "False", "RouteSet default/git, spec.routes[0]"],
    );
    apply(&fleet, &teams(PRIVATE.v4)).unwrap();
    wait_for_row(&fleet, &["default", "in force on every node"]);

    // Whichever leads, the third node then must.
    fleet.nodes[2].byway.start();
    fleet.nodes[..2].iter_mut().for_each(|it| it.byway.kill());
    apply(&fleet, &git(json!({"nodes": "role=worker", "ports": [80]}))).unwrap();
    wait_for_row(
        &fleet,
        &["byway", "on node1: the agent has not applied this version"],
    );
    fleet.nodes[0].byway.start();
    fleet.cluster.kubectl(wait);
    fleet.cluster.kubectl("delete node node2");
    wait_until("its Lease is gone", || {
        !fleet
            .cluster
            .kubectl("get leases -n byway")
            .contains("node2")
    });

    // What was stored stands in for the API server.
    fleet.nodes[0].byway.stop();
    fleet.cluster.kill_api_server();
    let agent = fleet.nodes[0].byway.spawn_agent();
    fleet.nodes[0].byway.wait_for_code("api_failing");
    fleet.pod.connect(Tcp, PRIVATE.at(V4, 80)).unwrap();
    fleet.cluster.start_api_server();
    fleet.nodes[0].byway.adopt(agent);
    fleet.lab.assert_no_leak();
    fleet
        .cluster
        .kubectl("delete routesets --all --all-namespaces");
    wait_until("the routes are gone", || {
        fleet.nodes[0].byway.routes().is_empty()
    });
}

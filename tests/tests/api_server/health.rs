//! The probes, and the taint that holds pods back until the agent is ready.

use std::io::Read;
use std::net::TcpStream;

use byway_tests::http::{self, Answer};
use byway_tests::in_cluster::{self, NAMESPACE};
use byway_tests::kube::NODE_NAME;
use byway_tests::lab::addresses::{NODE, PRIVATE};
use byway_tests::lab::{Family, wait_for, wait_until};

use crate::scene::Scene;

const HEALTH_PORT: u16 = 9000;

fn connect(scene: &Scene, port: u16) -> TcpStream {
    wait_for("the agent listens", || {
        http::connect(&scene.lab.node, NODE.at(Family::V4, port)).ok()
    })
}

fn ask(scene: &Scene, port: u16, request: &str) -> Answer {
    http::send(connect(scene, port), request, "").unwrap()
}

#[track_caller]
fn wait_for_blocker(scene: &Scene, port: u16, words: &str) {
    wait_until(&format!("/readyz says {words:?}"), || {
        let answer = ask(scene, port, "GET /readyz");
        answer.status == 503 && answer.body.contains(words)
    });
    assert_eq!(ask(scene, port, "GET /healthz").status, 200);
}

fn taint(scene: &Scene, taints: &str) {
    scene
        .cluster
        .kubectl(&format!("taint node {NODE_NAME} {taints}"));
}

fn taints(scene: &Scene) -> String {
    scene.cluster.kubectl(&format!(
        "get node {NODE_NAME} -o jsonpath={{.spec.taints[*].key}}"
    ))
}

fn ensure_agent_with_probes(scene: &mut Scene) {
    if !scene.byway.is_started() {
        let flag = format!("--health-listen=:{HEALTH_PORT}");
        scene.byway.flags.push(flag);
        scene.route("git", PRIVATE.v4);
        scene.byway.start();
    }
}

pub fn the_taint_stays_until_the_agent_is_ready(scene: &mut Scene) {
    taint(
        scene,
        "byway/not-ready:NoSchedule other:NoSchedule byway/not-ready:NoExecute",
    );
    let tainted = taints(scene);
    scene
        .cluster
        .apply_routes(NAMESPACE, "git", &[("routes", "routes: 7")]);
    in_cluster::allow_only(&scene.cluster, &in_cluster::rules()[1..]);
    scene
        .byway
        .flags
        .push(format!("--health-listen=:{HEALTH_PORT}"));
    let agent = scene.byway.spawn_agent();
    scene
        .byway
        .wait_for_code_with("api_forbidden", "ConfigMaps");
    wait_for_blocker(
        scene,
        HEALTH_PORT,
        "the configuration has not been read yet",
    );

    in_cluster::allow_only(&scene.cluster, &in_cluster::rules());
    wait_for_blocker(scene, HEALTH_PORT, "no route captures any address");
    assert_eq!(taints(scene), tainted);

    scene.route("git", PRIVATE.v4);
    scene.byway.adopt(agent);
    wait_until("/readyz agrees", || {
        ask(scene, HEALTH_PORT, "GET /readyz").status == 200
    });
    let others: Vec<_> = tainted
        .split(' ')
        .filter(|key| *key != "byway/not-ready")
        .collect();
    wait_until("only byway's taints are gone", || {
        taints(scene) == others.join(" ")
    });
    assert_eq!(scene.requests("patch nodes").len(), 1);
}

pub fn a_taint_that_comes_later_is_removed_once_that_is_allowed(scene: &mut Scene) {
    ensure_agent_with_probes(scene);
    let mut rules = in_cluster::rules();
    rules.retain(|rule| rule["verbs"][0] != "patch");
    in_cluster::allow_only(&scene.cluster, &rules);
    taint(scene, "byway/not-ready:NoSchedule");
    scene.byway.wait_for_code_with("api_forbidden", "taint");

    in_cluster::allow_only(&scene.cluster, &in_cluster::rules());
    wait_until("the warning clears", || {
        !scene.byway.has_code("api_forbidden")
    });
    assert!(!taints(scene).contains("byway"));
}

pub fn a_new_agent_is_live_while_it_waits_and_takes_over_the_port(scene: &mut Scene) {
    ensure_agent_with_probes(scene);
    let patches = scene.requests("patch nodes").len();
    let mut waiting = in_cluster::byway(&scene.lab);
    waiting
        .flags
        .push(format!("--health-listen={}:9001", NODE.v4));
    let agent = waiting.spawn_agent();
    wait_for_blocker(scene, 9001, "waiting for the other agent");
    drop(agent);

    let agent = scene.byway.spawn_agent();
    wait_until("the new agent finds the port held", || {
        scene.byway.log().contains("waiting for the port")
    });
    scene.byway.stop();
    scene.byway.adopt(agent);
    wait_until("the new agent answers", || {
        ask(scene, HEALTH_PORT, "GET /readyz").status == 200
    });
    assert_eq!(scene.requests("patch nodes").len(), patches);
}

pub fn nothing_else_is_served_and_idle_clients_keep_no_probe_out(scene: &mut Scene) {
    ensure_agent_with_probes(scene);
    assert_eq!(ask(scene, HEALTH_PORT, "GET /").status, 404);
    assert_eq!(ask(scene, HEALTH_PORT, "POST /readyz").status, 405);
    // The refusal may be lost to a reset, since the rest of the request is never read.
    let long = format!("GET /healthz?{}", "a".repeat(20_000));
    let answer = http::send(connect(scene, HEALTH_PORT), &long, "");
    assert!(
        answer.as_ref().map_or(true, |it| it.status == 431),
        "{answer:?}"
    );

    let mut idle: Vec<_> = (0..100).map(|_| connect(scene, HEALTH_PORT)).collect();
    assert_eq!(ask(scene, HEALTH_PORT, "GET /healthz").status, 200);
    for stream in &mut idle {
        assert_eq!(stream.read(&mut [0]).expect("the agent closes it"), 0);
    }
}

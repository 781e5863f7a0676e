//! What the plugin shows.

use byway_tests::lab::addresses::PRIVATE;
use byway_tests::lab::{Family, Transport, wait_until};
use byway_tests::plugin::has_line;
use serde_json::json;

use crate::scene::{NAMESPACE, PORT, Scene, account};

const BOTH: &str = "--node node1 --node node2";

pub fn each_silent_node_is_named_with_its_reason(scene: &Scene) {
    let hanging = scene.byway("status --node hanging --request-timeout 3s");
    hanging
        .exits_with(1)
        .shows(&["no answer from hanging: no answer in 3 s"]);
    scene.remove_the_hanging_node();

    let status = scene.byway("status").exits_with(1);
    for line in [
        &["no answer from bare", "has no agent"][..],
        &["no answer from closed", "port 9943", "refused"],
        &[
            "no answer from crashing",
            "not running",
            r"error: no \u{1b}[31mBPF",
        ],
        &["no answer from down", "port-forward failed", "refused"],
        &[
            "no answer from escapes",
            r"\u{1b}[2Jwiped\nforged\u{9b}\u{202e}",
        ],
        &["no answer from garbled", "cannot be read"],
        &["exit `tunnel` is down", "(on node2)"],
        &["node1", "ready", "0 of 100", "byway-node1", "byway:1"],
        &["nodes ready: 2 of 8"],
    ] {
        status.shows(line);
    }
    let (json, routes) = (scene.byway("status -o json"), scene.byway("routes"));
    for text in [&status.stdout, &json.stdout, &routes.stderr] {
        assert!(text.contains("wiped"), "{text}");
        assert!(!text.contains(['\x1b', '\u{9b}', '\u{202e}']), "{text:?}");
    }
    let json = json.json();
    assert_eq!(json["nodes"][1]["node"], "node2");
    assert_eq!(json["nodes"][1]["answer"]["max_flows"], 100);
    assert_eq!(
        json["unanswered"][4]["reason"],
        "\x1b[2Jwiped\nforged\u{9b}\u{202e}"
    );
    routes
        .exits_with(1)
        .says(&["no answer from down"])
        .shows(&["routes.yaml/same", "all 2"]);

    scene
        .byway(&format!("status {BOTH}"))
        .exits_with(1)
        .shows(&["node2", "degraded"])
        .shows(&["nodes degraded: 1"]);
    scene
        .byway("status --node node1")
        .exits_with(0)
        .shows(&["uplinks", "eth0"]);
    scene
        .byway("routes --node node1,bare")
        .exits_with(0)
        .says(&["bare", "has no agent"]);
    scene
        .byway("status --node nod")
        .exits_with(1)
        .says(&["has no node nod"]);
    scene
        .byway("ui --node down")
        .exits_with(1)
        .says(&["no answer from down"]);
}

pub fn doctor_examines_each_node_and_the_cluster(scene: &Scene) {
    scene.remove_the_hanging_node();
    for (name, text) in [
        ("forgotten", "routes: {match: a.example, via: t}"),
        ("unrelated", "routes: [{match: {team: a}}]"),
    ] {
        let metadata = json!({"namespace": NAMESPACE, "name": name});
        scene.cluster.apply(&json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"a": text}}));
    }
    let found = scene.byway("doctor").exits_with(1);
    found
        .shows(&["error", "exit `tunnel` is down", "(on node2)"])
        .shows(&["error", "no answer from bare"])
        .shows(&["kubectl -n egress label --overwrite configmap forgotten byway/routes=true"]);
    assert!(!found.stdout.contains("unrelated"), "{found:?}");
    let json = scene.byway("doctor --node node1 -o json").json();
    assert!(
        json["nodes"][0]["answer"]
            .to_string()
            .contains("ready, at revision"),
        "{json}"
    );
}

pub fn disagreements_are_shown(scene: &Scene) {
    let table = |view| scene.byway(&format!("{view} {BOTH}")).exits_with(0);
    let routes = table("routes");
    routes.shows(&[
        "disagree on route routes.yaml/git",
        "to 100.64.0.7 on node1",
        "to 100.64.0.9 on node2",
    ]);
    routes.shows(&["disagree on route routes.yaml/newer: missing on node2"]);
    assert_eq!(
        routes.stdout.matches("routes.yaml/same").count(),
        1,
        "{routes:?}"
    );
    table("exits").shows(&[
        "disagree on exit tunnel",
        "state up",
        "state down",
        "on node2",
    ]);
    table("names").shows(&["disagree on name git.example.com", "100.64.0.9 on node2"]);
    let found = &table("routes -o json").json()["disagreements"];
    assert_eq!(found[0]["versions"][1]["fields"]["to"], "100.64.0.9");
    assert_eq!(found[1]["missing_on"], json!(["node2"]));
    assert_eq!(found.as_array().map(Vec::len), Some(2), "{found}");
}

pub fn explain_asks_the_pods_node(scene: &Scene) {
    scene.remove_the_hanging_node();
    let pod = |name: &str, spec| {
        let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": "default", "name": name}, "spec": spec});
        pod["spec"]["containers"] = json!([{"name": "main", "image": "none"}]);
        pod
    };
    scene
        .cluster
        .apply(&json!({"apiVersion": "v1", "kind": "List", "items": [
            account("default", "default"),
            pod("puller-5d8f", json!({"nodeName": "node2", "hostNetwork": true})),
            pod("pending", json!({})),
        ]}));
    let running = r#"patch pod puller-5d8f --subresource=status -p {"status":{"phase":"Running"}}"#;
    scene.cluster.kubectl(running);
    let explain = |source: &str| scene.byway(&format!("explain {source} 100.64.1.5:7"));

    let on_host = explain("default/puller -o json").exits_with(0).json();
    assert_eq!(on_host["nodes"][0]["node"], "node2");
    assert_eq!(on_host["nodes"][0]["answer"]["source"]["host"], true);
    assert_eq!(on_host["nodes"].as_array().map(Vec::len), Some(1));
    let by_address = explain(&scene.pod.address.v4.to_string()).exits_with(0);
    by_address
        .shows(&["carried through exit tunnel"])
        .shows(&["node    node1"]);
    explain(&format!("host {BOTH}")).shows(&["node1, with the same outcome on node2"]);
    explain("default/pending")
        .exits_with(1)
        .says(&["on no node yet"]);
    explain("default/pull")
        .exits_with(1)
        .says(&["has no pod pull"]);
    explain(&format!("10.244.9.9 {BOTH}"))
        .exits_with(1)
        .says(&["node1,node2", "no pod on this node"]);
    explain("nonsense").exits_with(2);
}

pub fn flows_are_listed_and_followed(scene: &mut Scene) {
    let command = scene.command("flows -f --node node1,node2,down --route git");
    let follower = scene.lab.node.spawn("follow", command);
    let shown = |parts: &[&str]| {
        wait_until(&format!("{parts:?} is shown"), || {
            has_line(&follower.log(), parts)
        });
    };
    shown(&["following node1"]);
    shown(&["following node2"]);
    shown(&["no answer from down"]);
    let (pod, to) = (scene.pod.clone(), PRIVATE.at(Family::V4, PORT));
    let open = pod.connect(Transport::Tcp, to).expect("a connection");
    shown(&["node1  ", "open", "routes.yaml/git via tunnel"]);
    let listed = |filter| scene.byway(&format!("flows {BOTH} {filter}")).exits_with(0);
    listed("--route git").shows(&["node1", &to.to_string(), "tunnel"]);
    assert_eq!(
        listed("--route same -o json").json()["nodes"][0]["answer"],
        json!([])
    );

    scene.agents[0].kill();
    shown(&["no answer from node1"]);
    drop(open);
    scene.agents[0].start();
    wait_until("it follows again", || {
        follower.log().matches("following node1").count() == 2
    });
    let _open = pod.connect(Transport::Udp, to).expect("a flow");
    shown(&["node1  ", "open", "udp"]);
    assert_eq!(follower.log().matches("no answer from down").count(), 1);
}

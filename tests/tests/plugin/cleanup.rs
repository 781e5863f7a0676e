//! `cleanup` where no node can finish. `tests/node` has one that does.

use byway_tests::chart;
use byway_tests::lab::run;
use serde_json::{Value, json};

use crate::access::{eventually_as_reader, grant};
use crate::scene::{NAMESPACE, Scene, account};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

pub fn a_node_that_is_down_is_named_and_stays_paused(scene: &Scene) {
    let cluster = &scene.cluster;
    let pool = |name| json!({"key": "pool", "operator": "In", "values": [name]});
    let terms = json!([{"matchExpressions": [pool("a")]}, {"matchExpressions": [pool("b")]}]);
    let affinity = json!({"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": terms}}});
    let rendered = chart::render(json!({"affinity": affinity})).expect("the chart");
    let set = rendered
        .split("\n---")
        .find(|it| it.contains("kind: DaemonSet"));
    let set = set
        .expect("a DaemonSet")
        .replace("namespace: \"byway\"", &format!("namespace: {NAMESPACE}"));
    run(
        cluster
            .command()
            .args(["apply", "--validate=false", "-f", "-"]),
        &set,
    );
    cluster.apply(&account(NAMESPACE, "byway"));
    let set = || scene.object("-n egress daemonset byway");
    let paused = || cluster.kubectl("get nodes -l byway/paused -o name");
    let charts = set();

    scene
        .byway("cleanup")
        .exits_with(2)
        .says(&["--node NAME or --all-nodes"]);
    scene.byway("cleanup --node down --all-nodes").exits_with(2);
    scene
        .byway("cleanup --node down,nod")
        .exits_with(1)
        .says(&["has no node nod"]);
    grant(scene, "role", "list", "daemonsets");
    grant(scene, "clusterrole", "list,patch", "nodes");
    eventually_as_reader(
        scene,
        "cleanup -n egress --node down",
        "cannot create resource \"pods\"",
    )
    .exits_with(1)
    .says(&["nothing was changed"]);
    assert_eq!(paused(), "");

    let late = scene
        .byway("cleanup --node down,bare --timeout 1 --image older:1")
        .exits_with(1);
    late.shows(&["down: its agent's pod has not stopped"]);
    late.shows(&["bare: the clean-up has not started"]);
    late.shows(&["nodes cleaned: 0 of 2"]);
    late.says(&["kubectl label node down bare byway/paused-"]);
    assert_eq!(paused(), "node/bare\nnode/down\n");
    assert_eq!(
        set()["metadata"]["generation"],
        1,
        "the chart's DaemonSet was changed"
    );
    // It must not start after a resume.
    let cleaners = scene.object("-n egress pods -l app.kubernetes.io/component=cleanup");
    assert_eq!(cleaners["items"][0]["spec"]["nodeName"], "bare");
    assert_eq!(
        cleaners["items"][0]["spec"]["containers"][0]["image"],
        "older:1"
    );
    assert_ne!(
        cleaners["items"][0]["metadata"]["deletionTimestamp"],
        Value::Null
    );

    // As an earlier chart made it.
    let patch = json!({"spec": {"template": {"spec": {"affinity": affinity}}}});
    cluster.kubectl(&format!(
        "-n egress patch daemonset byway --type=merge -p {patch}"
    ));
    cluster.kubectl("label node garbled --overwrite kubernetes.io/os=windows");
    let all = scene
        .byway("cleanup --all-nodes --timeout 1 -o json")
        .exits_with(1);
    assert_eq!(all.json()["nodes"], 7);
    assert_eq!(paused().lines().count(), 7);
    assert_eq!(set()["spec"], charts["spec"]);
    let terms = &charts["spec"]["template"]["spec"]["affinity"]["nodeAffinity"][REQUIRED];
    assert_eq!(
        terms["nodeSelectorTerms"][1]["matchExpressions"],
        json!([pool("b"), {"key": "byway/paused", "operator": "DoesNotExist"}])
    );
    let (_, resume) = all.stderr.split_once("run: kubectl ").expect(&all.stderr);
    cluster.kubectl(resume.lines().next().expect("a command"));
    assert_eq!(paused(), "");
}

//! The rendered chart, applied and deleted with no Helm hook.

use std::fs;

use byway_tests::dist::checkout;
use byway_tests::kube::NODE_NAME;
use byway_tests::node::outcome;
use serde_json::json;

use crate::plugin::byway;
use crate::scene::{AGENT_PODS, Scene};
use crate::uninstall::{Untouched, nothing_is_left_after};

/// Runs the commands under this heading of the guide, beside a link to the checkout's `deploy`.
#[track_caller]
fn follow_guide(scene: &Scene, heading: &str) {
    let guide = fs::read_to_string(checkout("docs/gitops.md")).expect("the guide");
    let (_, section) = guide.split_once(&format!("## {heading}\n")).expect(heading);
    let (_, block) = section.split_once("```sh\n").expect("commands");
    let script = format!(
        "cd {:?}; ln -sfn {:?} .\n{}",
        scene.lab.dir(),
        checkout("deploy"),
        block.split("```").next().expect("commands")
    );
    outcome(
        scene
            .node
            .client("bash")
            .args(["-eo", "pipefail", "-c", &script]),
    )
    .expect(heading);
}

fn install(scene: &Scene) {
    follow_guide(scene, "Install");
    scene.wait_until_routed(&scene.selected);
}

pub fn the_guides_commands_install_and_remove(scene: &Scene) {
    let node = &scene.node;
    install(scene);
    assert_eq!(node.kubectl("-n byway get jobs -o name"), "");

    // An uninstall that is regretted is undone by the next sync.
    let specification = || node.kubectl("-n byway get daemonset byway -o jsonpath={.spec}");
    let before = specification();
    let mut uninstall = node.client(byway_tests::lab::binary());
    outcome(uninstall.args(["uninstall", "--namespace=byway"])).expect("byway uninstall");
    assert_eq!(Untouched::note(scene), scene.untouched);
    install(scene);
    assert_eq!(specification(), before);
    scene.wait_for_rollout();

    // A DaemonSet that is only replaced leaves the routes in force.
    let connection = scene
        .selected
        .connect(byway_tests::lab::Transport::Tcp, scene.server())
        .expect("a connection");
    let old = scene.agent_pod()["metadata"]["name"].clone();
    node.kubectl("-n byway delete daemonset byway");
    install(scene);
    node.wait_until("the old agent has gone", || {
        scene
            .agent_pods()
            .iter()
            .all(|it| it["metadata"]["name"] != old)
    });
    connection.echo(100).expect("the connection");
    scene.wait_for_rollout();

    nothing_is_left_after(scene, || {
        follow_guide(scene, "Remove");
    });
}

pub fn a_node_that_had_no_agent_is_cleaned_without_the_daemonset(scene: &Scene) {
    let node = &scene.node;
    install(scene);
    nothing_is_left_after(scene, || {
        let nowhere = json!({"spec": {"template": {"spec": {"nodeSelector": {"pool": "none"}}}}});
        node.kubectl(&format!("-n byway patch daemonset byway --patch {nowhere}"));
        node.wait_until("the agent has gone", || {
            node.kubectl(&format!("-n byway get pods {AGENT_PODS} -o name"))
                .is_empty()
        });
        follow_guide(scene, "Remove");
        assert!(scene.is_routed(&scene.selected));

        let refusal = byway(scene, &format!("cleanup --node {NODE_NAME}")).exits_with(1);
        assert!(refusal.stderr.contains("--image"), "{}", refusal.stderr);
        let image = concat!("localhost/byway:", env!("CARGO_PKG_VERSION"));
        let cleanup = byway(scene, &format!("cleanup --all-nodes --image {image}"));
        cleanup.exits_with(0).shows(&["nodes cleaned: 1 of 1"]);
    });
}

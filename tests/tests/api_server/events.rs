//! Events on a ConfigMap, with three agents.

use std::fs;

use byway_tests::in_cluster::{self, NAMESPACE};
use byway_tests::lab::addresses::PRIVATE;
use byway_tests::lab::{Byway, wait_until};

use crate::scene::Scene;

/// As `Normal/Accepted`, sorted.
fn events_on(scene: &Scene, configmap: &str) -> Vec<String> {
    let listing = scene.cluster.kubectl(&format!(
        "get events --namespace {NAMESPACE} --field-selector involvedObject.name={configmap} \
         --no-headers -o custom-columns=A:type,B:reason"
    ));
    let event = |line: &str| line.split_whitespace().collect::<Vec<_>>().join("/");
    let mut events: Vec<_> = listing.lines().map(event).collect();
    events.sort();
    events
}

/// Waits until each agent has sent all that it has to say of the ConfigMap as it is now.
fn wait_for_announcements(scene: &Scene, agents: &[&Byway], configmap: &str) {
    let version = scene.cluster.kubectl(&format!(
        "get configmap {configmap} --namespace {NAMESPACE} \
         -o jsonpath={{.metadata.uid}}/{{.metadata.resourceVersion}}"
    ));
    wait_until("every agent has announced it", || {
        agents.iter().all(|byway| {
            let sent = fs::read_to_string(byway.state_dir.join("events.json"));
            sent.is_ok_and(|sent| sent.contains(&format!("\"{version}\"")))
        })
    });
}

pub fn each_result_has_one_event_however_many_agents_there_are(scene: &mut Scene) {
    scene.ensure_agent();
    let mut others = [2, 3].map(|number| in_cluster::other_node(&scene.lab, number));
    others.iter_mut().for_each(|(byway, _)| byway.start());
    let agents = [&scene.byway, &others[0].0, &others[1].0];

    // The other nodes have no tunnel, which is their problem and not the ConfigMap's.
    scene.route("story", PRIVATE.sibling(1).v4);
    let broken = "routes:\n  - name: only\n    mtach: 100.64.0.1\n    via: tunnel\n";
    scene
        .cluster
        .apply_routes(NAMESPACE, "story", &[("routes", broken)]);
    scene.route("story", PRIVATE.sibling(1).v4);
    wait_for_announcements(scene, &agents, "story");
    assert_eq!(
        events_on(scene, "story"),
        ["Normal/Accepted", "Normal/Accepted", "Warning/Refused"]
    );
    let described = scene
        .cluster
        .kubectl(&format!("describe configmap story --namespace {NAMESPACE}"));
    let (_, described) = described.split_once("Events:").unwrap();
    for words in [
        "1 route and 0 exits accepted",
        "key routes, line 3",
        "did you mean `match`",
    ] {
        assert!(described.contains(words), "{described}");
    }
    assert_eq!(events_on(scene, "exits"), ["Normal/Accepted"]);

    // Requests go out in order, so one for an old result would come before the new one's.
    drop(others);
    scene.byway.stop();
    let before = scene.requests("create events").len();
    scene.byway.start();
    scene.route("later", PRIVATE.sibling(2).v4);
    wait_for_announcements(scene, &[&scene.byway], "later");
    assert_eq!(scene.requests("create events").len(), before + 1);
}

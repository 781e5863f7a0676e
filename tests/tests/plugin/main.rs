//! `kubectl byway` on several nodes, whose kubelets are a stand-in. `tests/node` has a real one.

mod access;
mod cleanup;
mod help;
mod kubelet;
mod reading;
mod scene;

use scene::Scene;

/// An API server is slow to start, so this is one long story.
#[test]
fn on_a_cluster_whose_nodes_disagree_or_are_silent() {
    let mut scene = Scene::new();
    reading::each_silent_node_is_named_with_its_reason(&scene);
    reading::disagreements_are_shown(&scene);
    reading::explain_asks_the_pods_node(&scene);
    reading::flows_are_listed_and_followed(&mut scene);
    access::kubectls_flags_choose_the_cluster(&scene);
    access::a_missing_right_is_named(&scene);
    cleanup::a_node_that_is_down_is_named_and_stays_paused(&scene);
}

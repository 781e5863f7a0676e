//! `kubectl byway` on several nodes, whose kubelets are a stand-in. `tests/node` has a real one.

#[macro_use(test)]
extern crate byway_tests;

mod access;
mod cleanup;
mod help;
mod kubelet;
mod reading;
mod scene;

use byway_tests::{harness::main, scenarios};

use scene::Scene;

scenarios! {
    on_a_cluster: in_turn(Scene::new) {
        reading::each_silent_node_is_named_with_its_reason,
        reading::disagreements_are_shown,
        reading::doctor_examines_each_node_and_the_cluster,
        reading::explain_asks_the_pods_node,
        reading::flows_are_listed_and_followed,
        access::kubectls_flags_choose_the_cluster,
        access::a_missing_right_is_named,
        cleanup::a_node_that_is_down_is_named_and_stays_paused after [a_missing_right_is_named],
    }
}

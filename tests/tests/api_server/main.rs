//! The agent's side of a real API server, with the permissions and credentials of its pod.

#[macro_use(test)]
extern crate byway_tests;

mod events;
mod health;
mod knowledge;
mod managed;
mod outages;
mod proxy;
mod ranges;
mod scene;

use byway_tests::{harness::main, scenarios};

use scene::Scene;

scenarios! {
    learning_the_cluster: in_turn(Scene::new) {
        knowledge::the_clusters_ranges_are_never_captured,
        knowledge::only_the_own_nodes_pods_are_followed,
        knowledge::teams_configmaps_are_followed_only_on_request,
        proxy::https_proxy_is_used_and_never_captured_unless_no_proxy_says_otherwise,
        knowledge::a_missing_node_or_permission_is_only_a_warning,
    }

    reporting: in_turn(Scene::new) {
        health::the_taint_stays_until_the_agent_is_ready,
        health::a_taint_that_comes_later_is_removed_once_that_is_allowed,
        health::a_new_agent_is_live_while_it_waits_and_takes_over_the_port,
        health::nothing_else_is_served_and_idle_clients_keep_no_probe_out,
        events::each_result_has_one_event_however_many_agents_there_are,
    }

    on_a_managed_cluster: in_turn(managed::scene_with_gkes_admission) {
        managed::the_quota_admits_the_charts_pods_and_limits_none,
        managed::the_chosen_taint_is_removed_under_the_admission_policy,
        managed::cluster_dns_is_found_under_its_other_names,
        managed::the_nodes_cache_is_asked_unless_the_nodes_lookups_are_answered,
        ranges::the_cnis_pools_are_never_captured,
        ranges::other_nodes_are_never_captured_while_they_exist after [the_cnis_pools_are_never_captured],
        ranges::in_a_large_cluster_one_agent_watches_the_nodes_for_all after [the_cnis_pools_are_never_captured],
        ranges::an_uninstall_removes_the_leases after [in_a_large_cluster_one_agent_watches_the_nodes_for_all],
    }
}

//! The agent's side of a real API server, with the permissions and credentials of its pod.
//!
//! An API server takes seconds to start, so a test runs several cases on one.

mod events;
mod health;
mod knowledge;
mod managed;
mod outages;
mod proxy;
mod ranges;
mod scene;

use scene::Scene;

#[test]
fn the_agent_learns_the_cluster_with_the_role_and_the_proxy_that_it_has() {
    let mut scene = Scene::new();
    knowledge::the_clusters_ranges_are_never_captured(&mut scene);
    knowledge::only_the_own_nodes_pods_are_followed(&scene);
    knowledge::teams_configmaps_are_followed_only_on_request(&mut scene);
    proxy::https_proxy_is_used_and_never_captured_unless_no_proxy_says_otherwise(&mut scene);
    knowledge::a_missing_node_or_permission_is_only_a_warning(&mut scene);
}

#[test]
fn the_agent_tells_the_kubelet_the_scheduler_and_the_author() {
    let mut scene = Scene::new();
    health::the_taint_stays_until_the_agent_is_ready(&mut scene);
    health::a_taint_that_comes_later_is_removed_once_that_is_allowed(&scene);
    health::a_new_agent_is_live_while_it_waits_and_takes_over_the_port(&mut scene);
    health::nothing_else_is_served_and_idle_clients_keep_no_probe_out(&scene);
    events::each_result_has_one_event_however_many_agents_there_are(&mut scene);
}

#[test]
fn the_chart_fits_managed_clusters_and_their_networks() {
    let mut scene = managed::scene_with_gkes_admission();
    managed::the_quota_admits_the_charts_pods_and_limits_none(&scene);
    managed::the_chosen_taint_is_removed_under_the_admission_policy(&mut scene);
    managed::cluster_dns_is_found_under_its_other_names(&mut scene);
    managed::the_nodes_cache_is_asked_unless_the_nodes_lookups_are_answered(&mut scene);
    ranges::the_cnis_pools_are_never_captured(&mut scene);
    ranges::other_nodes_are_never_captured_while_they_exist(&scene);
    ranges::in_a_large_cluster_one_agent_watches_the_nodes_for_all(&mut scene);
    ranges::an_uninstall_removes_the_leases(&scene);
}

//! The chart and the image on a real node.

#[allow(unused_imports, reason = "without it, a new `#[test]` would never run")]
#[macro_use(test)]
extern crate byway_tests;

mod door;
mod gitops;
mod guides;
mod install;
mod plugin;
mod privilege;
mod proxy;
mod reboot;
mod scene;
mod traffic;
mod uninstall;

use byway_tests::node::{Cni, Plan};
use byway_tests::{harness::main, scenarios};

use scene::Scene;
use uninstall::Untouched;

scenarios! {
    bridged_with_iptables: in_turn(bridged) {
        install::pod_security_is_explained,
        install::one_install_and_one_configmap after [pod_security_is_explained],
        traffic::only_selected_pods_clone after [one_install_and_one_configmap],
        traffic::a_new_pods_first_connection_works after [one_install_and_one_configmap],
        traffic::a_label_change_applies_to_new_connections after [one_install_and_one_configmap],
        traffic::network_policy_holds after [one_install_and_one_configmap],
        plugin::reads_the_agent_through_the_kubelet after [one_install_and_one_configmap],
        plugin::flows_and_the_page_outlast_the_agents_pod after [one_install_and_one_configmap],
        privilege::the_agent_has_only_what_the_chart_lists after [one_install_and_one_configmap],
        privilege::the_agent_may_only_untaint_its_own_node after [one_install_and_one_configmap],
        install::an_upgrade_loses_nothing after [one_install_and_one_configmap],
        door::git_clones_through_the_service after [an_upgrade_loses_nothing],
        proxy::a_pod_reaches_a_name_that_only_the_proxy_knows after [one_install_and_one_configmap],
        proxy::the_node_pulls_an_image_as_the_recipe_says after [one_install_and_one_configmap],
        proxy::an_upgrade_breaks_no_proxied_connection after [an_upgrade_loses_nothing],
        install::deleting_the_agents_pod_removes_nothing after [one_install_and_one_configmap],
        uninstall::helm_leaves_nothing after [one_install_and_one_configmap],
        install::plain_manifests_work after [helm_leaves_nothing],
        uninstall::plain_manifests_leave_nothing after [plain_manifests_work],
    }

    routed_with_nftables: in_turn(routed_inside_the_tailnets_range) {
        install::a_tainted_node_with_no_bpffs_is_mended,
        traffic::only_selected_pods_clone after [a_tainted_node_with_no_bpffs_is_mended],
        traffic::a_new_pods_first_connection_works after [a_tainted_node_with_no_bpffs_is_mended],
        traffic::network_policy_holds after [a_tainted_node_with_no_bpffs_is_mended],
        traffic::a_wide_route_spares_the_cluster after [a_tainted_node_with_no_bpffs_is_mended],
        traffic::a_macvlan_pod_is_reported after [a_tainted_node_with_no_bpffs_is_mended],
        plugin::cleans_a_node_whose_agent_crashes after [a_tainted_node_with_no_bpffs_is_mended],
        uninstall::helm_leaves_nothing_after_a_crash_and_a_narrowed_selector
            after [a_tainted_node_with_no_bpffs_is_mended],
        gitops::the_guides_commands_install_and_remove
            after [helm_leaves_nothing_after_a_crash_and_a_narrowed_selector],
        gitops::a_node_that_had_no_agent_is_cleaned_without_the_daemonset
            after [the_guides_commands_install_and_remove],
        guides::the_tutorial_and_the_commands_that_need_an_agent_work
            after [a_node_that_had_no_agent_is_cleaned_without_the_daemonset],
    }
}

fn bridged() -> Scene {
    let mut scene = Scene::new(&Plan {
        cni: Cni::Bridge,
        proxy_mode: "iptables",
        pods: "10.244.1.0/24",
        has_nri: true,
    });
    scene.node.machine.mount_bpffs();
    scene.untouched = Untouched::note(&scene);
    scene
}

fn routed_inside_the_tailnets_range() -> Scene {
    let mut scene = Scene::new(&Plan {
        cni: Cni::Ptp,
        proxy_mode: "nftables",
        pods: "100.96.0.0/24",
        has_nri: false,
    });
    scene.untouched = Untouched::note(&scene);
    scene
}

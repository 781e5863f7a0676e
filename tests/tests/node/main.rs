//! The chart and the image on a real node. A node is slow to start, so each test is a long story.

mod door;
mod install;
mod plugin;
mod privilege;
mod proxy;
mod scene;
mod traffic;
mod uninstall;

use byway_tests::node::{Cni, Plan};

use scene::Scene;

#[test]
fn on_a_bridged_network_with_iptables() {
    let scene = Scene::new(&Plan {
        cni: Cni::Bridge,
        proxy_mode: "iptables",
        pods: "10.244.1.0/24",
    });
    scene.node.machine.mount_bpffs();
    let untouched = uninstall::Untouched::note(&scene);

    install::pod_security_is_explained(&scene);
    install::one_install_and_one_configmap(&scene);
    traffic::only_selected_pods_clone(&scene);
    traffic::a_new_pods_first_connection_works(&scene);
    traffic::a_label_change_applies_to_new_connections(&scene);
    traffic::network_policy_holds(&scene);
    plugin::reads_the_agent_through_the_kubelet(&scene);
    privilege::the_agent_has_only_what_the_chart_lists(&scene);
    privilege::the_agent_may_only_untaint_its_own_node(&scene);
    install::an_upgrade_loses_nothing(&scene);
    door::git_clones_through_the_service(&scene);
    proxy::a_pod_reaches_a_name_that_only_the_proxy_knows(&scene);
    install::deleting_the_agents_pod_removes_nothing(&scene);
    uninstall::helm_leaves_nothing(&scene, &untouched);

    install::plain_manifests_work(&scene);
    uninstall::plain_manifests_leave_nothing(&scene, &untouched);
}

#[test]
fn on_a_routed_network_with_nftables_inside_the_tailnets_range() {
    let scene = Scene::new(&Plan {
        cni: Cni::Ptp,
        proxy_mode: "nftables",
        pods: "100.96.0.0/24",
    });
    let untouched = uninstall::Untouched::note(&scene);

    install::a_tainted_node_with_no_bpffs_is_mended(&scene);
    traffic::only_selected_pods_clone(&scene);
    traffic::a_new_pods_first_connection_works(&scene);
    traffic::network_policy_holds(&scene);
    traffic::a_wide_route_spares_the_cluster(&scene);
    traffic::a_macvlan_pod_is_reported(&scene);
    plugin::cleans_a_node_whose_agent_crashes(&scene, &untouched);
    uninstall::helm_leaves_nothing_after_a_crash_and_a_narrowed_selector(&scene, &untouched);
}

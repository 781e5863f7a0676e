//! `wireguard:` exits: pools of keys on a real API server, and devices on a kernel that has WireGuard.

mod address;
mod api;
mod device;
mod files;
mod peers;
mod pools;
mod scene;

use std::env;

use byway_tests::{
    lab::Lab,
    vm::{self, Kernel},
};

use crate::scene::Scene;

const KUBECONFIG: &str = "BYWAY_TEST_KUBECONFIG";

/// An emulated boot is costly, so there is one. The API server stays outside, where it is fast.
#[test]
fn an_exit_lives_its_whole_life_on_the_kernels_wireguard() {
    if !vm::is_guest() {
        let lab = Lab::default();
        let (_cluster, kubeconfig) = api::install(&lab, &["node2"]);
        let tap = vm::Tap::new(&lab.node, scene::HOST_END);
        let path = kubeconfig.display().to_string();
        return vm::rerun_test(Kernel::Linux6_1, Some(&tap), &[(KUBECONFIG, &path)]);
    }
    let mut scene = Scene::new(env::var(KUBECONFIG).expect(KUBECONFIG).into());
    device::a_file_carries_both_families_and_leaves_routing_alone(&mut scene);
    device::a_new_agent_adopts_it_for_a_secret_and_no_packet_is_lost(&mut scene);
    device::the_agents_own_lookups_and_probes_go_through_it(&scene);
    address::it_may_be_a_pods_or_a_neighbours_too(&scene);
    address::replies_pass_the_reverse_path_filter(&scene);
    device::it_is_exclusive_by_default(&scene);
    device::a_rotation_applies_and_a_broken_one_does_not(&mut scene);
    device::the_endpoint_follows_its_name(&scene);
    peers::one_is_dialled_in_ipv6_and_another_dials_in(&scene);
    device::a_dead_peer_takes_it_down_until_it_is_back(&scene);
    device::a_deleted_device_is_made_again(&scene);
    device::the_device_goes_when_its_lease_is_anothers(&scene);
    device::the_device_and_the_lease_go_with_the_exit(&scene);
    device::no_key_shows_and_cleanup_leaves_nothing(&mut scene);
}

//! `wireguard:` exits: pools of keys on a real API server, and devices on a kernel that has WireGuard.

#[macro_use(test)]
extern crate byway_tests;

mod address;
mod api;
mod device;
mod files;
mod gateways;
mod peers;
mod pools;
mod scene;

use std::env;

use byway_tests::{
    harness::{Guest, main},
    lab::Lab,
    scenarios,
    vm::{self, Kernel},
};

use crate::scene::Scene;

const KUBECONFIG: &str = "BYWAY_TEST_KUBECONFIG";

scenarios! {
    on_linux_6_1: in_a_guest(boot, join) {
        device::a_file_carries_both_families_and_leaves_routing_alone,
        device::a_new_agent_adopts_it_for_a_secret_and_no_packet_is_lost
            after [a_file_carries_both_families_and_leaves_routing_alone],
        device::the_agents_own_lookups_and_probes_go_through_it
            after [a_new_agent_adopts_it_for_a_secret_and_no_packet_is_lost],
        address::it_may_be_a_pods_or_a_neighbours_too
            after [a_new_agent_adopts_it_for_a_secret_and_no_packet_is_lost],
        address::replies_pass_the_reverse_path_filter
            after [a_new_agent_adopts_it_for_a_secret_and_no_packet_is_lost],
        device::it_is_exclusive_by_default
            after [a_new_agent_adopts_it_for_a_secret_and_no_packet_is_lost],
        device::a_rotation_applies_and_a_broken_one_does_not
            after [a_new_agent_adopts_it_for_a_secret_and_no_packet_is_lost],
        device::the_endpoint_follows_its_name
            after [a_new_agent_adopts_it_for_a_secret_and_no_packet_is_lost],
        peers::one_is_dialled_in_ipv6_and_another_dials_in
            after [a_new_agent_adopts_it_for_a_secret_and_no_packet_is_lost],
        device::a_dead_peer_takes_it_down_until_it_is_back
            after [a_new_agent_adopts_it_for_a_secret_and_no_packet_is_lost],
        device::a_deleted_device_is_made_again
            after [a_new_agent_adopts_it_for_a_secret_and_no_packet_is_lost],
        device::the_device_goes_when_its_lease_is_anothers
            after [a_new_agent_adopts_it_for_a_secret_and_no_packet_is_lost],
        device::the_device_and_the_lease_go_with_the_exit
            after [a_new_agent_adopts_it_for_a_secret_and_no_packet_is_lost],
        gateways::the_device_moves_and_its_connections_go_on
            after [a_new_agent_adopts_it_for_a_secret_and_no_packet_is_lost],
        device::no_key_shows_and_cleanup_leaves_nothing
            after [a_new_agent_adopts_it_for_a_secret_and_no_packet_is_lost],
    }
}

/// The API server stays outside, where it is fast.
fn boot(guest: Guest) {
    let lab = Lab::default();
    let (_cluster, kubeconfig) = api::install(&lab, &["node2"]);
    let tap = vm::Tap::new(&lab.node, scene::HOST_END);
    let path = kubeconfig.display().to_string();
    guest.boot(Kernel::Linux6_1, &tap, &[(KUBECONFIG, &path)]);
}

fn join() -> Scene {
    Scene::new(env::var(KUBECONFIG).expect(KUBECONFIG).into())
}

//! `byway keys`, with the chart's rights on a real API server, and a stand-in for Tailscale's API.

#[macro_use(test)]
extern crate byway_tests;

mod chart;
mod failures;
mod lifecycle;
mod scene;
mod stand_in;

use byway_tests::{harness::main, scenarios};

use scene::ControlPlane;

// They spend their time waiting out the controller's limits.
scenarios! {
    the_key_controller: at_once(ControlPlane::start) {
        chart::only_the_controllers_pod_gets_the_oauth_client,
        failures::a_bad_client_is_reported_once_and_a_rotated_one_applies,
        failures::an_unknown_authority_is_refused_and_https_proxy_is_used,
        failures::creating_a_key_outlasts_errors_time_outs_and_nonsense,
        failures::damaged_records_and_missing_rights_are_reported,
        failures::no_key_is_issued_until_the_old_device_is_deleted,
        failures::retry_after_holds_up_every_node,
        lifecycle::a_connected_device_outlasts_a_marker,
        lifecycle::a_device_that_a_node_merely_names_is_never_deleted,
        lifecycle::a_key_made_while_another_controller_removed_its_node_is_revoked,
        lifecycle::a_key_that_expires_unused_is_replaced,
        lifecycle::a_node_that_fails_for_ever_is_slowed_down_across_restarts,
        lifecycle::a_reissue_that_a_crash_cut_short_is_finished,
        lifecycle::two_controllers_issue_reissue_and_remove_once,
    }
}

//! Which pods a route takes, and whose routes count: the real agent, kernel and API server.
//!
//! The tests play the kubelet, so that they choose what the API server says of a pod, and when.

#[macro_use(test)]
extern crate byway_tests;

mod support;

mod cluster_ranges;
mod flow_log;
mod identity;
mod networks;
mod pods;
mod rollout;
mod teams;

use byway_tests::harness::main;

//! NetworkPolicy: as kube-router enforces it, and with a firewall that remembers its verdicts.

#[macro_use(test)]
extern crate byway_tests;

// The gateway suite's, which uses all of it.
#[allow(dead_code, unused_imports)]
#[path = "../gateway/support/mod.rs"]
mod support;

// The explicit proxy's clients.
#[allow(dead_code)]
#[path = "../door/scene.rs"]
mod door;

mod conntrack;
mod enforcement;
mod kube_router;

use byway_tests::harness::main;

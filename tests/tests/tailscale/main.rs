//! Real tailscaled on both ends.

#[macro_use(test)]
extern crate byway_tests;

mod chart;
mod host;
mod node;
mod scene;
mod values;

use byway_tests::harness::main;

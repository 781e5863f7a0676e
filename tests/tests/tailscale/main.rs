//! Real tailscaled on both ends.

#[macro_use(test)]
extern crate byway_tests;

mod chart;
mod headscale;
mod host;
mod node;
mod release;
mod scene;
mod values;

use byway_tests::harness::main;

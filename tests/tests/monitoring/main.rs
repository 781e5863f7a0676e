//! What the agent serves over HTTP, read by curl, Prometheus, Chromium and the API server's proxy.

#[macro_use(test)]
extern crate byway_tests;

mod access;
mod browser;
mod chart;
mod cluster;
mod metrics;
mod page;
mod scene;
mod tls;

use byway_tests::harness::main;

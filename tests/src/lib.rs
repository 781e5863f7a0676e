//! The lab of network namespaces that the suites, the demo and the benchmark run in.

pub mod chart;
pub mod dist;
pub mod dns;
pub mod gateways;
pub mod git;
pub mod guides;
pub mod harness;
pub mod http;
pub mod in_cluster;
pub mod kube;
pub mod lab;
pub mod needs;
pub mod node;
pub mod plugin;
pub mod proxies;
pub mod scratch;
pub mod tailscale;
pub mod vm;

pub use byway_test_macros::test;

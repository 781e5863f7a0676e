//! The lab of network namespaces that the suites, the demo and the benchmark run in.

pub mod dist;
pub mod dns;
pub mod git;
pub mod http;
pub mod in_cluster;
pub mod kube;
pub mod lab;
pub mod node;
pub mod scratch;
pub mod vm;

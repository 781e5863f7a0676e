//! The lab of network namespaces that the suites, the demo and the benchmark run in.

pub mod lab;

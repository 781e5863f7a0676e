//! The chart, the manifests and the binary, short of a real node.

mod binary;
mod chart;
mod docs;
mod guides;

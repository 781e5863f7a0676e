//! Which pods a route takes, and whose routes count: the real agent, kernel and API server.
//!
//! The tests play the kubelet, so that they choose what the API server says of a pod, and when.

mod support;

mod cluster_ranges;
mod identity;
mod networks;
mod pods;
mod rollout;
mod teams;

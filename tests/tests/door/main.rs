//! The explicit proxy, over SOCKS5 and HTTP, with real clients. Every address here is a host of the lab.

// The gateway suite's, which uses all of it.
#[allow(dead_code, unused_imports)]
#[path = "../gateway/support/mod.rs"]
mod support;

mod clients;
mod endings;
mod guards;
mod routing;
mod scene;
mod snat;

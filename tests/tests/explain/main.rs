//! `byway explain`: each way to fail is named, and the connection then fares as it said.

// The gateway suite's, which uses all of it.
#[allow(dead_code, unused_imports)]
#[path = "../gateway/support/mod.rs"]
mod support;

mod asking;
mod causes;
mod files;
mod over_http;
mod probes;

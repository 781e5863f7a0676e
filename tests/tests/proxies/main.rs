//! Proxy exits: real Squid and SOCKS5 servers, and a proxy that the test plays itself.

mod scene;

mod blame;
mod certificates;
mod failover;
mod forwarding;
mod guards;
mod host_policy;
mod load;
mod nodes;
mod plain_http;
mod secrets;
mod shares;
mod stopping;
mod streams;

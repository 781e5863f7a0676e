//! Cluster DNS, and the clients that ask it.
//!
//! ```text
//! pod ── SERVICE:53, DNAT on the node ──▶ CoreDNS in a pod ──▶ the lab's resolver, on the internet
//!     └─ NODE_LOCAL:53 ──▶ CoreDNS on the node ──▶ SERVICE:53
//! ```

mod clients;
mod coredns;
mod stream;
mod stub;
mod tap;

pub use self::{
    clients::Client,
    coredns::{
        ClusterDns, NODE_LOCAL, SEARCH, WEB, WEB_ADDRESS, node_forwarder, node_local_cache,
        pod_resolv_conf,
    },
    stream::Stream,
    stub::{Question, Stub, addresses_in},
    tap::Tap,
};

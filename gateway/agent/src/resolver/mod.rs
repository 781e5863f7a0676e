//! DNS on the wire. This is the only module that uses hickory.

mod client;
mod frame;
mod question;
mod response;
mod takeover;

pub use byway_ebpf::dns::PORT;

pub use self::{
    client::{Resolver, search_domains_of_resolv_conf, servers_of_resolv_conf, socket_for},
    frame::{HeldSegment, datagram},
    question::Question,
    response::Response,
    takeover::Takeover,
};

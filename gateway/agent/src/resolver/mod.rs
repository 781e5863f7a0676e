//! DNS on the wire. This is the only module that uses hickory.

mod client;
mod frame;
mod question;
mod tcp;

pub use byway_ebpf::dns::PORT;

pub use self::{
    client::{Resolver, search_domains_of_resolv_conf, servers_of_resolv_conf},
    frame::reply_frame,
    question::{Question, Response},
    tcp::{TcpFallback, socket_for},
};

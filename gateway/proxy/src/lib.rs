//! The transparent and the explicit proxy. They share the [`Relay`], which runs on a thread of its own.
//!
//! To serve a connection: take a slot, dial the exit, and `pump` the two streams or forward plain
//! HTTP through a `Hop`. Record a failure before the client's stream is dropped.

mod accept;
mod connect;
mod credentials;
mod dialler;
pub mod door;
mod endpoint;
mod failure;
mod forward;
#[cfg(test)]
mod fuzz;
mod http;
mod input_check;
mod limits;
mod node;
mod pump;
mod relay;
mod shares;
mod socket;
mod socks;
mod splice;
mod stream;
mod transfer;
mod transparent;
pub mod upstream;

use byway_io::lock;

pub use self::{
    accept::Acceptor,
    credentials::Credentials,
    endpoint::Endpoint,
    input_check::{Input, InputCheck},
    node::Node,
    relay::Relay,
    stream::tune,
    transparent::admit,
};
use self::{
    failure::{End, Fault},
    forward::Hop,
    http::Request,
    pump::pump,
    stream::{Parsed, Stream},
};

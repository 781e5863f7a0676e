//! HTTP/1 messages, parsed by httparse. ARCHITECTURE.md says why hyper does not forward them.

pub mod body;
mod fields;
mod request;
mod response;

pub use self::{
    fields::Framing,
    request::{Form, Request},
    response::Response,
};

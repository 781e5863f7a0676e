//! Routing lookups: answering queries for routed names, and holding the responses that lead to one.

mod ask;
pub mod client;
mod edns;
pub mod query;
mod question;
mod respond;
pub mod response;
mod scan;
pub mod servers;
mod stream;

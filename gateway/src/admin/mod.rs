//! What the agent serves over HTTP.

mod health;
mod server;

pub use self::{
    health::Health,
    server::{Listen, spawn},
};

//! Examining a node, with or without an agent. `gather` reads it, and `checks` judges what was read.

mod checks;
mod facts;
mod gather;

pub use self::{checks::diagnose, facts::Facts, gather::gather};

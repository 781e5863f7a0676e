//! From what users wrote to the configuration in force.

mod model;

pub use model::*;

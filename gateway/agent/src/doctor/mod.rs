//! Examining a node, with or without an agent. `facts` reads it, and `checks` judges what was read.

mod checks;
mod facts;

pub use self::{
    checks::diagnose,
    facts::{Facts, gather},
};

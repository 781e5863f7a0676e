//! What the suites share beyond the lab. They import it whole.

mod configs;
mod connections;
pub mod load;
pub mod packet;
pub mod random_config;
mod rules;
mod scene;
pub mod snapshot;

pub use byway_tests::lab::{
    ExitKind::*, Family::*, PodNetwork::*, Transport::*, addresses::*, report::Flow, *,
};
pub use socket2::{Socket, Type};

pub use self::{configs::*, connections::*, rules::*, scene::*};

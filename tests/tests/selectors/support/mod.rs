//! What the cases share. They import it whole.

mod control_plane;
mod relay;
mod scene;

// The gateway suite's, which uses all of them.
#[allow(dead_code)]
#[path = "../../gateway/support/configs.rs"]
mod configs;
#[allow(dead_code)]
#[path = "../../gateway/support/connections.rs"]
mod connections;
#[allow(dead_code)]
#[path = "../../gateway/support/load.rs"]
pub mod load;
#[allow(dead_code)]
#[path = "../../gateway/support/packet.rs"]
pub mod packet;
#[allow(dead_code)]
#[path = "../../gateway/support/rules.rs"]
mod rules;

pub use byway_tests::lab::{ExitKind::*, Family::*, PodNetwork::*, Transport::*, addresses::*, *};
pub use serde_json::{Value, json};
pub use socket2::{Socket, Type};

pub use self::{configs::*, connections::*, control_plane::*, rules::*, scene::*};

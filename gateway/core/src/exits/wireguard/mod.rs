//! The decisions behind `wireguard:` exits: what a file says, which key is this node's, what to
//! change on the device, and whether the peer answers.

mod claims;
mod device;
mod key;
mod liveness;
mod pool;
mod quick;
mod values;

pub use self::{
    claims::{Demand, Demands, Holder, Holders},
    device::{Changes, Device, PeerChange, PeerState, default_mtu, is_device_name},
    key::{Key, KeyId},
    liveness::{Dialler, Liveness, SourcePort},
    pool::{Entry, Held, Pool, outdated},
    quick::{Endpoint, Flaw, Peer, Tunnel},
};

//! wg-quick files, pools of keys, and what follows from a device's state.

mod claims;
mod device;
mod quick;

use base64::{Engine, prelude::BASE64_STANDARD};
use byway_core::exits::wireguard::Tunnel;

/// Each `seed` gives another, also after clamping.
fn key(seed: u8) -> String {
    BASE64_STANDARD.encode([seed; 32])
}

fn file(seed: u8) -> String {
    format!(
        "[Interface]\nPrivateKey = {}\nAddress = 10.0.0.2/24\n\
         [Peer]\nPublicKey = {}\nAllowedIPs = 0.0.0.0/0\nEndpoint = 192.0.2.1:51820\n",
        key(seed),
        key(200)
    )
}

fn tunnel(text: &str) -> Tunnel {
    Tunnel::parse(text.as_bytes()).unwrap()
}

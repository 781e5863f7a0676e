//! What a device holds, and the least change that makes it a file's tunnel.

use std::{collections::BTreeSet, net::SocketAddr};

use ipnet::IpNet;

use super::{Key, Peer, Tunnel};
use crate::endpoints::network::Network;

/// An exit that is down gets no traffic, so only keepalives make the kernel try its peer again.
const LONGEST_KEEPALIVE: u16 = 25;
/// Of IPv6, UDP and WireGuard.
const HEADERS: u32 = 80;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Device {
    pub private_key: Option<Key>,
    pub listen_port: u16,
    pub fwmark: u32,
    pub peers: Vec<PeerState>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PeerState {
    pub public_key: Key,
    pub preshared_key: Option<Key>,
    pub allowed_ips: BTreeSet<IpNet>,
    pub endpoint: Option<SocketAddr>,
    pub keepalive: u16,
    /// In Unix seconds.
    pub last_handshake_at: Option<i64>,
    /// In bytes, with handshakes and keepalives.
    pub received: u64,
    pub sent: u64,
}

impl PeerState {
    /// MikroTik's files have a peer for `0.0.0.0/32`, which only keeps a way through NAT open and never answers.
    pub fn is_dummy(&self) -> bool {
        let leads_nowhere =
            |it: &IpNet| it.addr().is_unspecified() && it.prefix_len() == it.max_prefix_len();
        !self.allowed_ips.is_empty() && self.allowed_ips.iter().all(leads_nowhere)
    }
}

/// `None` leaves a setting alone.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Changes {
    pub private_key: Option<Key>,
    pub listen_port: Option<u16>,
    pub fwmark: Option<u32>,
    pub removed: Vec<Key>,
    pub peers: Vec<PeerChange>,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct PeerChange {
    pub public_key: Key,
    /// Zeros remove it.
    pub preshared_key: Option<Key>,
    pub allowed_ips: Option<BTreeSet<IpNet>>,
    pub endpoint: Option<SocketAddr>,
    /// Setting it also sends one at once, which starts a handshake if there is no session.
    pub keepalive: Option<u16>,
}

fn unless_same<T: Clone + PartialEq>(old: &T, new: &T) -> Option<T> {
    (old != new).then(|| new.clone())
}

impl Device {
    pub fn peer(&self, public_key: &Key) -> Option<&PeerState> {
        self.peers.iter().find(|it| it.public_key == *public_key)
    }

    /// `move_to` says where a peer is to be dialled, if not where it is now.
    pub fn changes_for(
        &self,
        tunnel: &Tunnel,
        mut move_to: impl FnMut(&Peer, Option<SocketAddr>) -> Option<SocketAddr>,
    ) -> Changes {
        let has_new_key = self.private_key.as_ref() != Some(&tunnel.private_key);
        let change_of = |peer: &Peer| {
            let old = self.peer(&peer.public_key).cloned().unwrap_or_default();
            let endpoint = move_to(peer, old.endpoint);
            let keepalive = match peer.keepalive {
                // A handshake with nowhere to go would hold up the next for five seconds.
                _ if endpoint.or(old.endpoint).is_none() => 0,
                0 => LONGEST_KEEPALIVE,
                seconds => seconds.min(LONGEST_KEEPALIVE),
            };
            let preshared_key = unless_same(&old.preshared_key, &peer.preshared_key);
            let change = PeerChange {
                public_key: Key::default(),
                preshared_key: preshared_key.map(Option::unwrap_or_default),
                allowed_ips: unless_same(&old.allowed_ips, &peer.allowed_ips),
                endpoint,
                keepalive: (has_new_key || endpoint.is_some() || keepalive != old.keepalive)
                    .then_some(keepalive),
            };
            (change != PeerChange::default()).then(|| PeerChange {
                public_key: peer.public_key.clone(),
                ..change
            })
        };
        let is_unwanted = |key: &&Key| tunnel.peers.iter().all(|it| it.public_key != **key);
        let present = self.peers.iter().map(|peer| &peer.public_key);
        Changes {
            private_key: has_new_key.then(|| tunnel.private_key.clone()),
            listen_port: unless_same(&self.listen_port, &tunnel.listen_port).filter(|it| *it != 0),
            fwmark: unless_same(&self.fwmark, &tunnel.fwmark),
            removed: present.filter(is_unwanted).cloned().collect(),
            peers: tunnel.peers.iter().filter_map(change_of).collect(),
        }
    }
}

/// Whether it has the form of a `wireguard:` exit's `interface`.
pub fn is_device_name(name: &str) -> bool {
    let is_hash = |hash: &str| hash.len() == 8 && hash.bytes().all(|it| it.is_ascii_hexdigit());
    name.strip_prefix("bywg").is_some_and(is_hash)
}

/// What fits the node's default routes, and the internet behind them.
pub fn default_mtu(network: &Network) -> u32 {
    let defaults = network.default_routes();
    let links = defaults.filter_map(|route| network.links.get(&route.ifindex));
    let narrowest = links.map(|link| link.mtu).fold(1500, u32::min);
    narrowest.saturating_sub(HEADERS).max(1280)
}

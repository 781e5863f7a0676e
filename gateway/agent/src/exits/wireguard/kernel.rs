//! A device's keys and peers, by generic netlink. This is the only module that uses nl-wireguard.

use anyhow::{Context, Result, anyhow};
use byway_core::exits::wireguard::{Changes, Device, Key, PeerChange, PeerState};
use ipnet::IpNet;
use nl_wireguard::{
    WireguardError, WireguardHandle, WireguardIpAddress, WireguardParsed,
    WireguardParsedPeerFlags::ReplaceAllowedIps, WireguardPeerParsed,
};

pub struct Kernel(WireguardHandle);

impl Kernel {
    pub fn connect() -> Result<Self> {
        let (connection, handle, _) =
            nl_wireguard::new_connection().context("cannot open a netlink socket")?;
        tokio::spawn(connection);
        Ok(Self(handle))
    }

    pub async fn read(&self, interface: &str) -> Result<Device> {
        let found = self.0.clone().get_by_name(interface).await;
        let found = found.map_err(|error| failure("read", interface, error))?;
        Ok(Device {
            private_key: key_of(found.private_key),
            listen_port: found.listen_port.unwrap_or_default(),
            fwmark: found.fwmark.unwrap_or_default(),
            peers: found.peers.into_iter().flatten().map(state_of).collect(),
        })
    }

    pub async fn change(&self, interface: &str, changes: Changes) -> Result<()> {
        let removed = changes.removed.iter();
        let removed = removed.map(|key| WireguardPeerParsed::remove(&key.expose_base64()));
        let mut request = WireguardParsed::default();
        request.iface_name = Some(interface.to_owned());
        request.private_key = changes.private_key.as_ref().map(Key::expose_base64);
        request.listen_port = changes.listen_port;
        request.fwmark = changes.fwmark;
        request.peers = Some(
            removed
                .chain(changes.peers.iter().flat_map(steps_of))
                .collect(),
        );
        let changed = self.0.clone().set(request).await;
        changed.map_err(|error| failure("configure", interface, error))
    }
}

/// Without the request, which the library would print.
fn failure(verb: &str, interface: &str, error: WireguardError) -> anyhow::Error {
    anyhow!("cannot {verb} {interface}: {}", error.msg)
}

fn key_of(text: Option<String>) -> Option<Key> {
    Key::from_base64(&text?)
}

fn state_of(peer: WireguardPeerParsed) -> PeerState {
    let allowed = peer.allowed_ips.into_iter().flatten();
    let allowed = allowed.flat_map(|it| IpNet::new(it.ip_addr, it.prefix_length));
    PeerState {
        public_key: key_of(peer.public_key).unwrap_or_default(),
        preshared_key: key_of(peer.preshared_key),
        allowed_ips: allowed.collect(),
        endpoint: peer.endpoint,
        keepalive: peer.persistent_keepalive.unwrap_or_default(),
        last_handshake_at: (peer.last_handshake).and_then(|at| at.as_secs().try_into().ok()),
        received: peer.rx_bytes.unwrap_or_default(),
        sent: peer.tx_bytes.unwrap_or_default(),
    }
}

/// The kernel sends a keepalive at once only when they are turned on, so they are turned off first.
fn steps_of(change: &PeerChange) -> [WireguardPeerParsed; 2] {
    let mut first = WireguardPeerParsed::default();
    first.public_key = Some(change.public_key.expose_base64());
    let mut second = first.clone();
    first.preshared_key = change.preshared_key.as_ref().map(Key::expose_base64);
    first.endpoint = change.endpoint;
    if let Some(prefixes) = &change.allowed_ips {
        let allowed = prefixes.iter().map(|prefix| WireguardIpAddress {
            ip_addr: prefix.addr(),
            prefix_length: prefix.prefix_len(),
            flags: None,
        });
        first.allowed_ips = Some(allowed.collect());
        first.flags = Some(vec![ReplaceAllowedIps]);
    }
    first.persistent_keepalive = change.keepalive.map(|_| 0);
    second.persistent_keepalive = change.keepalive;
    [first, second]
}

use std::{net::SocketAddr, time::Duration};

use byway_core::exits::wireguard::{
    Changes, Device, Dialler, Key, Liveness, PeerState, SourcePort, Tunnel,
};

use crate::{file, key, tunnel};

const NOW: i64 = 1_000_000;

fn at(host: u8) -> SocketAddr {
    ([192, 0, 2, host], 51820).into()
}

fn running(tunnel: &Tunnel) -> Device {
    let peer = PeerState {
        public_key: tunnel.peers[0].public_key.clone(),
        preshared_key: tunnel.peers[0].preshared_key.clone(),
        allowed_ips: tunnel.peers[0].allowed_ips.clone(),
        endpoint: Some(at(1)),
        keepalive: 25,
        last_handshake_at: Some(NOW),
        ..PeerState::default()
    };
    Device {
        private_key: Some(tunnel.private_key.clone()),
        listen_port: 40_000,
        fwmark: 0,
        peers: vec![peer],
    }
}

#[test]
fn a_device_is_changed_only_where_it_differs() {
    let old = file(1) + &format!("PresharedKey = {}", key(5));
    let device = running(&tunnel(&old));
    let changes = |text: &str| device.changes_for(&tunnel(text), |_, _| None);
    assert_eq!(changes(&old), Changes::default());

    let rekeyed = changes(&file(2));
    assert_eq!(rekeyed.private_key, Some(tunnel(&file(2)).private_key));
    let peer = &rekeyed.peers[0];
    assert_eq!((peer.keepalive, &peer.allowed_ips), (Some(25), &None));
    assert_eq!(peer.preshared_key, Some(Key::default()));

    let replaced = changes(&old.replace(&key(200), &key(201)));
    assert_eq!(replaced.removed, [device.peers[0].public_key.clone()]);
    assert_eq!(
        replaced.peers[0].keepalive, None,
        "it has nowhere to go yet"
    );
}

/// The first second at which the peer counts as silent. `step` moves its counters.
fn falls_silent(keepalive: u16, step: impl Fn(u64, &mut PeerState)) -> Option<u64> {
    let mut peer = running(&tunnel(&file(1))).peers.remove(0);
    peer.keepalive = keepalive;
    let mut liveness = Liveness::new(&peer, false, NOW, Duration::ZERO);
    (1..1000).find(|second| {
        step(*second, &mut peer);
        liveness.observe(&peer, Duration::from_secs(*second));
        liveness.is_silent()
    })
}

#[test]
fn an_idle_peer_is_alive_and_one_that_leaves_packets_unanswered_is_not() {
    let every =
        |period: u64, second: u64, bytes: u64| bytes * u64::from(second.is_multiple_of(period));
    for keepalive in [1, 25] {
        let idle = |second, peer: &mut PeerState| {
            peer.sent += every(keepalive.into(), second, 32) + every(205, second, 148);
            peer.received += every(205, second, 92);
        };
        assert_eq!(falls_silent(keepalive, idle), None);
    }
    let one_way = |second, peer: &mut PeerState| {
        peer.sent += 1000;
        peer.received += every(10, second, 32);
    };
    assert_eq!(falls_silent(25, one_way), None);
    let one_syn = |second, peer: &mut PeerState| peer.sent += 96 * u64::from(second == 7);
    assert_eq!(falls_silent(25, one_syn), Some(32));
    assert_eq!(
        falls_silent(25, |_, _| ()),
        Some(230),
        "the node cannot even send"
    );
}

#[test]
fn a_new_agent_goes_by_the_handshake_and_by_what_the_last_one_found() {
    let mut peer = running(&tunnel(&file(1))).peers.remove(0);
    let adopt = |peer: &PeerState, was_silent, age| {
        Liveness::new(peer, was_silent, NOW + age, Duration::ZERO)
    };
    assert!(!adopt(&peer, false, 170).is_silent());
    assert!(adopt(&peer, false, 300).is_silent());
    let mut liveness = adopt(&peer, true, 40);
    assert!(liveness.is_silent());
    peer.received += 92;
    liveness.observe(&peer, Duration::from_secs(1));
    assert!(!liveness.is_silent());
    peer.last_handshake_at = None;
    assert!(adopt(&peer, false, 0).is_silent());
}

#[test]
fn a_peer_follows_its_name_and_tries_each_address_while_silent() {
    let mut dialler = Dialler::default();
    let mut move_to = |hosts: &[u8], current: Option<u8>, is_silent, second| {
        let addresses = hosts.iter().copied().map(at).collect();
        dialler.move_to(
            addresses,
            current.map(at),
            is_silent,
            Duration::from_secs(second),
        )
    };
    assert_eq!(move_to(&[], Some(2), true, 100), None, "no answer yet");
    assert_eq!(move_to(&[1, 2], Some(2), false, 100), None, "adopted");
    assert_eq!(move_to(&[2, 1], Some(9), false, 101), None, "it roamed");
    assert_eq!(move_to(&[3, 4], Some(2), false, 102), Some(at(3)));
    assert_eq!(move_to(&[3, 4], Some(3), true, 105), None);
    assert_eq!(move_to(&[3, 4], Some(3), true, 115), Some(at(4)));
    assert_eq!(move_to(&[3, 4], Some(4), true, 130), Some(at(3)));
    assert_eq!(
        move_to(&[3, 4], None, true, 131),
        Some(at(3)),
        "a new device"
    );
}

#[test]
fn the_source_port_changes_only_while_all_is_silent_and_each_has_its_turn() {
    let mut port = SourcePort::default();
    let steps = [
        (true, 0),
        (true, 20),
        (false, 100),
        (true, 101),
        (true, 120),
        (true, 130),
    ];
    let changes =
        steps.map(|(is_silent, at)| port.needs_changing(is_silent, Duration::from_secs(at)));
    assert_eq!(changes, [false, false, false, true, false, true]);
}

//! What is remembered of a device's peers from one look to the next.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use byway_config::problem::Problem;
use byway_core::{
    codes::{self, warning},
    exits::{
        CheckResult,
        wireguard::{Device, Dialler, Key, Liveness, Peer, PeerState, SourcePort},
    },
};
use byway_io::clock;

const CHECK: &str = "check that the server runs, that UDP reaches it, and that it knows this key";
/// How long dropped packets are warned of.
const MEMORY: Duration = Duration::from_secs(300);

#[derive(Default)]
pub struct Peers {
    liveness: BTreeMap<Key, Liveness>,
    diallers: BTreeMap<Key, Dialler>,
    source_port: SourcePort,
    /// The last handshake of a device that the last agent had found down.
    down_since: Option<i64>,
    unsendable: Option<u64>,
    last_unsendable_at: Option<Duration>,
}

impl Peers {
    pub fn resume(earlier: &CheckResult) -> Self {
        Self {
            down_since: (earlier.facts.last_handshake_at).filter(|_| earlier.trouble.is_some()),
            ..Self::default()
        }
    }

    pub fn observe(&mut self, device: &Device, unsendable: u64) {
        let now = clock::now();
        let unix_now = clock::unix_seconds().try_into().unwrap_or_default();
        self.liveness.retain(|key, _| device.peer(key).is_some());
        self.diallers.retain(|key, _| device.peer(key).is_some());
        for peer in &device.peers {
            let was_silent = peer.last_handshake_at <= self.down_since;
            (self.liveness.entry(peer.public_key.clone()))
                .or_insert_with(|| Liveness::new(peer, was_silent, unix_now, now))
                .observe(peer, now);
        }
        // The kernel counts packets for a peer with no endpoint in the same place.
        let can_dial =
            !device.peers.is_empty() && device.peers.iter().all(|it| it.endpoint.is_some());
        if self.unsendable.is_some_and(|before| unsendable > before) {
            self.last_unsendable_at = Some(now);
        }
        self.unsendable = can_dial.then_some(unsendable);
    }

    pub fn move_to(
        &mut self,
        peer: &Peer,
        addresses: Vec<SocketAddr>,
        current: Option<SocketAddr>,
    ) -> Option<SocketAddr> {
        let is_silent = self.is_silent(&peer.public_key);
        let dialler = self.diallers.entry(peer.public_key.clone()).or_default();
        dialler.move_to(addresses, current, is_silent, clock::now())
    }

    pub fn needs_new_port(&mut self, device: &Device) -> bool {
        let are_all_silent = device.peers.iter().all(|it| self.is_silent(&it.public_key));
        self.source_port
            .needs_changing(are_all_silent, clock::now())
    }

    fn is_silent(&self, key: &Key) -> bool {
        self.liveness.get(key).is_none_or(Liveness::is_silent)
    }

    /// An exit is down when none of its peers answers.
    pub fn report(&self, device: &Device, result: &mut CheckResult) {
        let handshakes = device.peers.iter().map(|peer| peer.last_handshake_at);
        result.facts.last_handshake_at = handshakes.max().flatten();
        let peers = || device.peers.iter().filter(|it| !it.is_dummy());
        let silent = peers().filter(|it| self.is_silent(&it.public_key));
        let mut problems: Vec<_> = silent.map(problem_of).collect();
        if problems.len() == peers().count() {
            // The kernel leaves out a peer that has the device's own key.
            let no_peer = match device.private_key {
                Some(_) => warning(codes::WIREGUARD_FILE_INVALID, "its `PublicKey` is its own")
                    .with_fix("give the server's"),
                None => warning(codes::EXIT_NOT_READY, "its device is being set up"),
            };
            result.trouble = Some(problems.pop().unwrap_or(no_peer));
        }
        result.warnings.extend(problems);
        if (self.last_unsendable_at).is_some_and(|at| clock::now() < at + MEMORY) {
            let message =
                "WireGuard has lately dropped packets for addresses that no `AllowedIPs` covers";
            let fix = "add them there, or narrow the routes";
            (result.warnings).push(warning(codes::WIREGUARD_ALLOWED_IPS, message).with_fix(fix));
        }
    }
}

fn problem_of(peer: &PeerState) -> Problem {
    let Some(at) = peer.endpoint else {
        let message = "its peer's address is not known yet";
        return warning(codes::WIREGUARD_ENDPOINT_UNRESOLVED, message);
    };
    let message = match peer.last_handshake_at {
        None => format!("its peer at {at} has not answered a handshake yet"),
        Some(_) => format!("its peer at {at} has stopped answering"),
    };
    warning(codes::WIREGUARD_NO_HANDSHAKE, message).with_fix(CHECK)
}

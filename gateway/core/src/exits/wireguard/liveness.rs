//! Whether a peer answers, from the device's counters, and which of its addresses to dial.
//!
//! A peer answers a handshake at once, and data within 10 s. It never answers a keepalive, but
//! keepalives bring on a handshake at least every three minutes.

use std::{net::SocketAddr, time::Duration};

use super::PeerState;

/// Unanswered data brings on a handshake after 15 s and another after 20 s.
const UNANSWERED_LIMIT: Duration = Duration::from_secs(25);
/// A session's 180 s, the wait for the next keepalive, and the limit above.
const QUIET_LIMIT: Duration = Duration::from_secs(230);
const KEEPALIVE_BYTES: u64 = 32;

#[derive(Debug)]
pub struct Liveness {
    heard: (u64, Option<i64>),
    sent: u64,
    seen_at: Duration,
    quiet_for: Duration,
    unanswered_for: Option<Duration>,
}

impl Liveness {
    /// For a peer that may have been there before this agent.
    pub fn new(peer: &PeerState, was_silent: bool, unix_now: i64, now: Duration) -> Self {
        let age = peer.last_handshake_at.filter(|_| !was_silent).map(|at| {
            Duration::from_secs(unix_now.saturating_sub(at).try_into().unwrap_or_default())
        });
        Self {
            heard: heard_of(peer),
            sent: peer.sent,
            seen_at: now,
            quiet_for: age.unwrap_or(QUIET_LIMIT),
            unanswered_for: None,
        }
    }

    pub fn observe(&mut self, peer: &PeerState, now: Duration) {
        let elapsed = now.saturating_sub(self.seen_at);
        let keepalives = elapsed.as_secs().checked_div(peer.keepalive.into());
        let most_when_idle = (keepalives.unwrap_or(0) + 2) * KEEPALIVE_BYTES;
        if peer.last_handshake_at.is_none() {
            self.quiet_for = QUIET_LIMIT;
        } else if heard_of(peer) != self.heard {
            (self.quiet_for, self.unanswered_for) = (Duration::ZERO, None);
        } else {
            self.quiet_for += elapsed;
            let has_asked = peer.sent.saturating_sub(self.sent) > most_when_idle;
            self.unanswered_for = (self.unanswered_for.map(|so_far| so_far + elapsed))
                .or(has_asked.then_some(Duration::ZERO));
        }
        (self.heard, self.sent, self.seen_at) = (heard_of(peer), peer.sent, now);
    }

    pub fn is_silent(&self) -> bool {
        self.quiet_for >= QUIET_LIMIT || self.unanswered_for >= Some(UNANSWERED_LIMIT)
    }
}

fn heard_of(peer: &PeerState) -> (u64, Option<i64>) {
    (peer.received, peer.last_handshake_at)
}

/// Time for two handshakes.
const TURN: Duration = Duration::from_secs(11);

#[derive(Debug, Default)]
pub struct Dialler {
    known: Vec<SocketAddr>,
    moved_at: Duration,
}

impl Dialler {
    /// `None` stays at `current`. A peer that answers from another address is left there, until
    /// its `addresses` change or it falls silent.
    pub fn move_to(
        &mut self,
        mut addresses: Vec<SocketAddr>,
        current: Option<SocketAddr>,
        is_silent: bool,
        now: Duration,
    ) -> Option<SocketAddr> {
        // IPv4 comes first, since more nodes have it.
        addresses.sort();
        let is_news = std::mem::replace(&mut self.known, addresses) != self.known;
        let place = self.known.iter().position(|it| Some(*it) == current);
        let has_had_its_turn = is_silent && now >= self.moved_at + TURN;
        let next = match place {
            None if is_news || current.is_none() || has_had_its_turn => 0,
            Some(place) if has_had_its_turn => (place + 1) % self.known.len(),
            _ => return None,
        };
        let next = Some(*self.known.get(next)?).filter(|next| Some(*next) != current)?;
        self.moved_at = now;
        Some(next)
    }
}

/// Time for five handshakes, and for more than one of a peer's addresses.
const PORT_TURN: Duration = Duration::from_secs(27);

/// A router on the way may have come to drop the tunnel's source port, and only that.
#[derive(Debug, Default)]
pub struct SourcePort {
    chosen_at: Option<Duration>,
}

impl SourcePort {
    pub fn needs_changing(&mut self, are_all_silent: bool, now: Duration) -> bool {
        let chosen_at = self.chosen_at.get_or_insert(now);
        let has_had_its_turn = are_all_silent && now >= *chosen_at + PORT_TURN;
        if has_had_its_turn {
            *chosen_at = now;
        }
        has_had_its_turn
    }
}

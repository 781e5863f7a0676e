//! Which of its addresses a peer is dialled at.

use std::{net::SocketAddr, time::Duration};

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

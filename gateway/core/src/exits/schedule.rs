//! When to probe an exit, and when unanswered probes mean that it is down.

use std::time::Duration;

const INTERVAL: Duration = Duration::from_secs(1);
/// After a probe that is not answered yet, so that a few lost packets decide nothing.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// With [`INTERVAL`] before it, this stays under three seconds.
pub const PROBE_TIMEOUT: Duration = Duration::from_millis(1700);
/// A starved agent must have asked this often before it blames the exit.
const FEWEST_UNANSWERED: u32 = 4;

#[derive(Clone, Copy, Debug, Default)]
pub struct ProbeSchedule {
    last_asked: Option<Duration>,
    /// Since the last answer: when the first probe was sent, and how many were.
    unanswered: Option<(Duration, u32)>,
}

impl ProbeSchedule {
    pub fn next_probe(&self) -> Duration {
        let Some(last) = self.last_asked else {
            return Duration::ZERO;
        };
        let is_in_doubt = self.unanswered.is_some() && !self.is_dead(last);
        last + if is_in_doubt {
            RETRY_INTERVAL
        } else {
            INTERVAL
        }
    }

    pub fn asked(&mut self, now: Duration) {
        let (since, count) = self.unanswered.unwrap_or((now, 0));
        (self.last_asked, self.unanswered) = (Some(now), Some((since, count.saturating_add(1))));
    }

    pub fn answered(&mut self) {
        self.unanswered = None;
    }

    pub fn is_dead(&self, now: Duration) -> bool {
        self.unanswered.is_some_and(|(since, count)| {
            count >= FEWEST_UNANSWERED && now >= since + PROBE_TIMEOUT
        })
    }
}

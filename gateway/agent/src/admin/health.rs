//! The answers to the kubelet's probes.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use byway_api::text::plain;
use hyper::StatusCode;
use tokio::sync::watch::Sender;

/// The loop iterates every second. Loading the programs on a starved node is its longest step.
const LONGEST_ITERATION: Duration = Duration::from_secs(60);

/// Written by the agent's loop, and read by the server's thread.
#[derive(Clone)]
pub struct Health(Arc<Sender<Heartbeat>>);

struct Heartbeat {
    at: Instant,
    blockers: Vec<String>,
}

impl Default for Health {
    fn default() -> Self {
        Self(Arc::new(Sender::new(Heartbeat {
            at: Instant::now(),
            blockers: vec!["the agent is starting".to_owned()],
        })))
    }
}

impl Health {
    /// Notes that the loop has run an iteration, and what keeps the agent from being ready.
    pub fn beat(&self, blockers: &[String]) {
        self.0.send_replace(Heartbeat {
            at: Instant::now(),
            blockers: blockers.to_vec(),
        });
    }

    /// `path` is `/healthz` or `/readyz`.
    pub(super) fn answer(&self, path: &str, now: Instant) -> (StatusCode, String) {
        let last = self.0.borrow();
        let idle = now.saturating_duration_since(last.at);
        let failing = |text| (StatusCode::SERVICE_UNAVAILABLE, text);
        match path {
            _ if idle > LONGEST_ITERATION => failing(format!(
                "the agent's loop has not turned for {} s\n",
                idle.as_secs()
            )),
            "/readyz" if !last.blockers.is_empty() => {
                failing(last.blockers.iter().map(|it| plain(it) + "\n").collect())
            }
            _ => (StatusCode::OK, "ok\n".to_owned()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_that_is_stuck_is_neither_live_nor_ready() {
        let health = Health::default();
        health.beat(&[]);
        let now = Instant::now();
        for path in ["/healthz", "/readyz"] {
            assert_eq!(health.answer(path, now).0, 200);
            assert_eq!(health.answer(path, now + LONGEST_ITERATION * 2).0, 503);
        }
    }
}

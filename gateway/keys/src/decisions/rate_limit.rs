//! How often the controller tries again, and how often it says the same thing.
//!
//! Times here are from any clock that does not go back.

use std::{collections::BTreeMap, time::Duration};

const FIRST_WAIT: Duration = Duration::from_millis(500);
/// A server that asks for more is asked again after this long.
const LONGEST_ASKED: Duration = Duration::from_secs(600);
pub const REPEAT_AFTER: Duration = Duration::from_secs(600);

#[derive(Clone, Debug, Default)]
pub struct Retry {
    failures: u32,
    not_before: Duration,
}

impl Retry {
    pub fn is_due(&self, now: Duration) -> bool {
        now >= self.not_before
    }

    /// `asked` is the server's `Retry-After`.
    pub fn fail(&mut self, longest: Duration, asked: Option<Duration>, now: Duration) {
        let wait = (FIRST_WAIT * 2_u32.pow(self.failures.min(20))).min(longest);
        self.failures = self.failures.saturating_add(1);
        self.not_before = now + wait.max(asked.unwrap_or_default().min(LONGEST_ASKED));
    }
}

/// Lets each topic through once in [`REPEAT_AFTER`].
#[derive(Default)]
pub struct Throttle(BTreeMap<String, Reported>);

struct Reported {
    at: Duration,
    held_back: u32,
}

impl Throttle {
    /// If it is to be told, how often it has been held back since it last was.
    pub fn admit(&mut self, topic: String, now: Duration) -> Option<u32> {
        self.0
            .retain(|_, reported| now < reported.at + REPEAT_AFTER * 2);
        if let Some(reported) = self.0.get_mut(&topic)
            && now < reported.at + REPEAT_AFTER
        {
            reported.held_back = reported.held_back.saturating_add(1);
            return None;
        }
        let reported = Reported {
            at: now,
            held_back: 0,
        };
        Some(
            self.0
                .insert(topic, reported)
                .map_or(0, |last| last.held_back),
        )
    }
}

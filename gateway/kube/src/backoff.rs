//! Waiting between tries, so that the agents of a large cluster do not all come back at once.

use std::time::Duration;

use tokio::time::sleep;

use crate::client::Failure;

const FIRST: Duration = Duration::from_millis(250);
const LONGEST: Duration = Duration::from_secs(5);
/// A missing permission may be meant, and stay for good.
const LONGEST_WHILE_FORBIDDEN: Duration = Duration::from_secs(40);

#[derive(Default)]
pub struct Backoff {
    failures: u32,
    was_forbidden: bool,
}

impl Backoff {
    pub async fn wait_after(&mut self, failure: &Failure) {
        sleep(self.next(failure.is_forbidden())).await;
    }

    fn next(&mut self, is_forbidden: bool) -> Duration {
        // An API server that has just started may forbid for a moment what it will allow.
        if std::mem::replace(&mut self.was_forbidden, is_forbidden) != is_forbidden {
            self.failures = 0;
        }
        let longest = if is_forbidden {
            LONGEST_WHILE_FORBIDDEN
        } else {
            LONGEST
        };
        let limit = (FIRST * 2_u32.pow(self.failures.min(8))).min(longest);
        self.failures = self.failures.saturating_add(1);
        between(limit / 2, limit)
    }
}

pub fn between(shortest: Duration, longest: Duration) -> Duration {
    rand::random_range(shortest..=longest)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_grow_to_their_limit_and_start_over_when_the_cause_changes() {
        let mut backoff = Backoff::default();
        for (is_forbidden, longest) in [(false, LONGEST), (true, LONGEST_WHILE_FORBIDDEN)] {
            let waits: Vec<_> = (0..100).map(|_| backoff.next(is_forbidden)).collect();
            assert!(waits[0] <= FIRST);
            let late = &waits[10..];
            assert!(
                late.iter()
                    .all(|wait| (longest / 2..=longest).contains(wait))
            );
            assert!(late.iter().any(|wait| *wait != late[0]));
        }
    }
}

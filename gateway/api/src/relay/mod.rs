//! What the relay has to tell: counts and recent failures, for the state directory and the log.

mod failure;

use std::{
    collections::{BTreeMap, VecDeque},
    net::SocketAddr,
};

use serde::{Deserialize, Serialize};

pub use self::failure::{Cause, Failure};

const MOST_RECENT: usize = 256;
/// So that a flood of one cause does not hide the others.
const MOST_RECENT_ALIKE: usize = 32;
const SECONDS_BETWEEN_LINES: u64 = 60;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stats {
    pub open: u64,
    pub slots: u64,
    /// By exit. They outlast the agent.
    pub failures: BTreeMap<String, BTreeMap<Cause, Tally>>,
    /// Of all failures so far.
    pub count: u64,
    /// The oldest first.
    pub recent: VecDeque<Failed>,
    /// By reason.
    pub door_refusals: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Tally {
    pub count: u64,
    pub last: Failed,
    #[serde(skip)]
    logged_at: Option<u64>,
}

/// A connection, as its pod made it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub exit: String,
    pub route: String,
    pub source: SocketAddr,
    pub destination: SocketAddr,
    /// What the proxy is asked for.
    pub target: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failed {
    #[serde(flatten)]
    pub attempt: Attempt,
    #[serde(flatten)]
    pub failure: Failure,
    /// In Unix seconds.
    pub at: u64,
    /// Its place in [`Stats::count`], from one.
    #[serde(default)]
    pub number: u64,
}

impl Attempt {
    /// The name in `target`, unless that is an address.
    pub fn name(&self) -> Option<&str> {
        let (host, _port) = self.target.rsplit_once(':')?;
        self.target.parse::<SocketAddr>().is_err().then_some(host)
    }
}

impl Stats {
    /// Gives a line for the log, at most once a minute for each exit and cause.
    pub fn record(&mut self, attempt: Attempt, failure: Failure, at: u64) -> Option<String> {
        let mut line = None;
        self.count += 1;
        let failed = Failed {
            attempt,
            failure,
            at,
            number: self.count,
        };
        let (exit, cause) = (&failed.attempt.exit, failed.failure.cause);
        let tallies = self.failures.entry(exit.clone()).or_default();
        let tally = tallies.entry(cause).or_insert_with(|| Tally {
            count: 0,
            last: failed.clone(),
            logged_at: None,
        });
        (tally.count, tally.last) = (tally.count + 1, failed.clone());
        if (tally.logged_at).is_none_or(|at| at.abs_diff(failed.at) >= SECONDS_BETWEEN_LINES) {
            tally.logged_at = Some(failed.at);
            let Attempt { source, target, .. } = &failed.attempt;
            let (failure, count) = (&failed.failure, tally.count);
            line = Some(format!(
                "exit `{exit}`: {source} to {target}: {failure} ({count} so far)"
            ));
        }

        let is_alike = |it: &Failed| it.failure.cause == cause && it.attempt.exit == *exit;
        if self.recent.iter().filter(|it| is_alike(it)).count() >= MOST_RECENT_ALIKE {
            let oldest = self.recent.iter().position(is_alike);
            self.recent.remove(oldest.unwrap_or(0));
        } else if self.recent.len() >= MOST_RECENT {
            self.recent.pop_front();
        }
        self.recent.push_back(failed);
        line
    }
}

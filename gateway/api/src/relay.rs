//! What the relay has to tell: counts and recent failures, for the state directory and the log.

use std::{
    collections::{BTreeMap, VecDeque},
    fmt,
    net::SocketAddr,
};

use byway_config::problem::{Code, Place, Problem};
use derive_more::Display;
use serde::{Deserialize, Serialize};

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
    pub failures: BTreeMap<String, BTreeMap<Cause, FailureCount>>,
    /// Of all failures so far.
    pub count: u64,
    /// The oldest first.
    pub recent: VecDeque<Failed>,
    /// By reason.
    pub door_refusals: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct FailureCount {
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
        let by_cause = self.failures.entry(exit.clone()).or_default();
        let counted = by_cause.entry(cause).or_insert_with(|| FailureCount {
            count: 0,
            last: failed.clone(),
            logged_at: None,
        });
        (counted.count, counted.last) = (counted.count + 1, failed.clone());
        if (counted.logged_at).is_none_or(|at| at.abs_diff(failed.at) >= SECONDS_BETWEEN_LINES) {
            counted.logged_at = Some(failed.at);
            let Attempt { source, target, .. } = &failed.attempt;
            let (failure, count) = (&failed.failure, counted.count);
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

/// Few and fixed, since each is a label in the metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[display(rename_all = "snake_case")]
pub enum Cause {
    #[serde(rename = "proxy_407")]
    #[display("proxy_407")]
    Proxy407,
    #[serde(rename = "proxy_403")]
    #[display("proxy_403")]
    Proxy403,
    ProxyUnreachable,
    ProxyStalled,
    ProxyTls,
    ServerUnreachable,
    ServerReset,
    BadRequest,
    NoSlot,
    NoSecret,
    /// Also any cause that only a later version knows.
    #[serde(other)]
    ProxyError,
}

/// It is stored and shown, so it quotes nothing that the proxy sent: that could be our credentials.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[display("{message}")]
pub struct Failure {
    pub cause: Cause,
    /// It ends with the fix.
    pub message: String,
    #[serde(skip)]
    fix: Option<String>,
}

impl Failure {
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self {
            cause,
            message: message.into(),
            fix: None,
        }
    }

    pub fn with_fix(mut self, fix: Option<&str>) -> Self {
        self.message.extend(fix.map(|fix| format!("; {fix}")));
        self.fix = fix.map(str::to_owned);
        self
    }

    pub fn warning(self, code: Code) -> Problem {
        Problem::warning(code, Place::default(), self.message).ending_with_fix(self.fix)
    }

    /// The message without its details and advice.
    pub fn headline(&self) -> &str {
        let mut parts = self.message.split([':', ';']);
        parts.next().unwrap_or_default()
    }

    pub fn unreachable(why: impl fmt::Display) -> Self {
        let message = format!("the proxy is unreachable: {why}");
        Self::new(Cause::ProxyUnreachable, message)
    }

    pub fn stalled() -> Self {
        let message = "the proxy took the connection, and does not answer";
        Self::new(Cause::ProxyStalled, message)
    }

    pub fn silent_server() -> Self {
        let message = "the server does not answer the proxy, which itself is alive";
        Self::new(Cause::ServerUnreachable, message)
    }
}

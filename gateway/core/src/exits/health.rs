//! What is known of each exit beyond its link, and when one that was down is trusted again.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use byway_config::{Exit, problem::Problem};
use serde::{Deserialize, Serialize};

use super::gateway;
use crate::codes::{self, warning};

const FIRST_HOLD_DOWN: Duration = Duration::from_secs(5);
const LONGEST_HOLD_DOWN: Duration = Duration::from_secs(60);
/// An exit that fails again within this time of being trusted waits twice as long.
const FLAP_WINDOW: Duration = Duration::from_secs(60);
/// For this long, the connections of an exit that is down are kept if they have nowhere else to go.
const LONGEST_OUTAGE: Duration = Duration::from_secs(65);
/// How long a new agent goes by the last one's results.
const INHERITED_FOR: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HealthCheck {
    WireGuard,
    Tailscale,
    Proxy,
    Gateway,
    Probe,
    /// Whether the network carries a floating address.
    Address,
}

/// The result of one health check of one exit. It is stored and shown, so it holds no secret.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "StoredResult", into = "StoredResult")]
pub struct CheckResult {
    /// Why the exit cannot be used. It completes "exit `name` is down: ".
    pub trouble: Option<Problem>,
    /// Each completes "exit `name`: ".
    pub warnings: Vec<Problem>,
    /// The names that the tunnel itself dials, which a bare `*` must leave alone.
    pub hosts: Vec<String>,
    pub facts: Facts,
}

/// Earlier releases write only the texts, and need them after a rollback.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct StoredResult {
    trouble: Option<String>,
    warnings: Vec<String>,
    problems: Vec<Problem>,
    hosts: Vec<String>,
    facts: Facts,
}

impl From<CheckResult> for StoredResult {
    fn from(result: CheckResult) -> Self {
        Self {
            trouble: result.trouble.as_ref().map(Problem::text),
            warnings: result.warnings.iter().map(Problem::text).collect(),
            problems: result.trouble.into_iter().chain(result.warnings).collect(),
            hosts: result.hosts,
            facts: result.facts,
        }
    }
}

impl From<StoredResult> for CheckResult {
    fn from(stored: StoredResult) -> Self {
        let typed = |text| problem_of(text, &stored.problems);
        Self {
            trouble: stored.trouble.as_ref().map(typed),
            warnings: stored.warnings.iter().map(typed).collect(),
            hosts: stored.hosts,
            facts: stored.facts,
        }
    }
}

fn problem_of(text: &String, typed: &[Problem]) -> Problem {
    let found = typed.iter().find(|it| it.text() == *text).cloned();
    found.unwrap_or_else(|| warning(codes::EXIT_UNHEALTHY, text))
}

/// For `byway exits` and the metrics. Times are Unix seconds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    /// Tailscale's own state, such as `Running` or `NeedsLogin`.
    pub login: Option<String>,
    pub key_expires_at: Option<i64>,
    pub last_handshake_at: Option<i64>,
    /// The name of the wg-quick file in use.
    pub key_file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gateway: Option<gateway::Facts>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub split_dns: super::tailscale::split_dns::Domains,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Health {
    exits: BTreeMap<String, Record>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
struct Record {
    definition: Exit,
    #[serde(rename = "testimonies")]
    results: BTreeMap<HealthCheck, CheckResult>,
    /// Those of the last agent, with the time at which each lapses.
    #[serde(skip)]
    inherited: BTreeMap<HealthCheck, Duration>,
    #[serde(rename = "standing")]
    state: State,
    why_down: Option<String>,
    /// The same, with its code and its fix.
    problem: Option<Problem>,
    #[serde(rename = "probation")]
    hold_down: Duration,
    /// By IP family. A tunnel gets its addresses one at a time.
    #[serde(skip)]
    outages: [Outage; 2],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Outage {
    #[default]
    None,
    ShortUntil(Duration),
    Long,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum State {
    #[default]
    NeverUp,
    Down,
    /// Until this time.
    #[serde(rename = "on_probation")]
    HeldDown(Duration),
    /// Since this time, or from the start.
    Trusted(Option<Duration>),
}

impl Health {
    /// For what the last agent stored. The clock starts anew at a boot.
    pub fn resume(mut self, now: Duration) -> Self {
        for record in self.exits.values_mut() {
            let checks = record.results.keys();
            record.inherited = checks.map(|it| (*it, now + INHERITED_FOR)).collect();
            match &mut record.state {
                State::HeldDown(until) => *until = (now + record.hold_down).min(*until),
                State::Trusted(since) => *since = since.filter(|at| *at <= now),
                State::NeverUp | State::Down => {}
            }
        }
        self
    }

    /// Forgets all about exits that are gone, or now lead elsewhere.
    pub fn follow(&mut self, exits: &BTreeMap<String, Exit>) {
        self.exits.retain(|name, record| {
            (exits.get(name)).is_some_and(|exit| exit.is_same_way(&record.definition))
        });
        for (name, exit) in exits {
            self.exits.entry(name.clone()).or_default().definition = exit.clone();
        }
    }

    /// Returns whether more changed than what is only shown. A result for an earlier definition is ignored.
    pub fn hear(
        &mut self,
        name: &str,
        about: &Exit,
        check: HealthCheck,
        result: CheckResult,
    ) -> bool {
        let record = self.exits.get_mut(name);
        let Some(record) = record.filter(|record| record.definition.is_same_way(about)) else {
            return false;
        };
        record.inherited.remove(&check);
        let before = record.results.insert(check, result.clone());
        let mut before = before.unwrap_or_default();
        before.facts = Facts {
            gateway: before.facts.gateway,
            // Names fall back on another resolver only once tailscaled is running.
            login: before.facts.login,
            split_dns: before.facts.split_dns,
            ..result.facts.clone()
        };
        result != before
    }

    /// Notes whether the exit is usable, and returns whether it is held down: used only
    /// by routes that have no trusted exit.
    pub(super) fn judge(&mut self, name: &str, trouble: Option<&Problem>, now: Duration) -> bool {
        let record = self.exits.entry(name.to_owned()).or_default();
        (record.why_down, record.problem) = (trouble.map(Problem::text), trouble.cloned());
        record.state = match (record.state, trouble.is_none()) {
            (State::NeverUp, true) => State::Trusted(None),
            (State::Down, true) => State::HeldDown(now + record.hold_down),
            (State::HeldDown(_), false) => State::Down,
            (State::Trusted(since), false) => {
                record.hold_down = match since {
                    Some(at) if now < at + FLAP_WINDOW => {
                        LONGEST_HOLD_DOWN.min(record.hold_down * 2)
                    }
                    _ => FIRST_HOLD_DOWN,
                };
                State::Down
            }
            (state, _) => state,
        };
        matches!(record.state, State::HeldDown(_))
    }

    /// Notes whether the exit forwards that family, and returns whether it has only just ceased to.
    pub(super) fn is_awaited(
        &mut self,
        name: &str,
        family: u8,
        is_up: bool,
        now: Duration,
    ) -> bool {
        let record = self.exits.entry(name.to_owned()).or_default();
        let outage = &mut record.outages[usize::from(family)];
        *outage = match *outage {
            _ if is_up => Outage::None,
            _ if record.state == State::NeverUp => Outage::Long,
            Outage::None => Outage::ShortUntil(now + LONGEST_OUTAGE),
            going_on => going_on,
        };
        matches!(outage, Outage::ShortUntil(_))
    }

    /// Ends hold-downs and the wait for exits, and drops the last agent's results that no health check
    /// has renewed. Returns whether there were any.
    pub fn lapse(&mut self, now: Duration) -> bool {
        let mut has_changed = false;
        for record in self.exits.values_mut() {
            if matches!(record.state, State::HeldDown(until) if until <= now) {
                (record.state, has_changed) = (State::Trusted(Some(now)), true);
            }
            for outage in &mut record.outages {
                if matches!(*outage, Outage::ShortUntil(until) if until <= now) {
                    (*outage, has_changed) = (Outage::Long, true);
                }
            }
            for (check, _) in record.inherited.extract_if(.., |_, until| *until <= now) {
                has_changed |= record.results.remove(&check).is_some();
            }
        }
        has_changed
    }

    /// The names that exits themselves dial.
    pub fn hosts(&self) -> BTreeSet<String> {
        let results = self.exits.values().flat_map(|it| it.results.values());
        let proxies = self.exits.values().filter_map(|it| it.definition.proxy());
        let proxies = proxies.filter_map(|proxy| proxy.server.name().map(str::to_owned));
        results
            .flat_map(|it| it.hosts.clone())
            .chain(proxies)
            .collect()
    }

    /// The tunnel's own result comes before a probe's.
    pub fn results(&self, name: &str) -> impl Iterator<Item = &CheckResult> {
        let record = self.exits.get(name).into_iter();
        record.flat_map(|record| record.results.values())
    }

    /// A tunnel knows best why its device is unfit, and an unfit device fails any probe.
    pub(super) fn combine<T>(&self, name: &str, device: Result<T, Problem>) -> Result<T, Problem> {
        let mut results = self.exits.get(name).into_iter().flat_map(|it| &it.results);
        match results.find_map(|(check, it)| Some((check, it.trouble.clone()?))) {
            Some((HealthCheck::Probe, trouble)) => device.and(Err(trouble)),
            Some((_, trouble)) => Err(trouble),
            None => device,
        }
    }

    /// As last judged, whether by its device or by a health check.
    pub fn why_down(&self, name: &str) -> Option<Problem> {
        let record = self.exits.get(name)?;
        let text = record.why_down.as_ref()?;
        Some(problem_of(text, record.problem.as_slice()))
    }

    /// By exit.
    pub fn gateways(&self) -> impl Iterator<Item = (&String, &gateway::Facts)> {
        self.exits.iter().filter_map(|(name, record)| {
            Some((
                name,
                record
                    .results
                    .get(&HealthCheck::Gateway)?
                    .facts
                    .gateway
                    .as_ref()?,
            ))
        })
    }

    pub fn facts(&self, name: &str) -> Facts {
        let mut all = self.results(name).map(|it| &it.facts);
        let known = all.find(|facts| **facts != Facts::default());
        known.cloned().unwrap_or_default()
    }
}

pub struct CheckReport {
    pub exit: String,
    /// The definition that the health check went by.
    pub about: Exit,
    pub check: HealthCheck,
    pub result: CheckResult,
}

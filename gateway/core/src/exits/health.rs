//! What is known of each exit beyond its link, and when one that was down is trusted again.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use byway_config::{Exit, Server};
use serde::{Deserialize, Serialize};

const FIRST_HOLD_DOWN: Duration = Duration::from_secs(5);
const LONGEST_HOLD_DOWN: Duration = Duration::from_secs(60);
/// An exit that fails again within this time of being trusted waits twice as long.
const RELAPSE: Duration = Duration::from_secs(60);
/// How long a new agent goes by what the last one was told.
const HEARSAY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HealthCheck {
    WireGuard,
    Tailscale,
    Proxy,
    Probe,
}

/// All that one health check has to say of one exit. It is stored and shown, so it holds no secret.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CheckResult {
    /// Why the exit cannot be used, and the fix. It completes "exit `name` is down: ".
    pub trouble: Option<String>,
    /// Each completes "exit `name`: ".
    pub warnings: Vec<String>,
    /// The names that the tunnel itself dials, which a bare `*` must leave alone.
    pub hosts: Vec<String>,
    pub facts: Facts,
}

/// For `byway exits` and the metrics. Times are Unix seconds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    /// Tailscale's own word, such as `Running` or `NeedsLogin`.
    pub login: Option<String>,
    pub key_expires_at: Option<i64>,
    pub last_handshake_at: Option<i64>,
    /// The name of the wg-quick file in use.
    pub key_file: Option<String>,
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
    hearsay: BTreeMap<HealthCheck, Duration>,
    standing: Standing,
    why_down: Option<String>,
    #[serde(rename = "probation")]
    hold_down: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Standing {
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
            record.hearsay = checks.map(|it| (*it, now + HEARSAY)).collect();
            match &mut record.standing {
                Standing::HeldDown(until) => *until = (now + record.hold_down).min(*until),
                Standing::Trusted(since) => *since = since.filter(|at| *at <= now),
                Standing::NeverUp | Standing::Down => {}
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

    /// Returns whether more than facts changed. What is said of an earlier definition is ignored.
    pub fn hear(
        &mut self,
        name: &str,
        about: &Exit,
        check: HealthCheck,
        said: CheckResult,
    ) -> bool {
        let record = self.exits.get_mut(name);
        let Some(record) = record.filter(|record| record.definition.is_same_way(about)) else {
            return false;
        };
        record.hearsay.remove(&check);
        let before = record.results.insert(check, said.clone());
        let facts = said.facts.clone();
        said != CheckResult {
            facts,
            ..before.unwrap_or_default()
        }
    }

    /// Notes whether the exit can carry traffic, and returns whether it is held down: used only
    /// by routes that have no trusted exit.
    pub(super) fn judge(&mut self, name: &str, trouble: Option<&String>, now: Duration) -> bool {
        let record = self.exits.entry(name.to_owned()).or_default();
        record.why_down = trouble.cloned();
        record.standing = match (record.standing, trouble.is_none()) {
            (Standing::NeverUp, true) => Standing::Trusted(None),
            (Standing::Down, true) => Standing::HeldDown(now + record.hold_down),
            (Standing::HeldDown(_), false) => Standing::Down,
            (Standing::Trusted(since), false) => {
                record.hold_down = match since {
                    Some(at) if now < at + RELAPSE => LONGEST_HOLD_DOWN.min(record.hold_down * 2),
                    _ => FIRST_HOLD_DOWN,
                };
                Standing::Down
            }
            (standing, _) => standing,
        };
        matches!(record.standing, Standing::HeldDown(_))
    }

    /// Ends hold-downs, and drops the last agent's results that no health check has renewed. Returns
    /// whether there were any of either.
    pub fn lapse(&mut self, now: Duration) -> bool {
        let mut has_changed = false;
        for record in self.exits.values_mut() {
            if matches!(record.standing, Standing::HeldDown(until) if until <= now) {
                (record.standing, has_changed) = (Standing::Trusted(Some(now)), true);
            }
            for (check, _) in record.hearsay.extract_if(.., |_, until| *until <= now) {
                has_changed |= record.results.remove(&check).is_some();
            }
        }
        has_changed
    }

    /// The names that exits themselves dial.
    pub fn hosts(&self) -> BTreeSet<String> {
        let results = self.exits.values().flat_map(|it| it.results.values());
        let proxies = self
            .exits
            .values()
            .filter_map(|it| match &it.definition.proxy()?.server {
                Server::Name(name) => Some(name),
                Server::Address(_) => None,
            });
        results
            .flat_map(|it| &it.hosts)
            .chain(proxies)
            .cloned()
            .collect()
    }

    /// The tunnel's own word comes before a probe's.
    pub fn results(&self, name: &str) -> impl Iterator<Item = &CheckResult> {
        let record = self.exits.get(name).into_iter();
        record.flat_map(|record| record.results.values())
    }

    pub(super) fn trouble(&self, name: &str) -> Option<&str> {
        self.results(name).find_map(|it| it.trouble.as_deref())
    }

    pub(super) fn tunnel_trouble(&self, name: &str) -> Option<&str> {
        let mut tunnels = self.exits.get(name)?.results.range(..HealthCheck::Probe);
        tunnels.find_map(|(_, it)| it.trouble.as_deref())
    }

    /// As last judged, whether by its device or by a health check.
    pub fn why_down(&self, name: &str) -> Option<&str> {
        self.exits.get(name)?.why_down.as_deref()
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

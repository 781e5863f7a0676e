//! What is known of each exit beyond its link, and when one that was down is trusted again.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::config::{Exit, Server};

const FIRST_PROBATION: Duration = Duration::from_secs(5);
const LONGEST_PROBATION: Duration = Duration::from_secs(60);
/// An exit that fails again within this time of being trusted waits twice as long.
const RELAPSE: Duration = Duration::from_secs(60);
/// How long a new agent goes by what the last one was told.
const HEARSAY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Witness {
    WireGuard,
    Tailscale,
    Proxy,
    Probe,
}

/// All that one witness has to say of one exit. It is stored and shown, so it holds no secret.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Testimony {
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
    testimonies: BTreeMap<Witness, Testimony>,
    /// Those of the last agent, with the time at which each lapses.
    #[serde(skip)]
    hearsay: BTreeMap<Witness, Duration>,
    standing: Standing,
    why_down: Option<String>,
    probation: Duration,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Standing {
    #[default]
    NeverUp,
    Down,
    /// Until this time.
    OnProbation(Duration),
    /// Since this time, or from the start.
    Trusted(Option<Duration>),
}

impl Health {
    /// For what the last agent stored. The clock starts anew at a boot.
    pub fn resume(mut self, now: Duration) -> Self {
        for record in self.exits.values_mut() {
            let witnesses = record.testimonies.keys();
            record.hearsay = witnesses.map(|it| (*it, now + HEARSAY)).collect();
            match &mut record.standing {
                Standing::OnProbation(until) => *until = (now + record.probation).min(*until),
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
    pub fn hear(&mut self, name: &str, about: &Exit, witness: Witness, said: Testimony) -> bool {
        let record = self.exits.get_mut(name);
        let Some(record) = record.filter(|record| record.definition.is_same_way(about)) else {
            return false;
        };
        record.hearsay.remove(&witness);
        let before = record.testimonies.insert(witness, said.clone());
        let facts = said.facts.clone();
        said != Testimony {
            facts,
            ..before.unwrap_or_default()
        }
    }

    /// Notes whether the exit can carry traffic, and returns whether it is on probation: used only
    /// by routes that have no trusted exit.
    pub(super) fn judge(&mut self, name: &str, trouble: Option<&String>, now: Duration) -> bool {
        let record = self.exits.entry(name.to_owned()).or_default();
        record.why_down = trouble.cloned();
        record.standing = match (record.standing, trouble.is_none()) {
            (Standing::NeverUp, true) => Standing::Trusted(None),
            (Standing::Down, true) => Standing::OnProbation(now + record.probation),
            (Standing::OnProbation(_), false) => Standing::Down,
            (Standing::Trusted(since), false) => {
                record.probation = match since {
                    Some(at) if now < at + RELAPSE => LONGEST_PROBATION.min(record.probation * 2),
                    _ => FIRST_PROBATION,
                };
                Standing::Down
            }
            (standing, _) => standing,
        };
        matches!(record.standing, Standing::OnProbation(_))
    }

    /// Ends probations, and drops the last agent's testimonies that no witness has renewed. Returns
    /// whether there were any of either.
    pub fn lapse(&mut self, now: Duration) -> bool {
        let mut has_changed = false;
        for record in self.exits.values_mut() {
            if matches!(record.standing, Standing::OnProbation(until) if until <= now) {
                (record.standing, has_changed) = (Standing::Trusted(Some(now)), true);
            }
            for (witness, _) in record.hearsay.extract_if(.., |_, until| *until <= now) {
                has_changed |= record.testimonies.remove(&witness).is_some();
            }
        }
        has_changed
    }

    /// The names that exits themselves dial.
    pub fn hosts(&self) -> BTreeSet<String> {
        let testimonies = self.exits.values().flat_map(|it| it.testimonies.values());
        let proxies =
            self.exits
                .values()
                .filter_map(|it| match &it.definition.proxy.as_ref()?.server {
                    Server::Name(name) => Some(name),
                    Server::Address(_) => None,
                });
        testimonies
            .flat_map(|it| &it.hosts)
            .chain(proxies)
            .cloned()
            .collect()
    }

    /// The tunnel's own word comes before a probe's.
    pub fn testimonies(&self, name: &str) -> impl Iterator<Item = &Testimony> {
        let record = self.exits.get(name).into_iter();
        record.flat_map(|record| record.testimonies.values())
    }

    pub(super) fn trouble(&self, name: &str) -> Option<&str> {
        self.testimonies(name).find_map(|it| it.trouble.as_deref())
    }

    pub(super) fn tunnel_trouble(&self, name: &str) -> Option<&str> {
        let mut tunnels = self.exits.get(name)?.testimonies.range(..Witness::Probe);
        tunnels.find_map(|(_, it)| it.trouble.as_deref())
    }

    /// As last judged, whether by its device or by a witness.
    pub fn why_down(&self, name: &str) -> Option<&str> {
        self.exits.get(name)?.why_down.as_deref()
    }

    pub fn facts(&self, name: &str) -> Facts {
        let mut all = self.testimonies(name).map(|it| &it.facts);
        let known = all.find(|facts| **facts != Facts::default());
        known.cloned().unwrap_or_default()
    }
}

//! Whether each RouteSet is in force on every node.
//!
//! Each agent publishes a digest of the RouteSets that it has loaded. All agents see the same edits in the same
//! order, so the leader knows what a digest stands for from its own recent ones.

use std::collections::{BTreeMap, VecDeque};

use byway_config::{LabelSelector, ids::id_of, problem::Problem};
use serde::{Deserialize, Serialize};

use super::Verdict;

const REMEMBERED_DIGESTS: usize = 64;
/// These keep a Lease and a condition small.
const MAX_CAUSES: usize = 50;
const MAX_CAUSE_BYTES: usize = 300;
const MAX_NAMED: usize = 5;

/// By the verdict's `object`.
pub type Verdicts = BTreeMap<String, Verdict>;

/// What an agent publishes. Agents of other releases read it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeState {
    pub digest: u64,
    /// What keeps every RouteSet from being in force.
    pub blocker: Option<String>,
    /// What keeps one from it.
    pub causes: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    pub labels: BTreeMap<String, String>,
    /// In Unix seconds.
    pub created_at: i64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    pub holds: bool,
    pub reason: &'static str,
    pub message: String,
}

fn short(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_CAUSE_BYTES)].to_owned()
}

fn versions(verdicts: &Verdicts) -> BTreeMap<String, String> {
    let version =
        |(id, it): (&String, &Verdict)| (id.clone(), format!("{}/{}", it.uid, it.version));
    verdicts.iter().map(version).collect()
}

pub fn digest(verdicts: &Verdicts) -> u64 {
    id_of(&Vec::from_iter(versions(verdicts).into_values()).join(" "))
}

impl NodeState {
    pub fn of(verdicts: &Verdicts, blocker: Option<&str>, degraded_by: &[Problem]) -> Self {
        let cause = |it: &Problem| {
            let id = it.place.configmap.clone()?;
            verdicts.contains_key(&id).then(|| (id, short(&it.message)))
        };
        let mut state = Self {
            digest: digest(verdicts),
            blocker: blocker.map(|it| format!("its agent is not ready: {}", short(it))),
            causes: degraded_by.iter().rev().filter_map(cause).collect(),
        };
        if state.causes.len() > MAX_CAUSES {
            state.causes.clear();
            state.blocker.get_or_insert(format!(
                "more than {MAX_CAUSES} RouteSets do not work there; see `byway status`"
            ));
        }
        state
    }

    pub fn is_sound(&self) -> bool {
        self.blocker.is_none() && self.causes.is_empty()
    }
}

/// What the leader's own recent digests stand for, the newest first.
#[derive(Default)]
pub struct Digests(VecDeque<(u64, BTreeMap<String, String>)>);

/// A node on which some RouteSet may not be in force.
pub struct Suspect<'a> {
    name: &'a str,
    node: &'a Node,
    state: Option<&'a NodeState>,
}

impl Digests {
    pub fn note(&mut self, verdicts: &Verdicts) {
        let digest = digest(verdicts);
        self.0.retain(|it| it.0 != digest);
        self.0.push_front((digest, versions(verdicts)));
        self.0.truncate(REMEMBERED_DIGESTS);
    }

    /// Most nodes are up to date, and need not be looked at for each RouteSet.
    pub fn suspects<'a>(
        &self,
        nodes: &'a BTreeMap<String, Node>,
        states: &'a BTreeMap<String, NodeState>,
    ) -> Vec<Suspect<'a>> {
        let newest = self.0.front().map(|it| it.0);
        let all = nodes.iter().map(|(name, node)| Suspect {
            name,
            node,
            state: states.get(name),
        });
        let runs_linux = |it: &Suspect| {
            it.node
                .labels
                .get("kubernetes.io/os")
                .is_none_or(|os| os == "linux")
        };
        let is_clear = |it: &Suspect| {
            !it.is_paused()
                && it
                    .state
                    .is_some_and(|it| it.is_sound() && Some(it.digest) == newest)
        };
        all.filter(|it| runs_linux(it) && !is_clear(it)).collect()
    }

    /// A node that was created after `excused_since` may still lack an agent.
    pub fn ready(
        &self,
        verdict: &Verdict,
        suspects: &[Suspect<'_>],
        excused_since: i64,
    ) -> Condition {
        if !accepted(verdict).holds {
            return Condition {
                holds: false,
                reason: "Invalid",
                message: accepted(verdict).message,
            };
        }
        let version = |digest: Option<u64>| {
            self.0
                .iter()
                .find(|it| Some(it.0) == digest)?
                .1
                .get(&verdict.object)
        };
        let newest = version(self.0.front().map(|it| it.0));
        let (mut nodes_by_cause, mut is_pending) = (BTreeMap::<&str, Vec<&str>>::new(), true);
        for suspect in suspects {
            let applies = |it: &LabelSelector| it.matches(&suspect.node.labels);
            if !verdict.nodes.is_empty() && !verdict.nodes.iter().any(applies) {
                continue;
            }
            let (cause, may_pass) = match suspect.state {
                _ if suspect.is_paused() => ("byway is paused", false),
                None if suspect.node.created_at > excused_since => continue,
                None => ("no agent has reported", true),
                Some(it) if version(Some(it.digest)) != newest => {
                    ("the agent has not applied this version", true)
                }
                Some(it) => match it.blocker.as_ref().or(it.causes.get(&verdict.object)) {
                    Some(cause) => (cause.as_str(), false),
                    None => continue,
                },
            };
            is_pending &= may_pass;
            nodes_by_cause.entry(cause).or_default().push(suspect.name);
        }
        let lines = nodes_by_cause
            .iter()
            .map(|(cause, nodes)| format!("on {}: {cause}", some_of(nodes, ", ")));
        let (reason, message) = match (nodes_by_cause.is_empty(), is_pending) {
            (true, _) => (
                "InForce",
                "in force on every node that it applies to".to_owned(),
            ),
            (false, true) => ("Pending", some_of(&Vec::from_iter(lines), "; ")),
            (false, false) => ("NotInForce", some_of(&Vec::from_iter(lines), "; ")),
        };
        Condition {
            holds: nodes_by_cause.is_empty(),
            reason,
            message,
        }
    }
}

impl Suspect<'_> {
    fn is_paused(&self) -> bool {
        self.node.labels.contains_key("byway/paused")
    }
}

pub fn accepted(verdict: &Verdict) -> Condition {
    let errors = Vec::from_iter(
        verdict
            .errors()
            .map(|it| short(&format!("{}: {}", it.place, it.text()))),
    );
    match errors.is_empty() {
        true => Condition {
            holds: true,
            reason: "Accepted",
            message: "it has no error".to_owned(),
        },
        false => Condition {
            holds: false,
            reason: "Invalid",
            message: some_of(&errors, ". "),
        },
    }
}

fn some_of<T: std::borrow::Borrow<str>>(items: &[T], separator: &str) -> String {
    let (named, more) = items.split_at(items.len().min(MAX_NAMED));
    match more.len() {
        0 => named.join(separator),
        more => format!("{} and {more} more", named.join(separator)),
    }
}

//! Which of the agent's watches and writes to the API server work, and when they last did.

use std::{collections::BTreeMap, fmt};

use byway_config::problem::Problem;
use serde::{Deserialize, Serialize};

use crate::codes::{self, warning};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Subject {
    ConfigMaps,
    Services,
    Pods,
    Node,
    NodeName,
    Taint,
    Events,
    Nodes,
    CiliumNodes,
    NodeRanges,
    NodeRangesLeader,
    Namespaces,
    RouteSets,
    RouteSetsState,
    RouteSetsStatus,
}

const WATCHES: [Subject; 4] = [
    Subject::ConfigMaps,
    Subject::RouteSets,
    Subject::Pods,
    Subject::Node,
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Condition {
    InSync,
    Failing(String),
    Forbidden(String),
}

#[derive(Default)]
pub struct Contact {
    conditions: BTreeMap<Subject, Condition>,
    /// In Unix seconds. `None` for what the agent does without, since it is forbidden.
    synced_at: BTreeMap<Subject, Option<u64>>,
    earlier_agents_sync: Option<u64>,
    follows_services: bool,
    not_ready_taint: String,
}

impl Contact {
    pub fn resume(
        earlier_agents_sync: Option<u64>,
        follows_services: bool,
        not_ready_taint: String,
    ) -> Self {
        Self {
            follows_services,
            not_ready_taint,
            earlier_agents_sync,
            ..Self::default()
        }
    }

    pub fn note(&mut self, subject: Subject, condition: Condition, now: u64) {
        match condition {
            Condition::InSync => drop(self.synced_at.insert(subject, Some(now))),
            Condition::Forbidden(_) if subject != Subject::ConfigMaps => {
                self.synced_at.entry(subject).or_default();
            }
            _ => {}
        }
        self.conditions.insert(subject, condition);
    }

    fn watches(&self) -> impl Iterator<Item = Subject> {
        WATCHES
            .into_iter()
            .chain(self.follows_services.then_some(Subject::Services))
    }

    /// The watches that this agent has yet to list, unless it may not.
    pub fn awaited(&self) -> impl Iterator<Item = Subject> {
        self.watches()
            .filter(|subject| !self.synced_at.contains_key(subject))
    }

    /// When the watch that has been quiet the longest was last known to be in sync.
    pub fn last_sync(&self) -> Option<u64> {
        if self.awaited().next().is_some() {
            return self.earlier_agents_sync;
        }
        // Where they are not installed, they are looked for too seldom to count.
        self.watches()
            .filter(|subject| *subject != Subject::RouteSets)
            .filter_map(|subject| *self.synced_at.get(&subject)?)
            .min()
    }

    pub fn problems(&self) -> impl Iterator<Item = Problem> {
        self.conditions.iter().filter_map(|(subject, condition)| {
            let (code, cause, fix) = match condition {
                Condition::InSync => return None,
                Condition::Failing(cause) => (codes::API_FAILING, cause, "check the API server, and the node's way to it"),
                Condition::Forbidden(cause) => (codes::API_FORBIDDEN, cause, "allow it in the agent's role"),
            };
            let effect = match subject {
                Subject::NodeName => {
                    let fix = "give its name with --node-name";
                    return Some(warning(codes::NODE_NOT_FOUND, cause).with_fix(fix));
                }
                Subject::ConfigMaps => "follow the ConfigMaps, so the last routes stay in force",
                Subject::Services => "follow the ExternalName Services, so changes to them are not seen",
                Subject::Pods => "follow this node's pods, so new pods and labels are not seen",
                Subject::Node => "follow this Node, so changes to its labels are not seen",
                Subject::Taint => &format!("remove the taint {} from this Node", self.not_ready_taint),
                Subject::Nodes => "follow the other Nodes, so a route may capture a new node's addresses",
                Subject::CiliumNodes => "follow the CiliumNodes, so a route may capture a new node's addresses",
                Subject::NodeRanges => "follow the Leases byway-nodes, so a route may capture a new node's addresses",
                Subject::NodeRangesLeader => "write the Leases byway-nodes, so a route may capture a new node's addresses",
                Subject::Namespaces => "follow the Namespaces, so a route with `namespaceSelector` may drop what it matches",
                Subject::RouteSets => "follow the RouteSets, so changes to them are not seen",
                Subject::RouteSetsState => "write this node's Lease, so no RouteSet becomes ready",
                Subject::RouteSetsStatus => "write the RouteSets' status",
                Subject::Events => "put Events on the ConfigMaps",
            };
            Some(warning(code, format!("cannot {effect}: {cause}")).with_fix(fix))
        })
    }
}

impl fmt::Display for Subject {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::ConfigMaps => "the ConfigMaps",
            Self::Services => "the ExternalName Services",
            Self::Pods => "this node's pods",
            Self::Node | Self::NodeName => "this Node",
            Self::Namespaces => "the Namespaces",
            Self::RouteSets | Self::RouteSetsState | Self::RouteSetsStatus => "the RouteSets",
            Self::Taint => "the taint",
            Self::Events => "the Events",
            Self::Nodes => "the Nodes",
            Self::CiliumNodes => "the CiliumNodes",
            Self::NodeRanges | Self::NodeRangesLeader => "the nodes' ranges",
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn services_hold_up_readiness_unless_they_are_forbidden() {
        let mut contact = Contact {
            follows_services: true,
            ..Contact::default()
        };
        for subject in WATCHES {
            contact.note(subject, Condition::InSync, 1);
        }
        assert_eq!(contact.awaited().collect::<Vec<_>>(), [Subject::Services]);

        let refusal = Condition::Forbidden("services is forbidden".to_owned());
        contact.note(Subject::Services, refusal, 2);
        assert_eq!(contact.awaited().count(), 0);
        assert!(contact.problems().any(|it| it.code == codes::API_FORBIDDEN));
    }
}

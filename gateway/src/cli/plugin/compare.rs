//! Folding the nodes' rows into one table, and finding where they disagree.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
    fmt,
};

use serde::Serialize;
use serde_json::{Map, Value};

use super::replies::grouped;
use crate::cli::output::some_of;

pub trait Comparable {
    /// What the row is about, such as "route git/git".
    fn subject(&self) -> String;
    /// An object of the fields that should be the same on every node.
    fn common(&self) -> Value;
    /// Adds another node's row, whose `common` is the same.
    fn merge(&mut self, other: Self);
    fn is_expected_everywhere(&self) -> bool {
        true
    }
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Disagreement {
    subject: String,
    /// The most widespread first.
    versions: Vec<Version>,
    missing_on: Vec<String>,
}

#[derive(Debug, PartialEq, Serialize)]
struct Version {
    nodes: Vec<String>,
    /// Only those that differ.
    fields: Map<String, Value>,
}

pub struct Folded<'a, T> {
    /// One for each version of each subject, with the nodes that have it.
    pub rows: Vec<(T, Vec<&'a str>)>,
    pub disagreements: Vec<Disagreement>,
}

pub fn fold<'a, T: Comparable>(by_node: Vec<(&'a str, Vec<T>)>) -> Folded<'a, T> {
    let everyone: Vec<&str> = by_node.iter().map(|(node, _)| *node).collect();
    let mut subjects: BTreeMap<String, Vec<_>> = BTreeMap::new();
    for (node, rows) in by_node {
        for row in rows {
            subjects.entry(row.subject()).or_default().push((node, row));
        }
    }
    let (mut rows, mut disagreements) = (Vec::new(), Vec::new());
    for (subject, held) in subjects {
        let holders: BTreeSet<&str> = held.iter().map(|(node, _)| *node).collect();
        let is_expected = held.iter().any(|(_, row)| row.is_expected_everywhere());
        let lacking = (everyone.iter()).filter(|node| is_expected && !holders.contains(*node));
        let missing_on: Vec<_> = lacking.map(ToString::to_string).collect();
        let mut versions = grouped(held.into_iter().map(|it| (it.1.common(), it)));
        versions.sort_by_key(|(_, held)| Reverse(held.len()));
        if versions.len() > 1 || !missing_on.is_empty() {
            let differs = |key: &String| versions.iter().any(|it| it.0[key] != versions[0].0[key]);
            let version = |(common, held): &(Value, Vec<(&str, T)>)| {
                let mut fields = common.as_object().cloned().unwrap_or_default();
                fields.retain(|key, _| differs(key));
                let nodes = held.iter().map(|(node, _)| node.to_string()).collect();
                Version { nodes, fields }
            };
            disagreements.push(Disagreement {
                subject,
                versions: versions.iter().map(version).collect(),
                missing_on,
            });
        }
        for (_, held) in versions {
            let (nodes, alike): (Vec<_>, Vec<_>) = held.into_iter().unzip();
            let sum = alike.into_iter().reduce(|mut sum, row| {
                sum.merge(row);
                sum
            });
            rows.extend(sum.map(|sum| (sum, nodes)));
        }
    }
    Folded {
        rows,
        disagreements,
    }
}

impl fmt::Display for Disagreement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut parts = Vec::new();
        for Version { nodes, fields } in &self.versions {
            let words = fields
                .iter()
                .map(|(key, it)| format!("{key} {}", words(it)));
            let words = words.collect::<Vec<_>>().join(", ");
            if !words.is_empty() {
                parts.push(format!("{words} on {}", some_of(nodes)));
            }
        }
        if !self.missing_on.is_empty() {
            parts.push(format!("missing on {}", some_of(&self.missing_on)));
        }
        write!(f, "{}: {}", self.subject, parts.join("; "))
    }
}

fn words(value: &Value) -> String {
    match value {
        Value::Null => "-".to_owned(),
        Value::String(text) => text.clone(),
        Value::Array(items) => some_of(&items.iter().map(words).collect::<Vec<_>>()),
        other => other.to_string(),
    }
}

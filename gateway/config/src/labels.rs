//! Kubernetes' label selectors.

mod parse;

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
};

pub use parse::is_qualified_name;
pub(super) use parse::{is_dns_word, is_subdomain};
use serde::{Deserialize, Serialize};

use crate::Diagnostic;

/// Requirements that must all hold. The default has none, and matches everything.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct LabelSelector(BTreeSet<Requirement>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct Requirement {
    key: String,
    test: Test,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Test {
    In(BTreeSet<String>),
    /// Also holds where the key is missing.
    NotIn(BTreeSet<String>),
    Exists,
    Missing,
}

impl Test {
    fn holds(&self, value: Option<&str>) -> bool {
        match self {
            Self::In(values) => value.is_some_and(|value| values.contains(value)),
            Self::NotIn(values) => value.is_none_or(|value| !values.contains(value)),
            Self::Exists => value.is_some(),
            Self::Missing => value.is_none(),
        }
    }

    fn values(&self) -> impl Iterator<Item = &str> {
        let values = match self {
            Self::In(values) | Self::NotIn(values) => Some(values),
            Self::Exists | Self::Missing => None,
        };
        values.into_iter().flatten().map(String::as_str)
    }
}

impl LabelSelector {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn matches(&self, labels: &BTreeMap<String, String>) -> bool {
        self.0
            .iter()
            .all(|each| each.test.holds(labels.get(&each.key).map(String::as_str)))
    }

    /// Whether some set of labels matches both.
    pub(super) fn overlaps(&self, other: &Self) -> bool {
        self.0
            .iter()
            .chain(&other.0)
            .all(|Requirement { key, .. }| {
                self.telling_values(other, key)
                    .any(|value| self.admits(key, value) && other.admits(key, value))
            })
    }

    /// Whether this matches all that `other` does, given that `other` matches something.
    pub(super) fn covers(&self, other: &Self) -> bool {
        self.0.iter().all(|Requirement { key, test }| {
            self.telling_values(other, key)
                .all(|value| test.holds(value) || !other.admits(key, value))
        })
    }

    fn tests_of<'a>(&'a self, key: &'a str) -> impl Iterator<Item = &'a Test> {
        let of_key = self.0.iter().filter(move |each| each.key == key);
        of_key.map(|each| &each.test)
    }

    fn admits(&self, key: &str, value: Option<&str>) -> bool {
        self.tests_of(key).all(|test| test.holds(value))
    }

    /// A value of `key` for each case that the two selectors can tell apart.
    fn telling_values<'a>(
        &'a self,
        other: &'a Self,
        key: &'a str,
    ) -> impl Iterator<Item = Option<&'a str>> {
        // No label can have this value, so it stands for all that neither selector names.
        const UNNAMED: &str = "?";
        let tests = self.tests_of(key).chain(other.tests_of(key));
        [None, Some(UNNAMED)]
            .into_iter()
            .chain(tests.flat_map(Test::values).map(Some))
    }
}

impl fmt::Display for LabelSelector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, Requirement { key, test }) in self.0.iter().enumerate() {
            if index > 0 {
                f.write_str(",")?;
            }
            let list = test.values().collect::<Vec<_>>().join(",");
            match test {
                Test::In(values) if values.len() == 1 => write!(f, "{key}={list}"),
                Test::NotIn(values) if values.len() == 1 => write!(f, "{key}!={list}"),
                Test::In(_) => write!(f, "{key} in ({list})"),
                Test::NotIn(_) => write!(f, "{key} notin ({list})"),
                Test::Exists => f.write_str(key),
                Test::Missing => write!(f, "!{key}"),
            }?;
        }
        Ok(())
    }
}

impl From<LabelSelector> for String {
    fn from(selector: LabelSelector) -> Self {
        selector.to_string()
    }
}

impl TryFrom<String> for LabelSelector {
    type Error = Diagnostic;

    fn try_from(text: String) -> Result<Self, Diagnostic> {
        text.parse()
    }
}

//! kubectl's selector syntax, and Kubernetes' rules for the keys and values of labels.

use std::{collections::BTreeSet, str::FromStr};

use super::{LabelSelector, Requirement, Test};
use crate::{Diagnostic, limits::MAX_SELECTOR_TERMS, wording::quote};

impl FromStr for LabelSelector {
    type Err = Diagnostic;

    fn from_str(text: &str) -> Result<Self, Diagnostic> {
        if text.trim_ascii().is_empty() {
            return Ok(Self::default());
        }
        let mut is_in_list = false;
        let parts = text.split(|character| {
            is_in_list = (is_in_list || character == '(') && character != ')';
            character == ',' && !is_in_list
        });
        Self::of(parts.map(requirement))
    }
}

impl LabelSelector {
    /// Each key must have its value.
    pub(crate) fn from_pairs(pairs: &[(&str, &str)]) -> Result<Self, Diagnostic> {
        Self::of(pairs.iter().map(|(name, wanted)| {
            Ok(Requirement {
                key: key(name)?,
                test: Test::In([value(wanted)?].into()),
            })
        }))
    }

    /// One item of `matchExpressions`.
    pub(crate) fn from_expression(
        name: &str,
        operator: &str,
        values: &[&str],
    ) -> Result<Self, Diagnostic> {
        let listed = || values.iter().copied().map(value).collect::<Result<_, _>>();
        let test = match (operator, values.is_empty()) {
            ("In", false) => Test::In(listed()?),
            ("NotIn", false) => Test::NotIn(listed()?),
            ("Exists", true) => Test::Exists,
            ("DoesNotExist", true) => Test::Missing,
            ("In" | "NotIn", true) => {
                return Err(invalid!("`{operator}` has no `values`"; "list some"));
            }
            ("Exists" | "DoesNotExist", false) => {
                return Err(invalid!("`{operator}` takes no `values`"; "remove them"));
            }
            _ => {
                return Err(
                    invalid!("unknown operator {}", quote(operator); "use `In`, `NotIn`, `Exists` or `DoesNotExist`"),
                );
            }
        };
        Self::of(
            [Ok(Requirement {
                key: key(name)?,
                test,
            })]
            .into_iter(),
        )
    }

    pub(crate) fn all_of(parts: Vec<Self>) -> Result<Self, Diagnostic> {
        Self::of(parts.into_iter().flat_map(|it| it.0).map(Ok))
    }

    fn of(
        requirements: impl Iterator<Item = Result<Requirement, Diagnostic>>,
    ) -> Result<Self, Diagnostic> {
        let requirements: BTreeSet<_> = requirements.collect::<Result<_, _>>()?;
        let terms = |each: &Requirement| each.test.values().count().max(1);
        if requirements.iter().map(terms).sum::<usize>() > MAX_SELECTOR_TERMS {
            return Err(diagnostic!(
                OVER_LIMIT: "more than the limit of {MAX_SELECTOR_TERMS} terms";
                "select by a label that they share"
            ));
        }
        Ok(Self(requirements))
    }
}

fn requirement(text: &str) -> Result<Requirement, Diagnostic> {
    let text = text.trim_ascii();
    if text.is_empty() {
        return Err(invalid!("found a comma too many"; "remove it"));
    }
    let (is_negated, text) = match text.strip_prefix('!') {
        Some(rest) => (true, rest.trim_ascii_start()),
        None => (false, text),
    };
    let ends_key = |c: char| c.is_ascii_whitespace() || "=!()<>:".contains(c);
    let (name, rest) = text.split_at(text.find(ends_key).unwrap_or(text.len()));
    let rest = rest.trim_ascii_start();
    let key = key(name)?;
    let list_after = |word| {
        let list = rest.strip_prefix(word)?.trim_ascii_start();
        let list = list.strip_prefix('(')?.strip_suffix(')')?;
        Some(list.split(',').map(value).collect::<Result<_, _>>())
    };
    let test = if is_negated {
        if !rest.is_empty() {
            return Err(invalid!(
                "`!{key}` takes no value"; "write `!{key}` for no such label, or `{key}!=VALUE`"
            ));
        }
        Test::Missing
    } else if rest.is_empty() {
        Test::Exists
    } else if let Some(one) = rest.strip_prefix("!=") {
        Test::NotIn([value(one)?].into())
    } else if let Some(one) = rest.strip_prefix("==").or(rest.strip_prefix('=')) {
        Test::In([value(one)?].into())
    } else if let Some(values) = list_after("in") {
        Test::In(values?)
    } else if let Some(values) = list_after("notin") {
        Test::NotIn(values?)
    } else {
        return Err(invalid!(
            "cannot read what follows `{key}`";
            "write `{key}=a`, `{key}!=a`, `{key} in (a,b)` or `{key} notin (a,b)`, with a comma \
             before the next requirement"
        ));
    };
    Ok(Requirement { key, test })
}

/// Kubernetes' rule for the keys of labels and taints.
pub fn is_qualified_name(text: &str) -> bool {
    match text.split_once('/') {
        Some((prefix, name)) => is_subdomain(prefix) && is_word(name),
        None => is_word(text),
    }
}

fn key(text: &str) -> Result<String, Diagnostic> {
    if is_qualified_name(text) {
        Ok(text.to_owned())
    } else if text.is_empty() {
        Err(invalid!("a label's key is missing"; "write it as in `app=web`"))
    } else {
        Err(invalid!(
            "{} cannot be a label's key", quote(text);
            "use {WORD}, after an optional prefix such as `example.com/`"
        ))
    }
}

fn value(text: &str) -> Result<String, Diagnostic> {
    let text = text.trim_ascii();
    if text.is_empty() || is_word(text) {
        Ok(text.to_owned())
    } else {
        Err(invalid!("{} cannot be a label's value", quote(text); "use {WORD}"))
    }
}

const WORD: &str =
    "up to 63 letters, digits, `-`, `_` and dots, with a letter or digit at each end";

fn is_word(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    text.len() <= 63 && text.chars().all(is_allowed) && has_plain_ends(text)
}

pub(crate) fn is_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_dns_word)
}

/// Lower-case letters and digits, with `-` only inside.
pub(crate) fn is_dns_word(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    text.chars().all(is_allowed) && has_plain_ends(text)
}

fn has_plain_ends(text: &str) -> bool {
    let is_plain = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(is_plain) && text.ends_with(is_plain)
}

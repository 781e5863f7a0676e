//! `tests/needs.txt`: the tools that each test of the lab's suites needs.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};

use crate::setup::Need;

const DECLARED: &str = include_str!("../../../tests/needs.txt");

struct Line {
    suite: &'static str,
    prefix: &'static str,
    needs: Vec<Need>,
}

pub struct Table(Vec<Line>);

impl Table {
    pub fn read() -> Result<Self> {
        let lines = DECLARED.lines();
        let lines = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
        let parse = |line: &'static str| {
            let (key, names) = line.split_once(' ').unwrap_or((line, ""));
            let (suite, prefix) = key.split_once("::").unwrap_or((key, ""));
            let needs = Need::named(&Vec::from_iter(names.split_whitespace()))
                .with_context(|| format!("tests/needs.txt has an unknown need in: {line}"))?;
            Ok(Line {
                suite,
                prefix,
                needs,
            })
        };
        lines.map(parse).collect::<Result<_>>().map(Self)
    }

    pub fn all(&self) -> BTreeSet<Need> {
        self.0.iter().flat_map(|line| line.needs.clone()).collect()
    }

    pub fn of(&self, suite: &str, test: &str) -> Result<BTreeSet<Need>> {
        let own = || self.0.iter().filter(|line| line.suite == suite);
        ensure!(
            own().count() > 0,
            "add the suite {suite} to tests/needs.txt"
        );
        let fitting = own().filter(|line| test.starts_with(line.prefix));
        Ok(fitting.flat_map(|line| line.needs.clone()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_test_has_the_needs_of_its_suite_and_of_its_prefix() {
        let table = Table::read().unwrap();
        let needs = |test| Vec::from_iter(table.of("gateway", test).unwrap());
        assert_eq!(needs("edits::a"), [Need::Lab]);
        assert_eq!(needs("faults::a"), [Need::Lab, Need::Kube]);
        assert!(table.of("unlisted", "a").is_err());
    }
}

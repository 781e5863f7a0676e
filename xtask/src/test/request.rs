//! The arguments of `cargo xtask test`, which are those of `cargo test`.

use anyhow::{Context, Result, bail};

/// Options whose value is the next word, and so no name filter.
const CARGO_VALUES: &str = "--bench --bin --color --config --example --exclude --features --jobs \
                            --message-format --profile --target --target-dir -F -j -Z";
const HARNESS_VALUES: &str = "--color --format --logfile --shuffle-seed --skip --test-threads -Z";
const OTHER_TARGETS: &str = "--all-targets --bench --benches --bin --bins --doc --example \
                             --examples --lib --tests";

#[derive(Debug, Default, PartialEq)]
pub struct Request<'a> {
    pub packages: Vec<&'a str>,
    /// Given with `--test`.
    pub suites: Vec<&'a str>,
    /// Whether an option such as `--lib` chooses targets.
    pub has_other_targets: bool,
    pub filters: Vec<&'a str>,
    /// The rest, for cargo.
    pub options: Vec<&'a str>,
    /// For the test programs, with the filters.
    pub harness: Vec<&'a str>,
}

impl<'a> Request<'a> {
    pub fn parse(arguments: &[&'a str]) -> Result<Self> {
        let is_in = |list: &str, word| list.split_whitespace().any(|it| it == word);
        let mut request = Self::default();
        let mut words = arguments.iter().copied();
        while let Some(word) = words.next().filter(|word| *word != "--") {
            let (name, joined) = match word.strip_prefix("-p").filter(|it| !it.is_empty()) {
                Some(package) => ("-p", Some(package.trim_start_matches('='))),
                None => word
                    .split_once('=')
                    .map_or((word, None), |(a, b)| (a, Some(b))),
            };
            let mut value = || {
                let value = joined.or_else(|| words.next());
                value.with_context(|| format!("{name} needs a value"))
            };
            match name {
                "-p" | "--package" => request.packages.push(value()?),
                "--test" => request.suites.push(value()?),
                "--workspace" | "--no-fail-fast" | "--locked" => {}
                "--exclude" => bail!("choose the crates with -p instead of --exclude"),
                _ if name.starts_with('-') => {
                    request.has_other_targets |= is_in(OTHER_TARGETS, name);
                    request.options.push(word);
                    if joined.is_none() && is_in(CARGO_VALUES, name) {
                        request.options.push(value()?);
                    }
                }
                _ => {
                    request.filters.push(word);
                    request.harness.push(word);
                }
            }
        }
        while let Some(word) = words.next() {
            request.harness.push(word);
            if is_in(HARNESS_VALUES, word) {
                request.harness.extend(words.next());
            } else if !word.starts_with('-') {
                request.filters.push(word);
            }
        }
        Ok(request)
    }

    pub fn chooses_targets(&self) -> bool {
        self.has_other_targets || !self.suites.is_empty()
    }

    pub fn is_for_everything(&self) -> bool {
        !self.chooses_targets() && self.packages.is_empty() && self.filters.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Request<'_> {
        Request::parse(&Vec::from_iter(line.split_whitespace())).unwrap()
    }

    #[test]
    fn values_are_not_taken_for_filters() {
        let request = parse("-j 1 -pa --package=b --test c one -- --skip d --nocapture two");
        let wanted = Request {
            packages: vec!["a", "b"],
            suites: vec!["c"],
            has_other_targets: false,
            filters: vec!["one", "two"],
            options: vec!["-j", "1"],
            harness: vec!["one", "--skip", "d", "--nocapture", "two"],
        };
        assert_eq!(request, wanted);
    }

    #[test]
    fn only_a_choice_of_crates_targets_or_names_narrows_the_run() {
        assert!(parse("--workspace -- --test-threads 1").is_for_everything());
        for line in ["--lib", "-p a", "--test a", "a", "-- a"] {
            assert!(!parse(line).is_for_everything(), "{line}");
        }
    }
}

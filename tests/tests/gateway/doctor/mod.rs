//! `byway doctor` and `byway bugreport`. Each finding is caused on the lab's node.

mod bugreport;
mod hooks;
mod network;
mod system;

use std::process::Command;

use serde::Deserialize;

use crate::support::*;

#[derive(Debug, Deserialize)]
struct Diagnosis {
    ok: bool,
    findings: Vec<Finding>,
}

#[derive(Debug, Deserialize)]
struct Finding {
    check: String,
    grade: String,
    code: Option<String>,
    message: String,
    fix: Option<String>,
    line: Option<u32>,
}

/// A grade and a check, a code, and words of the message or the fix where they are the point.
type Expected<'a> = (&'a str, &'a str, &'a str);

impl Diagnosis {
    #[track_caller]
    fn of(byway: &Byway) -> Self {
        Self::by(byway.command("doctor"))
    }

    /// For the configuration file as it is written, with no agent's part in it.
    #[track_caller]
    fn of_config(byway: &Byway, config: &str) -> Self {
        byway.write_config(config);
        let mut doctor = byway.command("doctor");
        doctor.arg("--config").arg(&byway.config_file);
        Self::by(doctor)
    }

    #[track_caller]
    fn by(mut doctor: Command) -> Self {
        let output = doctor.args(["-o", "json"]).output().unwrap();
        let Ok(found) = serde_json::from_slice::<Self>(&output.stdout) else {
            panic!("{output:?}");
        };
        assert_eq!(found.ok, found.problems().is_empty(), "{found:#?}");
        assert_eq!(output.status.code(), Some(i32::from(!found.ok)));
        found
    }

    fn problems(&self) -> Vec<&Finding> {
        let is_problem = |it: &&Finding| ["error", "warning"].contains(&it.grade.as_str());
        self.findings.iter().filter(is_problem).collect()
    }

    /// These problems, and no other.
    fn is(&self, expected: &[Expected]) -> bool {
        let problems = self.problems();
        let is_found = |(kind, code, words): &Expected| {
            problems.iter().any(|it| {
                format!("{} {}", it.grade, it.check) == *kind
                    && it.code.as_deref() == Some(*code)
                    && it
                        .fix
                        .as_ref()
                        .is_some_and(|fix| fix.contains(words) || it.message.contains(words))
            })
        };
        problems.len() == expected.len() && expected.iter().all(is_found)
    }

    #[track_caller]
    fn assert_is(&self, expected: &[Expected]) -> &Self {
        assert!(self.is(expected), "{:#?}", self.findings);
        self
    }

    /// What a check that found no problem says.
    #[track_caller]
    fn assert_says(&self, kind: &str, words: &str) -> &Self {
        let says = |it: &Finding| {
            format!("{} {}", it.grade, it.check) == kind && it.message.contains(words)
        };
        assert!(self.findings.iter().any(says), "{:#?}", self.findings);
        self
    }
}

/// For what the agent must notice first.
#[track_caller]
fn wait_for_diagnosis(byway: &Byway, expected: &[Expected]) {
    if eventually(|| Diagnosis::of(byway).is(expected).then_some(())).is_none() {
        Diagnosis::of(byway).assert_is(expected);
    }
}

fn launch_by(byway: &mut Byway, launcher: &str) {
    byway.launcher = launcher.split_whitespace().map(String::from).collect();
}

/// Unlike [`config`], with no spare exit that is down.
fn one_exit(fields: &str, routes: &str) -> String {
    format!("exits:\n  tunnel: {{interface: exit0, {fields}}}\nroutes:\n{routes}")
}

fn sound_config() -> String {
    one_exit(
        "",
        &format!("  - {{match: {PRIVATE_RANGES}, via: tunnel}}\n"),
    )
}

//! `kubectl byway`, found and started by the real kubectl.

use std::ffi::OsString;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::lab::binary;

#[derive(Debug)]
pub struct Printed {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

/// Links the product into `dir` as a user would, and puts that on the `PATH` of `kubectl`.
pub fn install(dir: &Path, kubectl: &mut Command) {
    crate::needs::require("kubectl");
    let folder = dir.join("plugins");
    if fs::create_dir(&folder).is_ok() {
        for name in ["kubectl-byway", "kubectl_complete-byway"] {
            symlink(binary(), folder.join(name)).expect("a link");
        }
    }
    let before = kubectl.get_envs().find(|(name, _)| *name == "PATH");
    let mut path = OsString::from(folder);
    path.push(":");
    path.push(before.and_then(|(_, value)| value).expect("a PATH"));
    kubectl.env("PATH", path);
    // The caller's own browser must not open.
    for name in ["BROWSER", "DISPLAY", "WAYLAND_DISPLAY"] {
        kubectl.env_remove(name);
    }
}

impl Printed {
    pub fn of(mut command: Command) -> Self {
        let output = command.output().expect("running kubectl");
        let text = |bytes| String::from_utf8(bytes).expect("UTF-8");
        Self {
            code: output.status.code(),
            stdout: text(output.stdout),
            stderr: text(output.stderr),
        }
    }

    #[track_caller]
    pub fn exits_with(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "{}{}", self.stdout, self.stderr);
        self
    }

    /// One line of stdout has all of `parts`.
    #[track_caller]
    pub fn shows(&self, parts: &[&str]) -> &Self {
        assert!(
            has_line(&self.stdout, parts),
            "{parts:?}:\n{}{}",
            self.stdout,
            self.stderr
        );
        self
    }

    /// The same for stderr.
    #[track_caller]
    pub fn says(&self, parts: &[&str]) -> &Self {
        assert!(has_line(&self.stderr, parts), "{parts:?}:\n{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|why| panic!("{why}: {self:?}"))
    }
}

pub fn has_line(text: &str, parts: &[&str]) -> bool {
    (text.lines()).any(|line| parts.iter().all(|part| line.contains(part)))
}

//! Running other programs, as the user or as root.

use std::env;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub fn announce(step: &str) {
    eprintln!("==> {step}");
}

pub trait Run {
    /// Runs with output shown, and fails unless the program succeeds.
    fn run(&mut self) -> Result<()>;
    /// Like `run`, but returns standard output.
    fn read(&mut self) -> Result<String>;
    /// Runs silently. A program that is missing does not succeed.
    fn succeeds(&mut self) -> bool;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(Stdio::inherit()).read().map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let words = std::iter::once(self.get_program()).chain(self.get_args());
        let line: Vec<_> = words.map(|word| word.to_string_lossy()).collect();
        let line = line.join(" ");
        let output = self
            .stdin(Stdio::inherit())
            .stderr(Stdio::inherit())
            .output()
            .with_context(|| format!("cannot run `{line}`"))?;
        ensure!(output.status.success(), "`{line}`: {}", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn succeeds(&mut self) -> bool {
        self.output().is_ok_and(|output| output.status.success())
    }
}

pub fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?)
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
}

pub fn is_root() -> bool {
    Path::new("/proc/self")
        .metadata()
        .is_ok_and(|own| own.uid() == 0)
}

/// Fails before any slow work if root is out of reach.
pub fn require_root(purpose: &str) -> Result<()> {
    if is_root() {
        return Ok(());
    }
    let refusal =
        format!("root is needed to {purpose}: run this as root, or as a user who may use sudo");
    ensure!(find_program("sudo").is_some(), refusal);
    announce(&format!("Using sudo to {purpose}"));
    Command::new("sudo").arg("true").run().context(refusal)
}

/// `env`, run as root. sudo drops the environment, so variables follow as `NAME=VALUE` arguments.
pub fn env_as_root() -> Command {
    if is_root() {
        return Command::new("env");
    }
    let mut sudo = Command::new("sudo");
    sudo.arg("env");
    sudo
}

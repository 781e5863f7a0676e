//! What can be known of the workspace's tests before any is built.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::Value;

use crate::process::Run;
use crate::tasks::cargo;
use crate::tools::Tools;

pub struct Package {
    pub name: String,
    pub targets: Vec<Target>,
    dependencies: Vec<String>,
}

pub struct Target {
    pub name: String,
    pub kind: String,
    has_tests: bool,
    root: PathBuf,
}

pub fn read(tools: &Tools) -> Result<Vec<Package>> {
    let printed = cargo(tools, "metadata --locked --no-deps --format-version 1").read()?;
    let metadata: Value = printed.parse()?;
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let target = |it: &Value| Target {
        name: text(&it["name"]),
        kind: text(&it["kind"][0]),
        has_tests: it["test"] == true && it["required-features"].is_null(),
        root: text(&it["src_path"]).into(),
    };
    let package = |it: &Value| Package {
        name: text(&it["name"]),
        targets: list(&it["targets"]).iter().map(target).collect(),
        dependencies: Vec::from_iter(list(&it["dependencies"]).iter().map(|it| text(&it["name"]))),
    };
    Ok(list(&metadata["packages"]).iter().map(package).collect())
}

impl Package {
    /// The workspace has a build script only to compile the eBPF programs.
    pub fn needs_ebpf_toolchain(&self, workspace: &[Self]) -> bool {
        let mut used = BTreeSet::from([&self.name]);
        // No chain of dependencies is longer than this.
        for _ in workspace {
            let reached = Vec::from_iter(workspace.iter().filter(|it| used.contains(&it.name)));
            used.extend(reached.iter().flat_map(|it| &it.dependencies));
        }
        let used = workspace.iter().filter(|it| used.contains(&it.name));
        (used.flat_map(|it| &it.targets)).any(|it| it.kind == "custom-build")
    }
}

impl Target {
    /// Each part of a test's name is a word in its source, so a target without them need not be built.
    pub fn may_have(&self, filter: &str) -> bool {
        let own = fs::read_to_string(&self.root).unwrap_or_default();
        let has_modules = (own.lines()).any(|line| line.contains("mod ") && line.ends_with(';'));
        let source = match self.root.parent() {
            Some(folder) if has_modules => source_in(folder),
            _ => own,
        };
        self.has_tests && filter.split(':').all(|part| source.contains(part))
    }
}

fn source_in(folder: &Path) -> String {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let read = |path: PathBuf| {
        if path.is_dir() {
            source_in(&path)
        } else {
            fs::read_to_string(path).unwrap_or_default()
        }
    };
    entries.map(|entry| read(entry.path())).collect()
}

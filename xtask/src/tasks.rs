//! The tasks. Each compiles as the user, and runs as root only what needs it.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{Run, announce, env_as_root, require_root};
use crate::setup::{Need, provide};
use crate::tools::Tools;

pub const LAB_PURPOSE: &str = "make network namespaces and load eBPF programs";

pub fn lint(tools: &Tools) -> Result<()> {
    provide(tools, &[Need::Build, Need::Lint])?;
    announce("rustfmt");
    cargo(tools, "fmt --all --check").run()?;
    announce("shellcheck");
    let scripts = Command::new("git")
        .args([
            "grep",
            "--untracked",
            "--files-with-matches",
            "-E",
            "^#!/.*sh$",
        ])
        .current_dir(workspace())
        .read()?;
    Command::new("shellcheck")
        .args(scripts.lines())
        .current_dir(workspace())
        .run()?;
    announce("clippy");
    cargo(
        tools,
        "clippy --locked --workspace --all-targets -- -D warnings",
    )
    .run()?;
    announce("clippy, on the eBPF programs");
    cargo(
        tools,
        "clippy --locked --package byway-ebpf --package byway-floor --features programs --bins",
    )
    .args([
        "--target",
        "bpfel-unknown-none",
        "-Zbuild-std=core",
        "--profile",
        "ebpf",
    ])
    .args(["--", "-D", "warnings"])
    .env("RUSTC_BOOTSTRAP", "1")
    .run()
}

pub fn demo(tools: &Tools) -> Result<()> {
    require_root(LAB_PURPOSE)?;
    provide(tools, &[Need::Build, Need::Lab])?;
    announce("Building");
    cargo(tools, "build --locked --workspace --bin byway --bin demo").run()?;
    become_lab_program(tools, "debug", "demo", &[])
}

pub fn bench(tools: &Tools, arguments: &[&str]) -> Result<()> {
    require_root(LAB_PURPOSE)?;
    provide(
        tools,
        &[
            Need::Build,
            Need::Lab,
            Need::CoreDns,
            Need::Microsocks,
            Need::Proxies,
            Need::Kube,
            Need::Tailscale,
        ],
    )?;
    if arguments.contains(&"--netkit") || arguments.contains(&"--all") {
        provide(tools, &[Need::Vm])?;
    }
    announce("Building for release");
    cargo(
        tools,
        "build --locked --release --workspace --bin byway --bin bench",
    )
    .run()?;
    become_lab_program(tools, "release", "bench", arguments)
}

/// Replaces this process, so that a signal meant for the task reaches the program.
fn become_lab_program(tools: &Tools, profile: &str, name: &str, arguments: &[&str]) -> Result<()> {
    let error = env_as_root()
        .args(assignments(&lab_variables(tools, profile)?))
        .arg(built(profile, name)?)
        .args(arguments)
        .exec();
    Err(error).with_context(|| format!("cannot run {name}"))
}

/// How the lab finds its programs. A `BYWAY_BIN` that is already set names another build to test.
pub fn lab_variables(tools: &Tools, profile: &str) -> Result<[(&'static str, String); 3]> {
    let product = match env::var_os("BYWAY_BIN") {
        Some(chosen) => std::path::absolute(chosen)?,
        None => built(profile, "byway")?,
    };
    Ok([
        ("PATH", tools.search_path()),
        ("BYWAY_TOOLS", tools.folder().display().to_string()),
        ("BYWAY_BIN", product.display().to_string()),
    ])
}

pub fn assignments(variables: &[(&str, String)]) -> impl Iterator<Item = String> {
    variables
        .iter()
        .map(|(name, value)| format!("{name}={value}"))
}

pub fn built(profile: &str, name: &str) -> Result<PathBuf> {
    // Wherever cargo is told to build, this program is `<target>/debug/xtask`.
    let own = env::current_exe()?;
    let target = own
        .ancestors()
        .nth(2)
        .context("xtask is not in cargo's target folder")?;
    Ok(target.join(profile).join(name))
}

pub fn cargo(tools: &Tools, arguments: &str) -> Command {
    let mut cargo = Command::new("cargo");
    cargo
        .args(arguments.split(' '))
        .current_dir(workspace())
        .env("PATH", tools.search_path());
    // `cargo run` describes xtask in these, and build scripts that watch them would run again.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    cargo
}

pub fn workspace() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

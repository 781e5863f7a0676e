//! The tasks. Each compiles as the user, and runs as root only what needs it.

use std::os::unix::process::CommandExt;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, thread};

use anyhow::{Context, Result};

use crate::process::{Run, announce, env_as_root, is_root, require_root};
use crate::setup::{Need, provide};
use crate::tools::{Tools, remove_folder};

const LAB_PURPOSE: &str = "make network namespaces and load eBPF programs";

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
        "clippy --locked --package byway-ebpf --features programs --bin byway-programs",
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

pub fn test(tools: &Tools, arguments: &[&str]) -> Result<()> {
    test_build(tools, "debug", arguments)
}

/// The tests themselves are a debug build, whichever `profile` the product has.
fn test_build(tools: &Tools, profile: &str, arguments: &[&str]) -> Result<()> {
    require_root(LAB_PURPOSE)?;
    provide(tools, &[Need::Build])?;
    let needs = [
        Need::Lab,
        Need::CoreDns,
        Need::Resolvers,
        Need::Bench,
        Need::Kube,
        Need::Helm,
        Need::Node,
        Need::Proxies,
        Need::Vm,
        Need::Tailscale,
        Need::Policy,
        Need::Monitoring,
    ];
    // Fetching tools leaves the processors mostly idle.
    thread::scope(|scope| {
        let provided = scope.spawn(|| provide(tools, &needs));
        announce("Building");
        // The same selection as the tests', so that features unify alike and nothing compiles twice.
        let built = cargo(tools, "build --locked --workspace --all-targets").run();
        provided
            .join()
            .unwrap_or_else(|panic| resume_unwind(panic))
            .and(built)
    })?;

    announce("Testing");
    // The suites that test packaging build over `debug/byway`, while other tests run the product.
    let tested = built("tested", "")?;
    remove_folder(&tested)?;
    fs::create_dir(&tested)?;
    fs::hard_link(built(profile, "byway")?, tested.join("byway"))?;
    let variables = lab_variables(tools, "tested")?;
    let mut test = cargo(tools, "test --locked --workspace --no-fail-fast");
    if !is_root() {
        let names = env::vars_os().filter_map(|(name, _)| name.into_string().ok());
        let mut kept: Vec<String> = names.filter(|name| name.starts_with("BYWAY_")).collect();
        kept.extend(["CARGO_MANIFEST_DIR", "RUST_BACKTRACE"].map(String::from));
        let preserve = format!("--preserve-env={}", kept.join(","));
        let mut runner = vec!["sudo".to_owned(), preserve, "env".to_owned()];
        runner.extend(assignments(&variables));
        test.arg("--config")
            .arg(format!("target.'cfg(unix)'.runner={runner:?}"));
    }
    test.envs(variables).args(arguments).run()
}

pub fn test_in_guests(tools: &Tools) -> Result<()> {
    require_root(LAB_PURPOSE)?;
    provide(tools, &[Need::Build])?;
    announce("Building for release, since the guests are slow");
    cargo(tools, "build --locked --release --workspace --bin byway").run()?;
    let arguments = "--test gateway -- --ignored other_kernels::";
    test_build(tools, "release", &Vec::from_iter(arguments.split(' ')))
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
            Need::Bench,
            Need::Proxies,
            Need::Kube,
            Need::Tailscale,
        ],
    )?;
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
fn lab_variables(tools: &Tools, profile: &str) -> Result<[(&'static str, String); 3]> {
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

fn assignments(variables: &[(&str, String)]) -> impl Iterator<Item = String> {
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

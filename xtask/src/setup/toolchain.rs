//! The pinned Rust, and what it lacks for the eBPF target: the source of `core`, and a linker.

use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::conda::{self, Dependencies};
use crate::process::{Run, announce};
use crate::tools::Tools;

const LINKER: &str = "bpf-linker@0.13.0";
/// The LLVM releases that both this linker and a Rust new enough for byway can use.
const LLVM_RELEASES: [&str; 2] = ["22", "23"];
/// The workspace's `rust-version`. A rust-toolchain.toml would ask rustup for a toolchain by name, and
/// so stop every cargo command on an offline machine that has this very release as `stable`.
const PINNED: &str = env!("CARGO_PKG_RUST_VERSION");
const UNPINNED: &str = "BYWAY_ANY_RUST";

/// Returns if the active Rust is the pinned release. Otherwise this program starts again under that.
pub fn use_pinned_rust() -> Result<()> {
    let active = rustc_version("release")?;
    if is_release(&active, PINNED) || env::var_os(UNPINNED).is_some() {
        return Ok(());
    }
    let refusal = format!(
        "byway is built with Rust {PINNED}, and this is {active}: \
         install Rust {PINNED}, or set {UNPINNED}=1 to go on with this one"
    );
    // A `rustc` that is not rustup's would bring us here again and again.
    ensure!(
        !env::var("RUSTUP_TOOLCHAIN").is_ok_and(|it| it == PINNED),
        refusal
    );
    let under_pinned = || {
        let mut rustup = Command::new("rustup");
        rustup.args(["run", PINNED, "env", &format!("RUSTUP_TOOLCHAIN={PINNED}")]);
        rustup
    };
    if !under_pinned().arg("true").succeeds() {
        announce(&format!("Installing Rust {PINNED} with rustup"));
        Command::new("rustup")
            .args(["toolchain", "install", PINNED, "--no-self-update"])
            .args(["--profile=minimal", "--component=clippy,rustfmt,rust-src"])
            .run()
            .context(refusal)?;
    }
    announce(&format!("Using Rust {PINNED} instead of {active}"));
    let error = under_pinned()
        .arg(env::current_exe()?)
        .args(env::args_os().skip(1))
        .exec();
    Err(error).context("cannot run rustup")
}

/// Any patch release will do, but no beta or nightly.
fn is_release(version: &str, pinned: &str) -> bool {
    !version.contains('-') && format!("{version}.").starts_with(&format!("{pinned}."))
}

pub fn provide_rust_source(tools: &Tools) -> Result<()> {
    let sysroot = Command::new("rustc").args(["--print", "sysroot"]).read()?;
    let source = Path::new(sysroot.trim()).join("lib/rustlib/src");
    if source.join("rust/library/core").is_dir() {
        return Ok(());
    }
    if source.is_symlink() {
        // Left dangling by a tools folder that was deleted.
        fs::remove_file(&source)?;
    }
    announce("Adding the rust-src component with rustup");
    if Command::new("rustup")
        .args(["component", "add", "rust-src"])
        .succeeds()
    {
        return Ok(());
    }
    announce("rustup could not add it");
    let release = rustc_version("release")?;
    let package = format!("rust-src={release}");
    let prefix = conda::provide(
        tools,
        &format!("rust-src-{release}"),
        &[&package],
        Dependencies::Skip,
    )?;
    announce(&format!("Linking it as {}", source.display()));
    symlink(prefix.join("lib/rustlib/src"), &source).with_context(|| {
        format!(
            "cannot create {}: install this toolchain's rust-src yourself",
            source.display()
        )
    })
}

/// The linker reads rustc's bitcode, so it is built against the same LLVM release.
pub fn provide_linker(tools: &Tools) -> Result<()> {
    let version = rustc_version("LLVM version")?;
    let llvm = version.split('.').next().unwrap_or_default();
    ensure!(
        LLVM_RELEASES.contains(&llvm),
        "{LINKER} cannot link for a Rust built on LLVM {llvm}: use Rust {PINNED}"
    );
    let root = tools.join("bpf-linker");
    let feature = format!("llvm-{llvm}");
    let receipt = fs::read_to_string(root.join(".crates2.json")).unwrap_or_default();
    if receipt.contains(&LINKER.replace('@', " "))
        && receipt.contains(&feature)
        && Command::new(root.join("bin/bpf-linker"))
            .arg("--version")
            .succeeds()
    {
        return Ok(());
    }

    // Few distributions carry the newest LLVM, so every machine takes it from one place.
    let prefix = conda::provide(
        tools,
        &feature,
        &[&format!("libllvm{llvm}")],
        Dependencies::Include,
    )?;
    let unversioned = prefix.join("lib/libLLVM.so");
    if !unversioned.exists() {
        symlink(format!("libLLVM-{llvm}.so"), unversioned)?;
    }
    announce(&format!(
        "Compiling {LINKER} into {} (about two minutes)",
        root.display()
    ));
    Command::new("cargo")
        .args([
            "install",
            LINKER,
            "--locked",
            "--force",
            "--no-default-features",
        ])
        .args(["--features", &feature, "--root"])
        .arg(root)
        .env("LLVM_PREFIX", prefix)
        .env("PATH", tools.search_path())
        .run()
}

/// Makes `cargo` build for another architecture, and returns the target's name.
pub fn aim_at(architecture: &str, cargo: &mut Command) -> Result<String> {
    let target = format!("{architecture}-unknown-linux-gnu");
    let debian = if architecture == "x86_64" {
        "amd64"
    } else {
        "arm64"
    };
    let compiler = format!("gcc-{}-linux-gnu", architecture.replace('_', "-"));
    super::apt::install(&[&compiler, &format!("libc6-dev-{debian}-cross")])?;
    let linker = format!("target.{target}.linker='{architecture}-linux-gnu-gcc'");
    cargo.args(["--target", &target, "--config", &linker]);
    if !Command::new("rustup")
        .args(["target", "add", &target])
        .succeeds()
    {
        announce(&format!(
            "rustup could not add {target}, so its standard library is compiled too"
        ));
        cargo.arg("-Zbuild-std").env("RUSTC_BOOTSTRAP", "1");
    }
    Ok(target)
}

pub fn provide_linters() -> Result<()> {
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if !Command::new("cargo")
            .args([subcommand, "--version"])
            .succeeds()
        {
            announce(&format!("Adding the {component} component with rustup"));
            Command::new("rustup")
                .args(["component", "add", component])
                .run()?;
        }
    }
    Ok(())
}

fn rustc_version(field: &str) -> Result<String> {
    let report = Command::new("rustc")
        .args(["--version", "--verbose"])
        .read()?;
    report
        .lines()
        .find_map(|line| line.strip_prefix(field)?.strip_prefix(": "))
        .map(str::to_owned)
        .with_context(|| format!("`rustc --version --verbose` does not give its {field}"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_stable_patches_of_the_pinned_release_fit() {
        let versions = ["1.95.0", "1.95.1", "1.95.0-nightly", "1.96.0", "1.950.0"];
        let fit = versions.map(|version| super::is_release(version, "1.95"));
        assert_eq!(fit, [true, true, false, false, false]);
    }
}
